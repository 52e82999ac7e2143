"""Lists, downloads, uploads and deletes files in object storage. Every failure is an `OSError`.

Object storage has no directories and no rename, but an object appears whole or not at all. A set
of files is therefore committed by uploading one of them last, and retracted by deleting it first.
"""

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any

from nerfool_jax.storage.paths import is_remote

TRANSFER_THREAD_COUNT = 16


def list_objects(directory: Any) -> dict[str, dict[str, Any]]:
    """Returns fsspec's information on every file below `directory`, by relative name.

    If `directory` is a file, its name is empty. Unlike `UPath.iterdir`, this never mistakes a
    failed request for an empty directory.
    """
    root = directory.path.rstrip("/")
    with _raise_os_errors(directory):
        listing = directory.fs.find(root, detail=True)
    # Consoles and FUSE mounts create empty objects with a trailing slash, as directories.
    names = {
        key.removeprefix(root).removeprefix("/"): info
        for key, info in listing.items()
        if info["type"] == "file" and not key.endswith("/") and f"{key}/".startswith(f"{root}/")
    }
    for name in names:
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:  # Either separator.
            raise OSError(errno.EINVAL, f"The object name {name!r} is not a path", str(directory))
    return names


def list_entry_names(directory: Any) -> set[str]:
    """Returns the names of the files and prefixes directly below `directory`."""
    prefix = f"{directory.path.rstrip('/')}/"
    with _raise_os_errors(directory):
        keys = directory.fs.ls(prefix, detail=False)
    return {key.removeprefix(prefix).rstrip("/") for key in keys if key.startswith(prefix)} - {""}


def read_object(file: Any) -> bytes:
    """Returns the contents of the remote `file`."""
    with _raise_os_errors(file):
        return file.fs.cat_file(file.path)


def download_object(source: Any, destination: Path) -> None:
    """Copies the remote file `source` to the local path `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _raise_os_errors(source):
        source.fs.get_file(source.path, str(destination))


def upload_path(source: Path, destination: Any, commit_name: str = "") -> None:
    """Copies the local file or directory `source`. Its file `commit_name` goes last."""

    def upload_file(file: Path) -> None:
        target = destination.joinpath(*file.relative_to(source).parts)
        with _raise_os_errors(target):
            target.fs.put_file(str(file), target.path)

    files = [source] if source.is_file() else list(filter(Path.is_file, source.rglob("*")))
    commit_file = source / commit_name if commit_name else None
    run_transfers(upload_file, (file for file in files if file != commit_file))
    if commit_file:
        upload_file(commit_file)


def delete_object(file: Any) -> None:
    """Deletes the remote `file`, if it exists."""
    with contextlib.suppress(FileNotFoundError), _raise_os_errors(file):
        file.fs.rm_file(file.path)


@contextlib.contextmanager
def open_local_copy(directory: Path) -> Iterator[Path]:
    """Yields `directory` if it is local, or else a temporary copy of it."""
    if not is_remote(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as copy:
        run_transfers(
            lambda name: download_object(directory / name, Path(copy, name)),
            filter(None, list_objects(directory)),
        )
        yield Path(copy)


def run_transfers[Item](transfer: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Calls `transfer` on all `items` in parallel, and raises the first failure."""
    with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as executor:
        list(executor.map(transfer, items, buffersize=2 * TRANSFER_THREAD_COUNT))


@contextlib.contextmanager
def _raise_os_errors(path: Any) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such bucket or object", str(path)) from error
    except Exception as error:  # The clients' exceptions have no common base class.
        cause = (getattr(error, "strerror", None) or str(error) or repr(error)).splitlines()[0]
        code = getattr(error, "errno", None) or errno.EIO
        raise OSError(code, f"{cause:.200}".rstrip("."), str(path)) from error
