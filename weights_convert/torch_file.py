"""Reads a file written by `torch.save`, without PyTorch and without executing code from the file.

Such a file is a pickle whose tensors point into separately stored buffers. Since PyTorch 1.6 the
parts are members of a zip; before that, they are concatenated. A pickle can call any function
that it can name, so names resolve only to the inert stubs below. Safetensors files, which
hold one flat state dict and no pickle, are read too.
"""

import io
import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

MAX_BYTES = 2**32  # The built-in models have tens of megabytes.
MAX_DICT_DEPTH, MAX_DICT_COUNT = 4, 10_000  # A pickle's dicts may be shared or cyclic.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

DTYPES = {
    "FloatStorage": np.float32, "DoubleStorage": np.float64, "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16, "LongStorage": np.int64, "IntStorage": np.int32,
    "ShortStorage": np.int16, "CharStorage": np.int8, "ByteStorage": np.uint8,
    "BoolStorage": np.bool_, "ComplexFloatStorage": np.complex64,
    "ComplexDoubleStorage": np.complex128,
}  # fmt: skip
SAFETENSORS_DTYPES = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U8": np.uint8,
    "BOOL": np.bool_,
}  # fmt: skip
# Globals in optimizer state, schedulers and saved arguments. They unpickle to inert stubs.
IGNORED_GLOBALS = re.compile(
    r"""argparse\.Namespace | collections\.(Counter|defaultdict|deque) | _codecs\.encode
    | pathlib(\._local)?\.(Pure)?(Posix|Windows)Path
    | (__builtin__|builtins)\.(dict|list|set|frozenset|bytes|bytearray)
    | (__builtin__|builtins)\.(int|long|float|complex|x?range|str|unicode|bool|tuple)
    | (pytorch_lightning|lightning(_fabric)?|omegaconf|yacs|easydict)\.[\w.]+ | typing\.Any
    | numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    | torch\.(Size|Tensor|device|bool|(u?int|b?float|complex)\d\w*|torch_version\.TorchVersion)
    | torch\.(_utils\._rebuild_(tensor_v3|sparse_tensor)|serialization\._get_layout)""",
    re.VERBOSE,
)


class CheckpointError(ValueError):
    """An invalid checkpoint. The message is a predicate, to which the caller prepends the path."""


def read_torch_file(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Returns each state dict of the checkpoint at `path`, by its key.

    The keys of nested dicts are joined with dots, and other entries are omitted. If the checkpoint
    is itself a state dict, its key is "".

    Raises:
        CheckpointError: If the file is corrupt, too large or references a disallowed global.
    """
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"is larger than the limit of {MAX_BYTES // 2**30} GiB")
    data = path.read_bytes()
    try:
        if data[8:10] == b'{"':  # A JSON header follows its 8-byte length.
            return {"": _read_safetensors(data)}
        checkpoint, buffers = _read_zip(data) if data.startswith(b"PK\3\4") else _read_legacy(data)
        if not isinstance(checkpoint, dict):
            return {}
        return {
            key: {name: tensor.to_array(buffers) for name, tensor in tensors.items()}
            for key, tensors in _list_nested_dicts(checkpoint)
            if _is_state_dict(tensors)
        }
    except CheckpointError:
        raise
    except Exception as error:  # On corrupt data, pickle and zipfile raise arbitrary types.
        raise CheckpointError("is truncated or damaged; download or copy it again") from error


class _Storage(NamedTuple):
    dtype: str
    key: str


@dataclass(frozen=True, slots=True)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool  # PyTorch's lazy negation bit.

    def to_array(self, buffers: dict[str, bytes]) -> np.ndarray:
        dtype, buffer = np.dtype(DTYPES[self.storage.dtype]), buffers[self.storage.key]
        layout_values = (self.offset, *self.shape, *self.strides)
        if not all(type(value) is int and value >= 0 for value in layout_values):
            raise ValueError("A tensor's offset, shape and strides must be non-negative integers.")
        last_index = self.offset + sum(
            (n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)
        )
        capacity = len(buffer) // dtype.itemsize
        if last_index >= capacity and all(self.shape):
            raise ValueError("A tensor is larger than its buffer.")
        if math.prod(self.shape) > capacity:  # Zero strides could exhaust memory.
            raise CheckpointError("has an expanded tensor; save it from PyTorch as contiguous()")
        strides = [stride * dtype.itemsize for stride in self.strides]
        array = np.ndarray(self.shape, dtype, buffer, self.offset * dtype.itemsize, strides)
        return -array if self.negated else array


def _rebuild_tensor(
    storage: _Storage,
    offset: int,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    metadata: Any = None,
) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, bool(metadata and metadata.get("neg")))


class _Ignored:
    def __init__(self, *_: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...
    def __setitem__(self, *_: Any) -> None: ...
    def append(self, _: Any) -> None: ...


# The pure-Python unpickler, because the C one allocates any memo size that a corrupt file states.
class _Unpickler(pickle._Unpickler):
    # Read bytearrays as bytes: a bytearray is allocated at its stated length before it is read.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Return new functions and classes on each call, because a pickle can set their attributes.
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _rebuild_tensor(*arguments)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # A tensor with attributes.
                return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
            case "torch.storage.UntypedStorage":
                return "ByteStorage"
            case _ if module == "torch" and name in DTYPES:
                return name
            case global_name if IGNORED_GLOBALS.fullmatch(global_name):
                return type("Ignored", (_Ignored,), {})
            case unknown:
                raise CheckpointError(
                    f"references the disallowed global {unknown[:80]!r}; no code was executed. "
                    "If you trust the file, load it in PyTorch and save only its state dicts"
                )

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, _, *view = pid
        if any(view):
            raise CheckpointError("predates PyTorch 0.4; load it there and save it again")
        self.dtypes[key] = dtype
        return _Storage(dtype, key)


def _read_zip(data: bytes) -> tuple[Any, dict[str, bytes]]:
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise CheckpointError(
            "is a zip but not a PyTorch checkpoint; if it contains one, extract it"
        )
    if sum(member.file_size for member in members.values()) > MAX_BYTES:
        raise CheckpointError(f"unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
    if not any(member.CRC for member in members.values()):  # Checksums are optional in PyTorch.
        for member in members.values():
            del member.CRC
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise CheckpointError("is big-endian; save it again on a little-endian machine")
    unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
    checkpoint = unpickler.load()
    return checkpoint, {key: archive.read(members[f"data/{key}"]) for key in unpickler.dtypes}


def _read_legacy(data: bytes) -> tuple[Any, dict[str, bytes]]:
    """Reads five pickles (magic, version, system, contents, buffer keys), then each buffer."""
    if not data.startswith(pickle.PROTO):
        raise CheckpointError("is not a PyTorch checkpoint")
    file = io.BytesIO(data)
    if _Unpickler(file).load() != LEGACY_MAGIC:
        raise CheckpointError("is a pickle but not a PyTorch checkpoint")
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file)
    checkpoint, buffers = unpickler.load(), {}
    for key in _Unpickler(file).load():  # Buffers are little-endian, whatever the system.
        (count,) = struct.unpack("<Q", file.read(8))
        size = count * np.dtype(DTYPES[unpickler.dtypes[key]]).itemsize
        buffers[key] = file.read(size)
        if len(buffers[key]) != size:
            raise EOFError
    return checkpoint, buffers


def _read_safetensors(data: bytes) -> dict[str, np.ndarray]:
    tensors = {}
    for name, view in safetensors.deserialize(data):
        if not (dtype := SAFETENSORS_DTYPES.get(view["dtype"])):
            raise CheckpointError(f"has a tensor of type {view['dtype']}; save it as float32")
        tensors[name] = np.frombuffer(view["data"], dtype).reshape(view["shape"])
    return tensors


def _list_nested_dicts(checkpoint: dict[Any, Any]) -> list[tuple[str, dict[Any, Any]]]:
    """Returns (dotted key, dict) for `checkpoint` and the dicts under its string keys."""
    entries: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), checkpoint)]
    for keys, parent in entries:  # Breadth-first: the list grows during the iteration.
        for key, child in parent.items() if len(keys) < MAX_DICT_DEPTH else ():
            if isinstance(key, str) and isinstance(child, dict):
                entries.append(((*keys, key), child))
        if len(entries) > MAX_DICT_COUNT:
            raise CheckpointError(f"has over {MAX_DICT_COUNT:,} dicts; save only its state dicts")
    return [(".".join(keys), value) for keys, value in entries]


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(k, str) and isinstance(v, _Tensor) for k, v in value.items())
    )
