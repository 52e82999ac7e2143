"""The files that a run wrote, which are all that `--overwrite` deletes.

The list follows from the stored formats, so it holds for the runs of every release.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from nerfool_jax.runs.records import RENDER_KINDS, SHARED_RECORD_FILE, Record
from nerfool_jax.storage.listing import list_directory, read_bytes
from nerfool_jax.storage.orbax_io import list_array_files
from nerfool_jax.storage.paths import is_remote

VIDEO = "clean_and_attacked"
EXPORT_DIRECTORY = "export"
FILE_LIST = "files.json"  # Lists the files whose names come from a capture.
VIEW_INDEX, STEP = r"\d{3,}", r"\d{9}"


def read_description(directory: Path) -> Record | None:
    """Returns the config.json of the run in `directory`, or None if it holds no run."""
    try:
        description = json.loads(read_bytes(directory / "config.json"))
        return description if get_family(description) and "format_version" in description else None
    except OSError as error:  # A failed request does not show that there is no run.
        if is_remote(directory) and not isinstance(error, FileNotFoundError):
            raise
    except AttributeError, LookupError, RecursionError, TypeError, ValueError:
        pass
    return None


def read_version_1(directory: Path) -> Record | None:
    """Returns the config.json of the run in `directory` if it has fingerprint version 1."""
    description = read_description(directory)
    return description if description and "fingerprint_version" not in description else None


def remove_model_code(identity: Record) -> Record:
    """Returns `identity` as in fingerprint version 1. An audit's has a list of models."""

    def remove_code(model: Record) -> Record:
        return {name: value for name, value in model.items() if name != "code"}

    if not (model := identity.get("model")):
        return identity
    return identity | {
        "model": list(map(remove_code, model)) if isinstance(model, list) else remove_code(model)
    }


def get_family(description: Record) -> str:
    """Commands of one family write the same files, so they may replace each other's."""
    return description["identity"]["command"].replace("render", "attack")


def hash_identity(identity: Record) -> str:
    """Returns the suffix of a run's default directory."""
    # Stored names hash the text as NumPy encodes a string.
    return hashlib.sha256(json.dumps(identity).encode("utf-32-le")).hexdigest()[:6]


def list_run_files(directory: Path) -> list[Path]:
    """Returns the files of the run in `directory`, without its config.json."""
    description = read_description(directory)
    listers = {
        "attack": _list_results,
        "audit": _list_audit,
        "protect": _list_protection,
        "train": _list_training,
    }
    lister = description and listers.get(get_family(description))
    files = lister(directory) if lister else ()
    # `UPath.is_file` hides a failed request, and deleting an absent object is harmless.
    return [file for file in files if is_remote(file) or file.is_file()]


def _list_results(directory: Path) -> Iterator[Path]:
    yield from _match_paths(directory, rf"metrics\.json|report\.html|{VIDEO}\.(gif|mp4)")
    if (directory / SHARED_RECORD_FILE).exists():
        yield directory / SHARED_RECORD_FILE
        yield from _list_sources(directory)
    for record in _match_paths(directory, "views", VIEW_INDEX, r"view\.json"):
        yield record
        yield from _match_paths(record.parent, rf"({'|'.join(RENDER_KINDS)})\.(png|npz)")
        yield from _list_sources(record.parent)


def _list_sources(directory: Path) -> Iterator[Path]:
    yield directory / "sources.npz"
    yield from _match_paths(directory, "sources", rf"{VIEW_INDEX}\.png")
    yield from read_file_list(directory / EXPORT_DIRECTORY)


def _list_protection(directory: Path) -> Iterator[Path]:
    yield from _match_paths(directory, r"protection\.json|report\.html")
    yield from _match_paths(directory, "state", rf"index\.json|{VIEW_INDEX}(\.json|-{STEP}\.npz)")
    yield from read_file_list(directory)


def read_file_list(directory: Path) -> list[Path]:
    """Returns the listed files that are inside `directory`, and then the list itself."""
    try:
        names = [PurePosixPath(x) for x in json.loads(read_bytes(directory / FILE_LIST))["files"]]
    except FileNotFoundError, NotADirectoryError, LookupError, TypeError, ValueError:
        return []
    inside = (name for name in names if not name.is_absolute() and ".." not in name.parts)
    return [*(directory / name for name in inside), directory / FILE_LIST]


def _list_audit(directory: Path) -> Iterator[Path]:
    yield from _match_paths(directory, r"audit\.json|report\.html")
    yield from _match_paths(directory, "runs", "clean", r"[0-9a-f]{16}\.npz")
    for run in _match_paths(directory, "runs", r"(?s)attack-.*-[0-9a-f]{6}"):
        description = read_description(run)
        if description and run.name.endswith(hash_identity(description["identity"])):
            yield from _list_nested_run(run)


def _list_training(directory: Path) -> Iterator[Path]:
    yield directory / "log.jsonl"
    yield from _match_paths(directory, "tensorboard", r"events\.out\.tfevents\.\d+\.\d{6}")
    for checkpoint in _match_paths(directory, "checkpoints", STEP):
        yield checkpoint / "checkpoint.json"
        yield from list_array_files(checkpoint / "arrays")
    for weights in _match_paths(directory, rf"weights(-{STEP}|-earlier)?"):
        yield from _match_paths(weights, r"(model|training)\.json")
        yield from list_array_files(weights / "params")
    for run in _match_paths(directory, "validation", STEP):
        yield from _list_nested_run(run)


def _list_nested_run(directory: Path) -> list[Path]:
    description = read_description(directory)
    is_attack = description and get_family(description) == "attack"
    return [*_list_results(directory), directory / "config.json"] if is_attack else []


def _match_paths(directory: Path, pattern: str, *patterns: str) -> Iterator[Path]:
    """Yields the paths below `directory` whose components match those regular expressions."""
    for path in list_directory(directory):
        if re.fullmatch(pattern, path.name):
            yield from _match_paths(path, *patterns) if patterns else [path]
