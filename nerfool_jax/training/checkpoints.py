"""Training checkpoints. Each is written atomically, and resuming from one is bit-exact."""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import optax

from nerfool_jax.errors import UserError
from nerfool_jax.storage.atomic_write import (
    atomic_output,
    move_into,
    remove_empty_directories,
    remove_files,
)
from nerfool_jax.storage.listing import list_directory, list_files
from nerfool_jax.storage.orbax_io import list_array_files, load_arrays, save_arrays
from nerfool_jax.storage.paths import is_remote
from nerfool_jax.storage.remote import open_local_copy
from nerfool_jax.training.optimizer import ParameterFlattener, TrainState

FORMAT_VERSION = 1
MAX_CHECKPOINT_COUNT = 2
RECORD_FILE = "checkpoint.json"  # Written last and deleted first, so it marks a complete one.
STEP_NAME = re.compile(r"[0-9]{9}")
ARRAY_KEYS = ("weights", "mean", "mean_square")  # The parameters and Adam's two moments.


@dataclass(frozen=True)
class Position:
    """A run's progress. With the seed, it determines all later examples and random keys.

    The field names are stored in checkpoint.json.
    """

    step: int  # The number of completed steps.
    examples: int  # The number of consumed examples.
    batch: int  # The global batch size.


@dataclass(frozen=True)
class Checkpoints:
    """Saves and loads the checkpoints in `directory`, one subdirectory per step."""

    directory: Path
    flattener: ParameterFlattener
    check_lock: Callable[[], None] = lambda: None  # Raises if another job has taken over.

    def save(self, position: Position, state: TrainState) -> None:
        """Writes a checkpoint and deletes all but the latest `MAX_CHECKPOINT_COUNT`.

        Arrays are stored unreplicated and by name, so a run can resume on any device count.
        """
        vectors = state.weights, state.adam.mu, state.adam.nu
        arrays = dict(zip(ARRAY_KEYS, map(self.flattener.unflatten_named, vectors), strict=True))
        record = {
            "format_version": FORMAT_VERSION,
            "position": dataclasses.asdict(position),
            "updates": int(state.adam.count),
        }
        path = self._get_path(position.step)
        self._remove_checkpoint(path)  # An interrupted upload of this step.
        with atomic_output(path, RECORD_FILE) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / RECORD_FILE).write_text(json.dumps(record, indent=2))
            save_arrays(temporary_path / "arrays", arrays)
            if is_remote(
                path
            ):  # The upload is long, so the lock is checked between it and the commit.
                move_into(temporary_path / "arrays", path / "arrays")
                shutil.rmtree(temporary_path / "arrays")
                self.check_lock()
        oldest_kept_step = self.list_steps()[-MAX_CHECKPOINT_COUNT:][0]
        for path in list_directory(self.directory):  # Also what an interrupted deletion left.
            if STEP_NAME.fullmatch(path.name) and int(path.name) < oldest_kept_step:
                self._remove_checkpoint(path)

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, in ascending order."""
        return sorted(
            int(file.parent.name)
            for file in list_files(self.directory)
            if STEP_NAME.fullmatch(file.parent.name)
            and file == self.directory / file.parent.name / RECORD_FILE
        )

    def load_latest(self) -> tuple[Position, TrainState] | None:
        """Returns the latest checkpoint, or None. Raises `UserError` if it cannot be read."""
        if not (steps := self.list_steps()):
            return None
        path = self._get_path(steps[-1])
        with open_local_copy(path) as local_path:
            try:
                return self._load_checkpoint(local_path, path)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore errors have no common base class.
                raise UserError(
                    f"Checkpoint {path} is corrupt. Delete it to resume from the previous "
                    "checkpoint."
                ) from error

    def _remove_checkpoint(self, path: Path) -> None:
        """Keeps any files that a user has added."""
        remove_files([path / RECORD_FILE, *list_array_files(path / "arrays")], self.directory)
        remove_empty_directories(path)

    def _load_checkpoint(self, local_path: Path, path: Path) -> tuple[Position, TrainState]:
        record = json.loads((local_path / RECORD_FILE).read_bytes())
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"Checkpoint {path} has format version {version!r:.20}, but this release reads "
                f"version {FORMAT_VERSION}. Upgrade nerfool-jax."
            )
        position, update_count = Position(**record["position"]), record["updates"]
        counts = position.step, position.examples, position.batch, update_count
        if not (all(type(n) is int and 0 <= n < 2**63 for n in counts) and position.batch):
            raise ValueError("The counts must be non-negative integers, and batch at least 1.")
        arrays = load_arrays(local_path / "arrays")
        weights, mu, nu = (self.flattener.flatten_named(arrays[key]) for key in ARRAY_KEYS)
        adam = optax.ScaleByAdamState(np.array(update_count, np.int32), mu, nu)
        return position, TrainState.create(weights, adam)

    def _get_path(self, step: int) -> Path:
        return self.directory / f"{step:09d}"
