"""Reads and writes the files of a run: JSON records, arrays and images."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.storage.atomic_write import write_bytes_atomically

FORMAT_VERSION = 1
RENDER_KINDS = (
    "clean",
    "attacked",
    "density",
    "color",
)  # In the last two, only that is perturbed.
PHASES = ("compile", "attack", "render", "total")
SHARED_RECORD_FILE = "sources.json"
MAX_NUMBER = float(np.finfo(np.float32).max)

Record = dict[str, Any]


def write_record(file: Path, record: Record) -> None:
    """Writes `record` atomically, with its format version."""
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)
    write_bytes_atomically(file, f"{text}\n".encode())


def read_record(file: Path, **expected: Any) -> Record:
    """Returns a view.json or sources.json, which must have the `expected` entries."""
    try:
        record = json.loads(file.read_bytes())
        version = record["format_version"]
        if version == FORMAT_VERSION:
            _validate_record(record, expected)
    except (AttributeError, FileNotFoundError, LookupError, RecursionError, TypeError,
            ValueError) as error:  # fmt: skip
        paths = "it, sources/ and views/" if file.name == SHARED_RECORD_FILE else "its directory"
        raise UserError(f"{file} is damaged. Delete {paths} and run again to redo that.") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {version!r:.20}. Upgrade nerfool-jax to read it."
        )
    return record


def _validate_record(record: Record, expected: Record) -> None:
    json.dumps(record, allow_nan=False)  # It may be written again.
    sources, losses = record["sources"], record.get("losses", [])
    seconds = record.setdefault("seconds", dict.fromkeys(PHASES, 0))
    scores = [score for kind in RENDER_KINDS for score in record.get(kind, {}).values()]
    numbers = [*scores, *record.get("psnr_margin", {}).values(), *seconds.values(), *losses]
    if not (
        all(type(record[key]) is type(v) and record[key] == v for key, v in expected.items())
        and sources
        and all(type(view) is int and 0 <= view < 2**31 for view in sources)
        and seconds.keys() == set(PHASES)
        and all(abs(number) <= MAX_NUMBER for number in numbers)
    ):
        raise ValueError("An entry has an invalid type or value.")


def write_npz(file: Path, arrays: dict[str, Any]) -> None:
    """Writes `arrays` atomically."""
    data = io.BytesIO()
    np.savez(data, **arrays)
    write_bytes_atomically(file, data.getvalue())


def read_npz(file: Path) -> dict[str, np.ndarray]:
    """Returns the arrays by name, or raises `ValueError` if `file` is damaged."""
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():  # NumPy trusts a shape before the checksum is reached.
                archive.read(name)
        with np.load(file) as arrays:
            return dict(arrays)
    except Exception as error:  # Damaged bytes make zipfile raise nearly anything.
        raise ValueError(f"{file} is damaged.") from error


def write_png(file: Path, image: np.ndarray) -> None:
    """Writes the uint8 `image` atomically."""
    write_bytes_atomically(file, iio.imwrite("<bytes>", image, extension=".png"))
