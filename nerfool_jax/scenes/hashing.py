"""Content hashes of a scene's files, computed without decoding images."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nerfool_jax.scenes.image_io import IMAGE_SUFFIXES
from nerfool_jax.scenes.loading import detect_formats

CAMERA_SUFFIXES = {".npy", ".json", ".txt", ".bin", ".ply"}
BLOCK_BYTES = 4096


def hash_files(files: Iterable[Path]) -> str:
    """Returns 16 hex digits of a SHA-256 over the full contents of `files`, in order."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def hash_scene_directory(directory: Path) -> str:
    """Returns a digest of the camera file, and of the size and three blocks of each other file.

    A changed pixel changes the checksum at the end of a PNG, and shifts the rest of a JPEG.
    """
    camera_file = next(iter(detect_formats(directory).values()))
    digest = hashlib.sha256(hash_files(filter(Path.is_file, [camera_file])).encode())
    paths = list(_list_scene_files(str(directory), set()))
    if camera_file.is_dir() and not camera_file.is_relative_to(directory):  # DTU's `Cameras/`.
        paths += _list_scene_files(str(camera_file), set())
    for path in paths:
        with open(path, "rb", buffering=0) as stream:  # noqa: PTH123 (`Path` doubles the time.)
            size = stream.seek(0, os.SEEK_END)
            digest.update(size.to_bytes(8))
            for offset in (0, size // 2, max(0, size - BLOCK_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _list_scene_files(directory: str, visited: set[str]) -> Iterator[str]:
    """Yields image and camera file paths. Follows symlinks; skips hidden files and run outputs."""
    visited.add(os.path.realpath(directory))
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            is_run = Path(entry.path, "config.json").exists()
            if not is_run and os.path.realpath(entry.path) not in visited:
                yield from _list_scene_files(entry.path, visited)
        elif (
            entry.is_file()
            and f".{entry.name.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES | CAMERA_SUFFIXES
        ):
            yield entry.path
