"""Whether a scene's poses fit its images, as every command and `inspect` report it."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nerfool_jax.geometry.cameras import Views
from nerfool_jax.metrics.epipolar import LINE_OFFSETS, detect_corners, match_corners
from nerfool_jax.scenes.image_io import MIN_SIDE, Size
from nerfool_jax.scenes.scene import Scene

CHECKED_VIEW_COUNT, CHECKED_SIDE, SOURCE_COUNT = 5, 160, 2
MIN_CORNER_COUNT = 16
ROLL_180 = np.float32([-1, -1, 1, 1])
REMEDY = "Check the axes, the pairing of images and the depths."


class PoseCheck(NamedTuple):
    """The result of `check_poses`. `is_doubtful` is False if the poses could not be checked."""

    is_doubtful: bool
    description: str


def check_poses(scene: Scene) -> PoseCheck:
    """Checks that most corners of sampled views match their nearest sources on epipolar lines."""
    is_matched, is_visible, is_matched_if_rolled = _match_sampled_views(scene)
    if len(is_matched) < MIN_CORNER_COUNT:
        return PoseCheck(False, "not checked: the scene has too few views or too little texture")
    if is_visible.sum() < MIN_CORNER_COUNT:
        return PoseCheck(True, f"DOUBTFUL: neighboring views do not overlap. {REMEDY}")
    fraction = is_matched.sum() / is_visible.sum()
    finding = (
        f"{fraction:.0%} of {is_visible.sum()} corners match a neighboring view on their epipolar "
        f"line ({1 / len(LINE_OFFSETS):.0%} would by chance)"
    )
    if fraction <= 0.5:
        return PoseCheck(True, f"DOUBTFUL: {finding}. {REMEDY}")
    # In an orbit, negating x and y inverts the relief but nearly preserves the epipolar lines (the
    # Necker reversal). McNemar's test compares the two hypotheses, at three standard deviations.
    differences = (is_matched_if_rolled.astype(int) - is_matched)[is_visible]
    if differences.sum() > 3 * np.sqrt(np.count_nonzero(differences)):
        return PoseCheck(True, "DOUBTFUL: the images fit better with camera x and y axes negated.")
    return PoseCheck(False, f"plausible: {finding}")


def list_pose_warnings(scene: Scene) -> list[str]:
    """A warning rather than an error, since views that hardly overlap can be doubted wrongly."""
    if scene.files and (result := check_poses(scene)).is_doubtful:
        return [f"Poses of {scene.name}: {result.description}"]
    return []


def compute_checked_size(scene: Scene) -> Size:
    """Returns the (height, width) to which `check_poses` downscales the images."""
    size = np.array(scene.cameras.size)
    scale = min(1, max(CHECKED_SIDE / size.max(), MIN_SIDE / size.min()))
    height, width = np.round(size * scale).astype(int).tolist()
    return height, width


def _match_sampled_views(scene: Scene) -> np.ndarray:
    """Returns (3, corners): `match_corners`' masks, then its matches after `ROLL_180`."""
    results = [np.zeros((3, 0), bool)]
    for target in np.unique(np.linspace(0, len(scene) - 1, CHECKED_VIEW_COUNT, dtype=int)).tolist():
        views = _downscale_views(scene, [target, *scene.rank_sources(target)[:SOURCE_COUNT]])
        corners, is_usable = detect_corners(views.images[0])
        for index in range(1, len(views.images)):
            images, cameras = views.images[[0, index]], views.cameras[np.array([0, index])]
            rolled = cameras.replace(camera_to_world=cameras.camera_to_world * ROLL_180)
            masks = match_corners(images, cameras, corners)
            rolled_matches, _ = match_corners(images, rolled, corners)
            results.append(np.array([*masks, rolled_matches])[:, is_usable])
    return np.concatenate(results, axis=1)


def _downscale_views(scene: Scene, indices: list[int]) -> Any:
    size, cameras = np.array(scene.cameras.size), scene.cameras[np.array(indices)]
    height, width = compute_checked_size(scene)
    scales = np.float32([width / size[1], height / size[0]])
    images: Any = np.stack([
        Image.fromarray(scene.images_uint8[index]).resize((width, height), Image.Resampling.LANCZOS)
        for index in indices
    ])  # fmt: skip
    principal_point = (cameras.principal_point + 0.5) * scales - 0.5
    cameras = cameras.replace(
        focal=cameras.focal * scales, principal_point=principal_point, size=(height, width)
    )
    return Views(images / np.float32(255), cameras)
