"""Finds and reads the stored `attack` and `render` runs of every release."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from nerfool_jax.config import iterate_fields
from nerfool_jax.config.ineffective import find_ineffective_fields
from nerfool_jax.errors import UserError
from nerfool_jax.runs.manifest import get_family, read_description
from nerfool_jax.runs.records import FORMAT_VERSION, Record
from nerfool_jax.runs.stored_evaluation import flatten_scores
from nerfool_jax.storage.listing import list_directory
from nerfool_jax.storage.paths import parse_local_path

# Others' runs do not describe themselves: a training's validations name its initial weights.
SEARCHED_COMMANDS = ("attack", "audit", "reproduce", "sweep")
MAX_LISTED_RUNS = 5
SETTING_SECTIONS = ("scene", "model", "attack", "defense")
# These select which scores are stored, or act only through the views, which are compared instead.
IGNORED_FIELDS = ("attack.components", "attack.export", "scene.splits")


@dataclass(frozen=True)
class StoredRun:
    """A finished run.

    Attributes:
        directory: Its output directory.
        settings: "command" and the config fields by dotted name; None if a field has no effect.
        digests: The fingerprint's entries that the settings do not show, such as the hash of the
            weights under "model.weights".
        scores: By view index, then by names such as "attacked_psnr".
        warnings: Reasons to distrust the scores.
    """

    directory: Path
    settings: dict[str, Any]
    digests: dict[str, Any]
    scores: dict[int, dict[str, float]]
    warnings: tuple[str, ...]


def read_runs(locations: Iterable[str | Path]) -> tuple[list[StoredRun], list[str]]:
    """Returns the finished runs in or below the directories, and a note on any unfinished ones."""
    directories: dict[Path, Path] = {}  # By resolved path, so that a run is read once.
    for location in locations:
        root = parse_local_path(location, "The directory")
        if not root.is_dir():
            raise UserError(f"{root} is not a directory. Give the output directories of runs.")
        if not (found := list(find_run_directories(root, set()))):
            raise UserError(f"{root} holds no run of attack or render. Give another directory.")
        directories |= {path.resolve(): path for path in found}
    runs = {path: read_run(path) for path in directories.values()}
    finished = [run for run in runs.values() if run]
    unfinished = [str(path) for path, run in runs.items() if not run]
    if not finished:
        raise UserError(
            f"{unfinished[0]} is unfinished, and no other run is finished. Repeat its command."
            if unfinished
            else "No directory is given. Give the output directories of runs."
        )
    return finished, describe_omitted("Omitted as unfinished", unfinished)


def describe_omitted(reason: str, names: Sequence[str]) -> list[str]:
    """Returns one note that names the first few of `names`, or no note if there are none."""
    hidden_count = len(names) - MAX_LISTED_RUNS
    suffix = f"; and {hidden_count} more" * (hidden_count > 0)
    return [f"{reason}: {'; '.join(names[:MAX_LISTED_RUNS])}{suffix}"] * bool(names)


def find_run_directories(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yields the runs in or below `directory`. `visited` stops cycles of symbolic links."""
    visited.add(directory.resolve())
    description = read_description(directory)
    family = description and get_family(description)
    if family == "attack":
        yield directory
    elif not family and (directory / "metrics.json").exists() and (directory / "views").is_dir():
        raise UserError(f"{directory}/config.json is missing or damaged. Move that run elsewhere.")
    if family and family not in SEARCHED_COMMANDS:
        return
    for child in list_directory(directory):
        if child.is_dir() and not child.name.startswith(".") and child.resolve() not in visited:
            yield from find_run_directories(child, visited)


def read_run(directory: Path) -> StoredRun | None:
    """Returns the run in `directory`, or None unless it has scored every target view."""
    description, file = read_description(directory), directory / "metrics.json"
    if not (description and file.exists()):
        return None
    try:
        metrics = json.loads(file.read_bytes())
        for version in {description["format_version"], metrics["format_version"]}:
            if version != FORMAT_VERSION:
                raise UserError(
                    f"{directory} has format version {version!r:.20}. Upgrade nerfool-jax."
                )
        scores = {int(view["index"]): flatten_scores(view) for view in metrics["views"]}
        if not all(view and all(map(math.isfinite, view.values())) for view in scores.values()):
            raise ValueError("A score is missing or not finite.")
        settings, digests = _read_settings(description)
        warnings = tuple(map(str, metrics.get("warnings", ())))
        is_finished = scores and scores.keys() == set(settings["scene.targets"])
    except UserError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError,
            ValueError) as error:  # fmt: skip
        raise UserError(
            f"metrics.json or config.json in {directory} is damaged. Repeat that run's command."
        ) from error
    return StoredRun(directory, settings, digests, scores, warnings) if is_finished else None


def _read_settings(description: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    # A field that an earlier release lacks is an option, whose default never changes.
    stored = {name: default for name, _, default in iterate_fields()} | _flatten(description)
    identity = _flatten(description["identity"])
    is_random = not (stored["model.weights"] or stored["model.loader"])
    digests = {
        name: value
        for name, value in identity.items()
        if "." in name and value != stored.get(name)
        # Random weights depend on the seed, over which runs are averaged.
        and not (is_random and name == "model.weights")
    }  # fmt: skip
    sections = unflatten_dict(stored, sep=".")
    config = SimpleNamespace(
        **{name: SimpleNamespace(**sections[name]) for name in (*SETTING_SECTIONS, "train")}
    )
    unused_fields = set(find_ineffective_fields(config))
    if stored["scene.size"]:
        unused_fields.add("scene.factor")
    if identity["command"] == "render":  # The scope selects the source views.
        unused_fields |= {name for name in stored if name.startswith("attack.")} - {"attack.scope"}
    settings = {  # An unset function becomes "", since None marks a field without effect.
        name: None if name in unused_fields else "" if value is None else value
        for name, value in stored.items()
        if name in ("seed", "stride", "crop") or name.partition(".")[0] in SETTING_SECTIONS
        if name not in IGNORED_FIELDS
    }
    return {"command": identity["command"]} | settings, digests


def _flatten(record: Record) -> dict[str, Any]:
    return {name: to_hashable(value) for name, value in flatten_dict(record, sep=".").items()}


def to_hashable(value: Any) -> Any:
    """Returns `value` with its lists as tuples."""
    return tuple(map(to_hashable, value)) if isinstance(value, list | tuple) else value
