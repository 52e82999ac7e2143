"""Saves and loads pytrees of arrays as Orbax checkpoints, independently on each host."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nerfool_jax.storage.listing import list_files
from nerfool_jax.storage.orbax_failures import contain_failed_save

# Orbax reads its path as a glob pattern, and TensorStore turns backslashes into slashes. Any
# path with other characters than these goes through the system's temporary directory.
PLAIN_PATH = re.compile(r"[\w ./:=,+@-]*")
ORBAX_FILE = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|commit_success\.txt|array_metadatas/process_\d+"
    r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
)


def save_arrays(directory: Path, tree: Any) -> None:
    """Writes `tree` to the new `directory` and verifies it by reading it back.

    Raises:
        OSError: If the write or the verification fails.
    """
    tree = jax.device_get(tree)
    parent = directory.absolute().parent
    with tempfile.TemporaryDirectory(
        dir=parent if _is_plain_path(parent) else None
    ) as temporary_directory:
        temporary_path = Path(temporary_directory) / "arrays"
        _write_checkpoint(temporary_path, tree)
        # Orbax writes the absolute path into this marker, which shared weights must not reveal.
        (temporary_path / "commit_success.txt").write_text("")
        for file in list_files(temporary_path):
            destination = directory / file.relative_to(temporary_path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, destination)
    if not _matches_saved_tree(directory, tree):
        raise OSError(errno.EIO, "The saved arrays do not read back as written", str(directory))


def load_arrays(directory: Path) -> Any:
    """Returns the saved tree as dicts and lists of NumPy arrays. Shapes are not checked."""
    with _open_plain_path(directory.absolute()) as path:
        return _make_checkpointer().restore(path)


def list_array_files(directory: Path) -> list[Path]:
    """Returns the files that `save_arrays` wrote in `directory`."""
    files = list_files(directory)
    return [file for file in files if ORBAX_FILE.fullmatch(file.relative_to(directory).as_posix())]


def _is_plain_path(path: Path) -> bool:
    return bool(
        PLAIN_PATH.fullmatch(path.resolve().as_posix()) and PLAIN_PATH.fullmatch(path.as_posix())
    )


@contextlib.contextmanager
def _open_plain_path(directory: Path) -> Iterator[Path]:
    if _is_plain_path(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        destination = Path(temporary_directory) / "arrays"
        for file in list_array_files(directory):
            (target := destination / file.relative_to(directory)).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(file, target)
        yield destination


def _matches_saved_tree(directory: Path, tree: Any) -> bool:
    try:
        restored = load_arrays(directory)
    except Exception:  # Orbax and TensorStore exceptions have no common base class.
        return False
    # Orbax restores records as dicts, whose leaves are in another order.
    actual, expected = (
        sorted(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(t)) for t in (restored, tree)
    )
    return actual == expected


def _write_checkpoint(directory: Path, tree: Any) -> None:
    try:
        with contain_failed_save(directory.parent):
            _make_checkpointer().save(directory, tree)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error
    except ValueError as error:  # TensorStore reports the errno only in its message.
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(directory)) from error
        raise


def _make_checkpointer() -> Any:
    """Avoids `orbax.checkpoint.v1`, whose `save` waits for all hosts even if only one is active."""
    import orbax.checkpoint as orbax  # Slow to import, and not needed for PyTorch files.

    process_index = jax.process_index()
    options = orbax.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=options)
    return orbax.Checkpointer(handler, multiprocessing_options=options)
