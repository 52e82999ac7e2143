"""Estimates depth bounds and source-view anchors for formats that store neither."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.capture import Capture, DepthRanges, Poses, check_each_view
from nerfool_jax.scenes.image_matching import ImageMatches
from nerfool_jax.scenes.intrinsics import Lens

MAX_POINTS = 4096
MIN_VISIBLE_POINTS = 20  # A view with fewer points gets the bounds of the whole scene.
DEPTH_PERCENTILES = (0.5, 99.5)
DEPTH_MARGINS = (0.8, 1.6)
NEIGHBOR_COUNT = 32
MIN_CONVERGENCE = np.sin(np.radians(8)) ** 2
MIN_NEAR_FRACTION = 0.05  # Of the far bound, for a camera inside a bounding volume.

Points = Float[np.ndarray, "_points 3"]


def make_user_capture(
    file: Path, matches: ImageMatches, poses: Poses, lenses: Sequence[Lens], points: Points
) -> Capture:
    """Returns a normalized capture with estimated depth bounds and anchors.

    Args:
        file: Camera file, for error messages.
        matches: Image files of the views.
        poses: Camera-to-world matrices, one per matched image.
        lenses: Intrinsics, one per matched image.
        points: Sparse point cloud in the world frame of `poses`. May be empty.
    """
    bounds, depth_source = (
        _estimate_bounds_from_points(poses, lenses, points),
        "from the sparse points",
    )
    if bounds is None:
        bounds, depth_source = (
            _estimate_bounds_from_cameras(poses, lenses),
            "estimated from the cameras alone",
        )
    if not bounds.min() > 1e-9 * np.abs(poses[..., 3]).max():
        raise UserError(
            f"{file}: all cameras have the same position, so depth bounds cannot be estimated. "
            "Capture the scene from several positions."
        )
    capture = Capture(
        matches.image_sets, poses, lenses, bounds, bounds * DEPTH_MARGINS,
        uses_reference_convention=False, notes=matches.notes, depth_source=depth_source,
    ).normalize_frame()  # fmt: skip
    # Rank source views by both position and look-at point. The position dominates in an orbit
    # around an object, and the look-at point for a panning camera.
    forward, position = capture.poses[..., 2], capture.poses[..., 3]
    look_at_points = position + forward * np.median(2 / (1 / capture.bounds).sum(axis=1))
    return replace(capture, anchors=np.concatenate([position, look_at_points], axis=-1))


def clip_volume_depths(
    file: Path, names: Sequence[str], center_depths: np.ndarray, radii: np.ndarray
) -> DepthRanges:
    """Returns the depths of a bounding volume that are in front of each camera.

    Args:
        file: File that defines the volume, for error messages.
        names: Name of each view, for error messages.
        center_depths: Depth of the volume's center in each view.
        radii: Half the volume's extent along each view's optical axis.
    """
    near, far = center_depths - radii, center_depths + radii
    check_each_view(far > 0, file, names, "the bounding volume behind it")
    return np.stack([np.maximum(near, MIN_NEAR_FRACTION * far), far], axis=1)


def _estimate_bounds_from_points(
    poses: Poses, lenses: Sequence[Lens], points: Points
) -> DepthRanges | None:
    """Returns percentiles of the visible points' depths, or None if most views see too few."""
    points = points[np.isfinite(points).all(axis=1)]
    points = points[:: len(points) // MAX_POINTS + 1]
    bounds = np.full((len(poses), 2), np.nan)
    for view, (pose, lens) in enumerate(zip(poses, lenses, strict=True)):
        x, y, z = pose[:, :3].T @ (points - pose[:, 3]).T
        # Homogeneous pixel coordinates: not divided by z.
        u = x * lens.focal[0] + z * lens.center[0]
        v = y * lens.focal[1] + z * lens.center[1]
        is_visible = (u > 0) & (u < z * lens.size[1]) & (v > 0) & (v < z * lens.size[0])
        if is_visible.sum() >= MIN_VISIBLE_POINTS:
            bounds[view] = np.percentile(z[is_visible], DEPTH_PERCENTILES)
    if np.isnan(bounds).mean() > 0.5:
        return None
    return np.where(np.isnan(bounds), [np.nanmin(bounds), np.nanmax(bounds)], bounds)


def _estimate_bounds_from_cameras(poses: Poses, lenses: Sequence[Lens]) -> DepthRanges:
    """Returns bounds from the poses. The near bound dominates: models sample in inverse depth."""
    forward, position = poses[..., 2], poses[..., 3]
    projectors = np.eye(3) - forward[:, :, None] * forward[:, None]
    if np.linalg.eigvalsh(projectors.mean(axis=0))[0] > MIN_CONVERGENCE:
        # Least-squares intersection of the optical axes.
        convergence_point = np.linalg.solve(
            projectors.sum(axis=0), (projectors @ position[..., None]).sum(axis=0)
        )
        distance = ((convergence_point[:, 0] - position) * forward).sum(axis=1)
        if np.mean(distance > 0) > 0.9:
            return distance.clip(np.median(distance) / 4)[:, None] * [0.4, 6]
    # Forward-facing views are assumed to overlap, so the near bound is the depth at which
    # neighboring frusta stop overlapping. Subsampling removes the dependence on video frame rate.
    sampled_positions = position[:: len(poses) // (4 * NEIGHBOR_COUNT) + 1]
    distances = np.linalg.norm(sampled_positions[:, None] - sampled_positions, axis=-1)
    baselines = np.sort(distances)[:, :NEIGHBOR_COUNT].max(axis=1)
    relative_focal = np.median([lens.focal[0] / max(lens.size) for lens in lenses])
    return np.tile(np.median(baselines) * relative_focal * np.array([1, 50]), (len(poses), 1))
