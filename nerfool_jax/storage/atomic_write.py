"""The cache directory, and atomic writes to a local disk or to object storage."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from nerfool_jax.storage import remote
from nerfool_jax.storage.listing import list_files
from nerfool_jax.storage.paths import is_remote

STAGING_PREFIX = ".unfinished-"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_cache_directory() -> Path:
    """Returns the cache of downloads and compiled programs; per user, since those run as code."""
    return Path(os.environ.get("NERFOOL_CACHE") or platformdirs.user_cache_dir("nerfool-jax"))


@contextlib.contextmanager
def attribute_write_errors(destination: Path) -> Iterator[None]:
    """Makes an `OSError` name `destination` instead of a temporary path or no path."""
    try:
        yield
    except OSError as error:
        if STAGING_PREFIX in str(error.filename) or (
            error.errno in DISK_FULL_ERRNOS and not error.filename
        ):
            raise OSError(error.errno, error.strerror, str(destination)) from error
        raise


@contextlib.contextmanager
def staging_directory(parent: Path, destination: Path) -> Iterator[Path]:
    """Yields a hidden temporary directory in `parent`. Write errors name `destination`.

    If `parent` is remote, the directory is in the system's temporary directory.
    """
    local_parent = None if is_remote(parent) else parent
    if local_parent:
        local_parent.mkdir(parents=True, exist_ok=True)
    with (
        attribute_write_errors(destination),
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=local_parent) as directory,
    ):
        yield Path(directory)


@contextlib.contextmanager
def atomic_output(destination: Path, commit_name: str = "") -> Iterator[Path]:
    """Yields a local path for a file or directory, and moves it to `destination` on exit.

    `commit_name` is the file of a directory whose presence tells readers that it is complete.
    """
    with staging_directory(destination.parent, destination) as directory:
        path = directory / (destination.name or "output")
        yield path
        move_into(path, destination, commit_name)


def move_into(source: Path, destination: Path, commit_name: str = "") -> None:
    """Renames the local `source` to `destination`, merging them if both are directories."""
    if is_remote(destination):
        remote.upload_path(source, destination, commit_name)
    elif source.is_dir() and destination.is_dir():
        # JSON records go last, because they mark the other files as complete.
        for entry in sorted(
            source.iterdir(), key=lambda entry: (entry.name == commit_name, entry.suffix == ".json")
        ):
            move_into(entry, destination / entry.name)
    else:
        source.replace(destination)


def rename_directory(source: Path, destination: Path, commit_name: str) -> None:
    """Renames `source`. If that is interrupted, one of the two is complete."""
    if not is_remote(source):
        source.rename(destination)
        return
    with remote.open_local_copy(source) as copy:
        remote.upload_path(copy, destination, commit_name)
    remove_files([source / commit_name, *list_files(source)], source)


def remove_files(files: Iterable[Path], root: Path) -> None:
    """Deletes `files` in order, and the directories below `root` that this leaves empty."""
    for file in files:
        if is_remote(file):
            remote.delete_object(file)
            continue
        file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for directory in file.relative_to(root).parents[:-1]:
                (root / directory).rmdir()


def remove_empty_directories(root: Path) -> None:
    """Deletes the directories in `root` that hold no file, including `root` itself."""
    for directory, _, _ in () if is_remote(root) else root.walk(top_down=False):
        with contextlib.suppress(OSError):
            directory.rmdir()


def write_bytes_atomically(file: Path, data: bytes) -> None:
    """Replaces `file` with `data`, or leaves it unchanged if the write fails."""
    with atomic_output(file) as temporary_path:
        temporary_path.write_bytes(data)
