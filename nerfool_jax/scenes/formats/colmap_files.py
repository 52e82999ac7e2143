"""Validates the files of a COLMAP model, and separates its poses from its 3D points.

pycolmap does no validation: on a truncated file it misreads or exhausts memory. It also rejects
tracks that disagree with the 2D points, as SLAM exporters write them. Neither is needed here.
"""

import contextlib
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from nerfool_jax.scenes.camera_files import read_ply_points, wrap_parse_errors
from nerfool_jax.scenes.capture import check_view_count
from nerfool_jax.scenes.depth_bounds import Points

COUNT = struct.Struct("<Q")
POINT = struct.Struct("<Q3d11xQ")  # ID, position, color and error (skipped), track length.
CAMERA = struct.Struct("<4xi16x")  # The model ID, between the camera's ID and size.
POSE_BYTES = 64  # Image ID, quaternion, translation and camera ID. The name follows.


def count_images(file: Path) -> int:
    """Returns the number of images in `images.bin` or `images.txt`, without validating it."""
    with file.open("rb") as stream:
        if file.suffix == ".bin":
            return int.from_bytes(stream.read(COUNT.size), "little")
        return (sum(b"#" not in line[:4] for line in stream) + 1) // 2


def copy_cameras(file: Path, copy: Path, get_parameter_count: Callable[[int], int]) -> None:
    """Copies `cameras.bin` or `cameras.txt`. `get_parameter_count` takes a camera model's ID."""
    with wrap_parse_errors(file):
        if file.suffix == ".txt":
            copy.write_text("".join(f"{row}\n" for row in _read_rows(file)), encoding="utf-8")
            return
        with _open_records(file) as records:
            for _ in range(*records.read(COUNT)):
                records.skip(8 * get_parameter_count(*records.read(CAMERA)))
        copy.write_bytes(file.read_bytes())


def copy_poses(file: Path, copy: Path) -> None:
    """Copies `images.bin` or `images.txt` without its 2D points.

    Names in a text file are percent-encoded, because pycolmap truncates them at a space.
    """
    with wrap_parse_errors(file):
        copy.write_bytes(b"".join((_strip_binary if file.suffix == ".bin" else _strip_text)(file)))


def read_points(file: Path) -> Points:
    """Returns the positions in `points3D.bin`, `.txt` or `.ply`, ordered by ID."""
    if file.suffix == ".ply":
        return read_ply_points(file)
    with wrap_parse_errors(file):
        if file.suffix == ".bin":
            rows = _read_binary_points(file)
        else:
            rows = (row.split(maxsplit=4)[:4] for row in _read_rows(file) if row)
        points = np.fromiter(((i, x, y, z) for i, x, y, z in rows), (float, 4))
    return points[points[:, 0].argsort(kind="stable"), 1:]


def _read_rows(file: Path) -> Iterator[str]:
    """Yields the lines of `file`, without comments and the BOM, which pycolmap rejects."""
    with file.open(encoding="utf-8-sig") as lines:
        yield from (row for row in map(str.strip, lines) if not row.startswith("#"))


def _strip_text(file: Path) -> Iterator[bytes]:
    rows = _read_rows(file)
    for count, row in enumerate(filter(None, rows), start=1):
        check_view_count(file, count)
        *fields, name = row.split(maxsplit=9)
        if len(next(rows, "").split()) % 3:  # The next row, possibly empty, lists the 2D points.
            raise ValueError(f"no line of points follows {name}; add an empty line")
        yield f"{' '.join(fields)} {quote(name)}\n\n".encode()


def _strip_binary(file: Path) -> Iterator[bytes]:
    with _open_records(file) as records:
        (count,) = records.read(COUNT)
        check_view_count(file, count)
        yield COUNT.pack(count)
        for _ in range(count):
            start = records.offset
            end = records.data.find(b"\0", start + POSE_BYTES) + 1 or len(records.data)
            records.skip(end - start)
            records.skip(24 * records.read(COUNT)[0])
            yield records.data[start:end] + COUNT.pack(0)


def _read_binary_points(file: Path) -> Iterator[list[Any]]:
    with _open_records(file) as records:
        for _ in range(*records.read(COUNT)):
            *point, track_length = records.read(POINT)
            records.skip(8 * track_length)
            yield point


class _RecordReader:
    """A cursor over `data`, which raises `ValueError` instead of passing its end."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 0

    def skip(self, byte_count: int) -> None:
        self.offset += byte_count
        if self.offset > len(self.data):
            raise ValueError("the file is truncated")

    def read(self, layout: struct.Struct) -> tuple[Any, ...]:
        self.skip(layout.size)
        return layout.unpack_from(self.data, self.offset - layout.size)


@contextlib.contextmanager
def _open_records(file: Path) -> Iterator[_RecordReader]:
    """Yields a reader of `file`, which the block must consume completely."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield (records := _RecordReader(data))
        if records.offset != len(data):
            raise ValueError("the file size does not match its records")
