"""The perturbations and optimizer states of `protect`, on disk, so that memory is bounded."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.runs.records import FORMAT_VERSION, read_npz, write_npz, write_record

INDEX_FILE = "index.json"
MAX_PENDING_BYTES = 2**29
SECONDS_PER_COMMIT = 30


class ProtectionState:
    """Each view's variables, a pytree of arrays with a leading axis of size 1.

    A commit writes the changed views under new names, and then the index that names them. An
    interruption at any point therefore leaves the state of one step.

    Attributes:
        losses: The objective at each step so far.
        model_indices: The member of the ensemble that each step attacked.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._commit_time = directory, time.monotonic()
        self._pending: dict[int, list[np.ndarray]] = {}
        self.losses: list[float] = []
        self.model_indices: list[int] = []
        self._steps: dict[int, int] = {}  # By view, the step at which its file was written.
        if (directory / INDEX_FILE).exists():
            self._read_index(directory / INDEX_FILE)

    @property
    def step(self) -> int:
        """The number of steps so far."""
        return len(self.losses)

    def read(self, view: int, initial: Any) -> Any:
        """Returns the variables of `view`, or `initial` if it has had no update."""
        if view in self._pending:
            return jax.tree.unflatten(jax.tree.structure(initial), self._pending[view])
        if view not in self._steps:
            return initial
        try:
            leaves = read_npz(self._get_file(view)).values()
            return jax.tree.unflatten(jax.tree.structure(initial), leaves)
        except ValueError as error:
            raise _make_damage_error(self._get_file(view)) from error

    def update(self, views: Sequence[int], stacked: Any, model_index: int, loss: float) -> None:
        """Records one step, with the new variables of `views` along the leading axis."""
        for position, view in enumerate(views):
            leaves = jax.tree.leaves(stacked)
            self._pending[view] = [leaf[position : position + 1].copy() for leaf in leaves]
        self.losses.append(loss)
        self.model_indices.append(model_index)
        byte_count = sum(leaf.nbytes for leaves in self._pending.values() for leaf in leaves)
        is_due = time.monotonic() - self._commit_time > SECONDS_PER_COMMIT
        if is_due or byte_count > MAX_PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        """Stores all updates so far."""
        for view, leaves in self._pending.items():
            self._steps[view] = self.step
            write_npz(self._get_file(view), {str(i): leaf for i, leaf in enumerate(leaves)})
        index = {"steps": self._steps, "losses": self.losses, "model_indices": self.model_indices}
        write_record(self._directory / INDEX_FILE, index)
        for file in set(self._directory.glob("[0-9]*-[0-9]*.npz")) - set(
            map(self._get_file, self._steps)
        ):
            file.unlink()
        self._pending, self._commit_time = {}, time.monotonic()

    def _get_file(self, view: int) -> Path:
        return self._directory / f"{view:03d}-{self._steps[view]:09d}.npz"

    def _read_index(self, file: Path) -> None:
        try:
            index = json.loads(file.read_bytes())
            if (version := index["format_version"]) == FORMAT_VERSION:
                self.losses = [float(loss) for loss in index["losses"]]
                self.model_indices = [int(model) for model in index["model_indices"]]
                self._steps = {int(view): int(step) for view, step in index["steps"].items()}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise _make_damage_error(file) from error
        if version != FORMAT_VERSION:
            raise UserError(f"{file} has format version {version!r:.20}. Upgrade nerfool-jax.")


def _make_damage_error(file: Path) -> UserError:
    return UserError(f"{file} is damaged. Give --overwrite to start again.")
