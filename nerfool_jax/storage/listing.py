"""Lists and reads local or remote paths. Unlike `UPath`'s methods, these hide no failed request."""

from pathlib import Path

from nerfool_jax.storage import remote
from nerfool_jax.storage.paths import is_remote


def list_files(directory: Path) -> list[Path]:
    """Returns all files below `directory`, which need not exist."""
    if is_remote(directory):
        return [directory / name for name in remote.list_objects(directory) if name]
    return list(filter(Path.is_file, directory.rglob("*")))


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, or none if it is not a directory."""
    try:
        if is_remote(directory):
            return [directory / name for name in sorted(remote.list_entry_names(directory))]
        return sorted(directory.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []


def read_bytes(file: Path) -> bytes:
    """Returns the contents of `file`."""
    return remote.read_object(file) if is_remote(file) else file.read_bytes()
