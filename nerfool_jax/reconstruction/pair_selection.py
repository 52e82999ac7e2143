"""Selects the image pairs to match, so that full matching takes linear time in the image count.

This is preemptive matching (Wu, 2013): a pair's few largest features predict its overlap. Unlike
COLMAP's vocabulary tree it needs no download, and unlike sequential matching no file order.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from nerfool_jax.runtime.listener import Listener

FEATURE_COUNT, NEIGHBOR_COUNT = 512, 12
MAX_DISTANCE_RATIO = 0.8  # Lowe's ratio test.


def select_largest_features(keypoints: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Returns unit descriptors. A row of `keypoints` is x, y and a 2x2 affine shape."""
    areas = np.abs(np.linalg.det(keypoints[:, 2:].reshape(-1, 2, 2)))
    largest = descriptors[np.argsort(-areas, kind="stable")[:FEATURE_COUNT]].astype(np.float32)
    return largest / np.linalg.norm(largest, axis=1, keepdims=True).clip(1)


def select_pairs(descriptors: Sequence[np.ndarray], listener: Listener) -> list[tuple[int, int]]:
    """Returns sorted index pairs: each image with its successor and its most similar images."""
    count = len(descriptors)
    scores = np.zeros((count, count))
    for first in range(count):
        listener.task("Selecting image pairs", first**2, count**2)
        for second in range(first):
            match_count = _count_matches(descriptors[first], descriptors[second])
            scores[first, second] = scores[second, first] = 1 + match_count
    # The spanning tree joins groups of similar images, whose neighbors are all within the group.
    is_selected = (minimum_spanning_tree(-scores).toarray() != 0) | np.eye(count, k=1, dtype=bool)
    neighbors = np.argsort(-scores, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    np.put_along_axis(is_selected, neighbors, True, axis=1)
    return [(a, b) for a, b in np.argwhere(np.triu(is_selected | is_selected.T, k=1)).tolist()]


def _count_matches(first: np.ndarray, second: np.ndarray) -> int:
    if min(len(first), len(second)) < 2:
        return 0
    similarities = first @ second.T
    nearest = np.arange(len(first)), similarities.argmax(axis=1)
    best = similarities[nearest]
    similarities[nearest] = -1
    # For unit vectors, the squared distance is 2 (1 - similarity).
    passes = 1 - best < MAX_DISTANCE_RATIO**2 * (1 - similarities.max(axis=1))
    return len(np.unique(nearest[1][passes]))
