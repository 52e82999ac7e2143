"""Chooses each step's model, target view and source views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nerfool_jax.scenes.scene import Scene

WITHHELD_FRACTION = 0.15  # A victim takes the nearest views that it has not withheld for testing.
SOURCE_EPOCH_PERIOD = 11
RECENT_STEP_COUNT = 100


class Selection(NamedTuple):
    target: int
    sources: tuple[int, ...]  # Nearest to the target first, as a victim orders them.


@dataclass(frozen=True)
class Schedule:
    """In each epoch, every view is the target of one step.

    An isolated view is no other view's nearest source. So in every `SOURCE_EPOCH_PERIOD`-th epoch,
    each view is instead a source of its nearest neighbor.

    Attributes:
        scene: Supplies the distances between views.
        source_count: Source views per step.
        norm: The order of the distance norm.
        seed: Seeds the order of each epoch.
    """

    scene: Scene
    source_count: int
    norm: int
    seed: int

    def select(self, step: int, rng: np.random.Generator) -> Selection:
        """Returns the views of step number `step`, drawing the withheld views from `rng`."""
        epoch, position = divmod(step, len(self.scene))
        view = int(np.random.default_rng([self.seed, epoch]).permutation(len(self.scene))[position])
        is_source = epoch % SOURCE_EPOCH_PERIOD == 0
        target = int(self._rank_neighbors(view)[0]) if is_source else view
        neighbors = self._rank_neighbors(target)
        priorities = 1 * (rng.uniform(size=len(neighbors)) < WITHHELD_FRACTION)
        priorities[neighbors == view] = -1
        ranks = np.sort(np.argsort(priorities, kind="stable")[: self.source_count])
        return Selection(target, (*neighbors[ranks].tolist(),))

    def _rank_neighbors(self, view: int) -> np.ndarray:
        others = np.delete(np.arange(len(self.scene)), view)
        return np.array(self.scene.rank_views(others, view, self.norm))


def choose_model(
    model_count: int, indices: Sequence[int], losses: Sequence[float], rng: np.random.Generator
) -> int:
    """Draws a model in inverse proportion to its recent loss, since a victim takes the best one.

    `indices` and `losses` are those of the steps so far. A model without a recent step goes next.
    """
    recent, recent_losses = indices[-RECENT_STEP_COUNT:], losses[-RECENT_STEP_COUNT:]
    counts = np.bincount(np.array(recent, int), minlength=model_count)
    if not counts.all():
        return int(counts.argmin())
    weights = counts / np.bincount(recent, recent_losses).clip(1e-12)
    return int(rng.choice(model_count, p=weights / weights.sum()))
