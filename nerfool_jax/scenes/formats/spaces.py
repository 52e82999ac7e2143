"""Spaces (Flynn et al., 2019): `models.json` lists a rig's cameras at each rig position."""

from pathlib import Path

import numpy as np

from nerfool_jax.scenes.camera_files import read_json
from nerfool_jax.scenes.capture import Capture, normalize_poses, tile_depth_range
from nerfool_jax.scenes.image_io import read_image_size
from nerfool_jax.scenes.image_matching import match_images_by_name
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.reader import Format, holding

DEPTH_RANGE = (0.7, 100)


def read_spaces(directory: Path, file: Path) -> Capture:
    """Reads the scene in `directory`, whose `models.json` is `file`."""
    from scipy.spatial.transform import Rotation  # Slow to import.

    views = [view for rig in read_json(file) for view in rig]
    matches = match_images_by_name(directory, [view["relative_path"] for view in views], file)
    views, files, lenses = [views[i] for i in matches.indices], matches.image_sets[0], []
    # `orientation` is the world-to-camera rotation as an axis-angle vector.
    axes = Rotation.from_rotvec([view["orientation"] for view in views]).inv().as_matrix()
    positions = np.array([view["position"] for view in views])
    poses = normalize_poses(
        np.dstack([axes, positions]), file, [view["relative_path"] for view in views]
    )
    for view, size in zip(views, map(read_image_size, files), strict=True):
        focal = view["focal_length"], view["focal_length"] * view["pixel_aspect_ratio"]
        scale = np.divide(size, (view["height"], view["width"]))[::-1]
        lenses.append(Lens(size, focal, view["principal_point"]).crop_and_scale(scale, size))
    depths = tile_depth_range(poses, *DEPTH_RANGE)
    return Capture([files], poses, lenses, depths, depths, notes=matches.notes)


FORMATS = {"spaces": Format(holding("models.json"), read_spaces)}
