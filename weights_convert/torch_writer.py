"""Writes checkpoints in the zip format of PyTorch 1.6 and later, without PyTorch."""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from weights_convert.torch_file import DTYPES

STORAGE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def write_torch_file(path: Path, contents: dict[str, Any]) -> None:
    """Writes `contents` to `path`. NumPy arrays become tensors; other values are pickled."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(contents)
    members = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{key}": array.tobytes() for key, array in enumerate(pickler.arrays)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)  # No timestamp.


@dataclass(frozen=True)
class _GlobalReference:
    """A reference to a PyTorch global, which pickle would otherwise try to import."""

    module: str
    name: str


@dataclass(frozen=True)
class _Storage:
    key: int
    array: np.ndarray


class _Pickler(pickle._Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.arrays: list[np.ndarray] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        storage_type = _GlobalReference("torch", STORAGE_NAMES[value.array.dtype])
        return "storage", storage_type, str(value.key), "cpu", value.array.size

    def save(self: Any, value: Any, save_persistent_id: bool = True) -> None:
        if isinstance(value, _GlobalReference):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        elif isinstance(value, np.ndarray):
            array = np.array(value, order="C")
            strides = tuple(stride // array.itemsize for stride in array.strides)
            storage = _Storage(len(self.arrays), array)
            self.arrays.append(array)
            self.save(_GlobalReference("torch._utils", "_rebuild_tensor_v2"))
            self.save((storage, 0, array.shape, strides, False, OrderedDict()))
            self.write(pickle.REDUCE)
        else:
            super().save(value, save_persistent_id)  # type: ignore[misc]
