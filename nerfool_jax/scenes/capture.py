"""The `Capture` record that format readers return, and validation of poses and cameras."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.geometry.poses import recenter_poses
from nerfool_jax.scenes.intrinsics import Lens

MAX_VIEWS = 20_000
TEST_VIEW_STRIDE = 8  # Default split: every 8th view is a test view.
NORMALIZED_NEAR_BOUND = (
    1 / 0.75
)  # Minimum near bound after normalization, as in the released models' data.
MAX_MAGNITUDE = 1e12  # Limit on camera parameters, so that their squares fit in float32.

Poses = Float[np.ndarray, "views 3 4"]  # Camera-to-world, in OpenCV axes.
DepthRanges = Float[np.ndarray, "views 2"]  # (near, far)


@dataclass(frozen=True)
class Capture:
    """The contents of a scene directory, before a working resolution is chosen.

    Attributes:
        image_sets: One list of files per stored resolution, each with one file per view.
        poses: Camera-to-world matrices.
        lenses: Intrinsics of each view.
        bounds: Depth interval that contains the visible geometry of each view.
        depth_range: Depth interval to render: `bounds`, with an optional margin.
        test_views: Test view indices. Defaults to every 8th view.
        source_views: Source view indices. Defaults to all views that are not test views.
        anchors: Per-view vectors whose distance ranks source views. See `Scene`.
        unit: Scale factor from the camera file's length unit to that of `poses`.
        white_background: Whether to composite alpha over white. Otherwise alpha is ignored.
        uses_reference_convention: Whether to read intrinsics as the reference loaders do, for
            parity. They use the stored principal point without the half-pixel shift.
        notes: Warnings for the user, such as skipped views.
        depth_source: How `bounds` was estimated, if the format stores none.
        root: The smallest directory that contains all images and camera files, or None if that
            is the directory that the user gave. An absolute path.
        camera_files: The files that the reader used, other than images. Set only with `root`.
    """

    image_sets: Sequence[Sequence[Path]]
    poses: Poses
    lenses: Sequence[Lens]
    bounds: DepthRanges
    depth_range: DepthRanges
    test_views: Sequence[int] | None = None
    source_views: Sequence[int] | None = None
    anchors: Float[np.ndarray, "views _n"] | None = None
    unit: float = 1.0
    white_background: bool = False
    uses_reference_convention: bool = True
    notes: Sequence[str] = ()
    depth_source: str = ""
    root: Path | None = None
    camera_files: Sequence[Path] = ()

    def normalize_frame(self) -> Capture:
        """Returns the capture in LLFF's world frame: the average camera's, with y up and z back.

        Lengths are scaled so that the minimum near bound is `NORMALIZED_NEAR_BOUND`.
        """
        scaled = self.scale_lengths(NORMALIZED_NEAR_BOUND / self.bounds.min())
        return replace(scaled, poses=recenter_poses(scaled.poses)[:, :3] * [[1], [-1], [-1]])

    def scale_lengths(self, unit: float) -> Capture:
        """Returns the capture with its positions and depths multiplied by `unit`."""
        poses = self.poses * [1, 1, 1, unit]
        bounds, depth_range = self.bounds * unit, self.depth_range * unit
        return replace(self, poses=poses, bounds=bounds, depth_range=depth_range, unit=unit)


def compute_angular_anchors(poses: Poses, center: Any = 0) -> Float[np.ndarray, "views 3"]:
    """Returns unit camera positions, which rank source views by their angle about `center`."""
    positions = poses[..., 3] - center
    return positions / np.linalg.norm(positions, axis=-1, keepdims=True).clip(1e-12)


def tile_depth_range(poses: Poses, near: float, far: float) -> DepthRanges:
    """Returns the depth range (`near`, `far`) once for each of `poses`."""
    return np.tile(np.array([near, far], float), (len(poses), 1))


def check_view_count(file: Path, view_count: int) -> None:
    """Raises `UserError`, naming `file`, unless `view_count` is in [1, `MAX_VIEWS`]."""
    if not 0 < view_count <= MAX_VIEWS:
        raise UserError(
            f"{file} has {view_count:,} views, but a scene must have 1 to {MAX_VIEWS:,}."
        )


def check_each_view(is_valid: Any, file: Path | str, names: Sequence[Any], problem: str) -> None:
    """Raises `UserError` for the first view that failed a check.

    Args:
        is_valid: (views,) boolean result of the check.
        file: Camera file or scene name, for the error message.
        names: Name of each view, for the error message.
        problem: Noun phrase that completes "view NAME has ...".
    """
    if not np.all(is_valid):
        name = names[int(np.argmin(is_valid))]
        raise UserError(f"{file}: view {name} has {problem}. Estimate the poses again.")


def check_cameras(cameras: Camera, file: Path | str, names: Sequence[Any]) -> None:
    """Raises `UserError` if the intrinsics, pose or depth range of a view is out of range.

    `cameras` has a leading view axis. `file` and the per-view `names` label the error.
    """
    near, far = cameras.depth_range.T
    checks = {
        "a focal length or principal point out of range": (
            (cameras.focal > 1 / MAX_MAGNITUDE)
            & (cameras.focal < MAX_MAGNITUDE)
            & (abs(cameras.principal_point) < MAX_MAGNITUDE)
        ).all(axis=1),
        "a position out of range": (abs(cameras.camera_to_world) < MAX_MAGNITUDE).all(axis=(1, 2)),
        "depths other than 0 < near < far, or out of range": (near > 1 / MAX_MAGNITUDE)
        & (near < far)
        & (far < MAX_MAGNITUDE),
    }
    for problem, is_valid in checks.items():
        check_each_view(is_valid, file, names, problem)


def normalize_poses(matrices: Any, file: Path | str, names: Sequence[Any]) -> Poses:
    """Returns rigid poses, removing per-axis scale such as that of a scaled Blender camera.

    Args:
        matrices: One 3x4 or 4x4 matrix per view, optionally flattened.
        file: Camera file, for error messages.
        names: Name of each view, for error messages.

    Raises:
        UserError: If a matrix is non-finite, mirrored or skewed.
    """
    poses = np.array([np.array(matrix, float).reshape(-1, 4)[:3] for matrix in matrices])
    check_each_view(
        np.isfinite(poses).all(axis=(1, 2)), file, names, "non-finite values in its pose"
    )
    axes = poses[..., :3]
    axes /= np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-12)
    is_orthonormal = np.abs(axes.mT @ axes - np.eye(3)).max(axis=(1, 2)) < 1e-3
    check_each_view(
        is_orthonormal & (np.linalg.det(axes) > 0), file, names, "axes that are not a rotation"
    )
    return poses


def invert_poses(poses: Poses) -> Poses:
    """Inverts rigid `poses`, converting between camera-to-world and world-to-camera."""
    axes = poses[..., :3].mT
    return np.concatenate([axes, -axes @ poses[..., 3:]], axis=-1)
