"""Public API for adding a scene format. See docs/scenes.md for an example."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.capture import Capture, normalize_poses
from nerfool_jax.scenes.depth_bounds import make_user_capture
from nerfool_jax.scenes.image_matching import match_images_by_name
from nerfool_jax.scenes.intrinsics import Distortion, Lens

__all__ = ["Capture", "Distortion", "Format", "Lens", "holding", "posed_images"]


class Format(NamedTuple):
    """A scene format.

    Attributes:
        find: Returns the camera file if the given directory has this format, else None.
        read: Parses (directory, camera file) into a `Capture`.
    """

    find: Callable[[Path], Path | None]
    read: Callable[[Path, Path], Capture]


def holding(*names: str) -> Callable[[Path], Path | None]:
    """Returns a `Format.find` function that requires all `names` to exist in the directory.

    `names` are relative paths of files or directories. The first is the camera file.
    """

    def find_camera_file(directory: Path) -> Path | None:
        return directory / names[0] if all((directory / name).exists() for name in names) else None

    return find_camera_file


def posed_images(
    directory: Path,
    file: Path,
    names: Sequence[str],
    camera_to_world: Any,
    lenses: Sequence[Lens],
    *,
    points: Any = (),
    test_names: Collection[str] = (),
) -> Capture:
    """Builds a `Capture` with the image matching and depth estimation used for COLMAP models.

    Args:
        directory: Scene directory.
        file: Camera file, for error messages.
        names: Image path of each view, relative to `directory`.
        camera_to_world: 3x4 or 4x4 matrix of each view, in OpenCV axes.
        lenses: Intrinsics of each view.
        points: (n, 3) surface points in world coordinates, used to estimate the depth bounds.
        test_names: The entries of `names` that are test views. Defaults to every 8th view.
    """
    if not len(names) == len(camera_to_world) == len(lenses):
        counts = f"{len(names)} images, {len(camera_to_world)} poses and {len(lenses)} lenses"
        raise UserError(f"{file} gives {counts}, but each view needs one of each.")
    matches = match_images_by_name(directory, names, file)
    names, lenses = [names[i] for i in matches.indices], [lenses[i] for i in matches.indices]
    poses = normalize_poses([camera_to_world[i] for i in matches.indices], file, names)
    points = np.array(points, float).reshape(-1, 3)
    test_views = [view for view, name in enumerate(names) if name in test_names]
    if test_names and not test_views:
        raise UserError(f"{file}: none of its test views has an image file.")
    return replace(make_user_capture(file, matches, poses, lenses, points), test_views=test_views)
