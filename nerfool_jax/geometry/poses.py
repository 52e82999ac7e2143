"""NumPy operations on sets of camera-to-world poses."""

import numpy as np
from jaxtyping import Float


def recenter_poses(poses: Float[np.ndarray, "views 3 4"]) -> Float[np.ndarray, "views 4 4"]:
    """Expresses camera-to-world `poses` in the coordinate frame of their average pose.

    That frame has the mean forward axis, and the mean down axis orthogonalized against it.
    """
    _, down, forward, position = poses.mean(axis=0).T
    right = np.cross(down, forward)
    if np.linalg.norm(right) < 1e-6:  # The mean axes cancel in a 360-degree capture.
        _, down, forward, _ = poses[0].T
        right = np.cross(down, forward)
    axes = np.stack([right, np.cross(forward, right), forward], axis=-1)
    average = np.column_stack([axes / np.linalg.norm(axes, axis=0), position])
    return np.linalg.inv(to_homogeneous(average)) @ to_homogeneous(poses)


def to_homogeneous(poses: Float[np.ndarray, "*views 3 4"]) -> Float[np.ndarray, "*views 4 4"]:
    """Appends the row (0, 0, 0, 1) to each of `poses`."""
    last_row = np.broadcast_to([0, 0, 0, 1], (*poses.shape[:-2], 1, 4))
    return np.concatenate([poses, last_row], axis=-2)
