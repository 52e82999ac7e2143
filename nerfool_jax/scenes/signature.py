"""Identifies a scene by its poses, independently of name, resolution, world frame and scale."""

from collections.abc import Sequence

import numpy as np

from nerfool_jax.scenes.scene import Scene

SAMPLE_COUNT = 8
TOLERANCE = 1e-3

Signature = Sequence[float]


def compute_signature(scene: Scene) -> list[float]:
    """Returns the view count, then the relative distances of some cameras from their centroid."""
    positions = np.asarray(scene.cameras.position, float)
    distances = np.linalg.norm(positions - positions.mean(axis=0), axis=1)
    indices = np.linspace(0, len(scene) - 1, SAMPLE_COUNT).astype(int)
    return [len(scene), *np.round(distances[indices] / (distances.mean() or 1), 5).tolist()]


def signatures_match(first: Signature, second: Signature) -> bool:
    """Returns whether two results of `compute_signature` agree to within `TOLERANCE`."""
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=TOLERANCE)
