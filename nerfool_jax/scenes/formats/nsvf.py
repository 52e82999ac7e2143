"""NSVF's layout (Liu et al., 2020): Synthetic_NeRF, Synthetic_NSVF, TanksAndTemple, BlendedMVS.

`rgb/` and `pose/` are as in DeepVoxels. `bbox.txt` has the minimum and maximum corner of the
object, then a voxel size. File names start with 0_ (training), 1_ (validation) or 2_ (test).
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import convert_intrinsic_matrix, read_text, wrap_parse_errors
from nerfool_jax.scenes.capture import Capture, compute_angular_anchors
from nerfool_jax.scenes.depth_bounds import clip_volume_depths, make_user_capture
from nerfool_jax.scenes.formats.objects import read_posed_views
from nerfool_jax.scenes.image_io import Size, read_image_size
from nerfool_jax.scenes.image_matching import find_image_directory
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.reader import Format

IMAGE_DIRECTORIES = ("rgb", "images")  # Plenoxels writes the second.
BOX_SCALE = 1.2  # Some published boxes, such as Lego's and Mic's, cut off parts of the object.


def find_camera_file(directory: Path) -> Path | None:
    """Returns `intrinsics.txt` if a bounding box or split prefixes rule out DeepVoxels."""
    file, pose_directory = directory / "intrinsics.txt", directory / "pose"
    if not (file.is_file() and pose_directory.is_dir()):
        return None
    is_nsvf = (directory / "bbox.txt").exists() or any(pose_directory.glob("[012]_*.txt"))
    return file if is_nsvf else None


def read_nsvf(directory: Path, file: Path) -> Capture:
    """Reads the scene in `directory`, whose `intrinsics.txt` is `file`."""
    image_directory = find_image_directory(directory, IMAGE_DIRECTORIES)
    matches, poses = read_posed_views(directory, image_directory.name)
    names = [image.name for image in matches.image_sets[0]]
    lenses = [_read_lens(file, read_image_size(matches.image_sets[0][0]))] * len(poses)
    if (box_file := directory / "bbox.txt").exists():
        center, half_extent = _read_box(box_file)
        forward, offsets = poses[..., 2], center - poses[..., 3]
        center_depths = (forward * offsets).sum(axis=1)
        radii = np.abs(forward) @ half_extent  # Depth from the center to the farthest corner.
        bounds, depth_range = (
            clip_volume_depths(box_file, names, center_depths, scale * radii)
            for scale in (1, BOX_SCALE)
        )
        capture = Capture(
            matches.image_sets, poses, lenses, bounds, depth_range,
            anchors=compute_angular_anchors(poses, center), notes=matches.notes,
        )  # fmt: skip
    else:
        capture = make_user_capture(file, matches, poses, lenses, np.zeros((0, 3)))
    train, validation, test = (
        [view for view, name in enumerate(names) if name.startswith(f"{prefix}_")]
        for prefix in range(3)
    )
    # TanksAndTemple and BlendedMVS have no 2_ files, and are tested on the 1_ files.
    return replace(
        capture, test_views=test or validation, source_views=train, white_background=True
    )


def _read_lens(file: Path, image_size: Size) -> Lens:
    """Reads a 3x3 or 4x4 matrix, or "f cx cy 0" and DeepVoxels' other lines, the size last."""
    rows = [[float(x) for x in line.split()] for line in read_text(file).splitlines()]
    rows = [row for row in rows if row]
    values = [value for row in rows for value in row]
    if len(values) in (9, 16) and len({len(row) for row in rows}) == 1:
        matrix = np.reshape(values, (3, 3) if len(values) == 9 else (4, 4))
        return convert_intrinsic_matrix(file, matrix, image_size)
    focal, x, y = rows[0][:3]
    # NSVF never reads the size line, so use it only in an order that fits the images' shape.
    sizes = [row[::step] for row in rows[1:] if len(row) == 2 and min(row) >= 1 for step in (1, -1)]
    aspect_ratio = image_size[0] / image_size[1]
    height, width = next(
        (s for s in sizes if abs(s[0] / s[1] / aspect_ratio - 1) < 0.01), image_size
    )
    matrix = np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]])
    return convert_intrinsic_matrix(file, matrix, (int(height), int(width)))


def _read_box(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the center of the box, and half its side lengths."""
    with wrap_parse_errors(file):
        minimum, maximum = np.array(read_text(file).split()[:6], float).reshape(2, 3)
    if not (minimum < maximum).all():
        raise UserError(
            f"{file} has the corners {minimum} and {maximum}. "
            "Write x_min y_min z_min x_max y_max z_max."
        )
    return (minimum + maximum) / 2, (maximum - minimum) / 2


FORMATS = {"nsvf": Format(find_camera_file, read_nsvf)}
