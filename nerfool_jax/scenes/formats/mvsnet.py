"""The layouts of MVSNet (Yao et al., 2018): DTU's training set, and `cams/` beside `images/`.

`INDEX_cam.txt` has the word "extrinsic", a 4x4 world-to-camera matrix in OpenCV axes, the word
"intrinsic", a 3x3 matrix, and a line of depths.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import convert_intrinsic_matrix, read_text, wrap_parse_errors
from nerfool_jax.scenes.capture import Capture, check_each_view, invert_poses, normalize_poses
from nerfool_jax.scenes.image_io import list_images, read_image_size
from nerfool_jax.scenes.image_matching import (
    ImageMatches,
    find_image_directory,
    match_images_by_name,
)
from nerfool_jax.scenes.reader import Format

CAMERA_SUFFIX = "_cam.txt"
IMAGE_DIRECTORIES = ("images", "blended_images")  # BlendedMVS has the second.
DEFAULT_PLANE_COUNT = 192  # Gives DTU the depths of its usual protocol, 425 to 905 mm.

# The lighting and split of Chen et al. (2021), which later work shares.
DTU_UNIT = 1 / 200
DTU_LIGHT = "3"
DTU_TEST_CAMERAS = (32, 24, 23, 44)
DTU_SOURCE_CAMERAS = (25, 21, 33, 22, 14, 15, 26, 30, 31, 35, 34, 43, 46, 29, 16, 36)
DTU_TRAIN_STRIDE = 4  # `Cameras/train` has the intrinsics of feature maps with this stride.
DTU_IMAGE_STEM = re.compile(r"rect_(?P<position>\d+)_(?P<light>\d+|max)(_r\d+)?")


def find_cams_directory(directory: Path) -> Path | None:
    """Returns `cams/` if `directory` has one with camera files."""
    return directory / "cams" if _list_camera_files(directory / "cams") else None


def read_mvsnet(directory: Path, camera_directory: Path) -> Capture:
    """Reads the scene in `directory`, whose `cams/` is `camera_directory`."""
    camera_files = _list_camera_files(camera_directory)
    image_directory = find_image_directory(directory, IMAGE_DIRECTORIES).name
    names = [f"{image_directory}/{file.name.removesuffix(CAMERA_SUFFIX)}" for file in camera_files]
    matches = match_images_by_name(directory, names, camera_directory)
    return _read_capture(camera_files, matches, intrinsics_scale=1).normalize_frame()


def find_dtu_cameras(directory: Path) -> Path | None:
    """Returns `Cameras` for `Rectified/scanN`, and `Cameras/train` for `Rectified/scanN_train`."""
    directory = _make_absolute(directory)
    cameras = directory.parent.parent / "Cameras"
    if not (cameras.is_dir() and any(directory.glob("rect_*"))):
        return None
    return cameras / "train" if directory.name.endswith("_train") else cameras


def read_dtu(directory: Path, camera_directory: Path) -> Capture:
    """Reads one lighting condition of the scan in `directory`."""
    directory = _make_absolute(directory)
    if not (camera_files := _list_camera_files(camera_directory)):
        raise UserError(
            f"{directory} needs the *{CAMERA_SUFFIX} files of {camera_directory}, which has none. "
            "Copy them from MVSNet's DTU training data."
        )
    images_by_light: dict[str, dict[int, str]] = defaultdict(dict)
    for image in list_images(directory):
        if match := DTU_IMAGE_STEM.fullmatch(image.stem):
            # Images are numbered from 1, and cameras from 0.
            images_by_light[match["light"]][int(match["position"]) - 1] = image.name
    light = DTU_LIGHT if DTU_LIGHT in images_by_light else min(images_by_light, default=DTU_LIGHT)
    images = images_by_light[light]
    camera_ids = [int(file.name.removesuffix(CAMERA_SUFFIX)) for file in camera_files]
    names = [images.get(i, f"rect_{i + 1:03d}_{light}_r5000.png") for i in camera_ids]
    matches = match_images_by_name(directory, names, camera_directory)
    scale = DTU_TRAIN_STRIDE if camera_directory.name == "train" else 1
    capture = _read_capture(camera_files, matches, scale).scale_lengths(DTU_UNIT)

    notes = list(matches.missing_image_notes)
    if unposed_count := len(images) - len(matches.indices):
        notes.append(f"Skipped {unposed_count} of the images (no pose).")
    if len(images_by_light) > 1 or light != DTU_LIGHT:
        notes.append(f"Using only the images of lighting condition {light}.")
    views = {camera_ids[index]: view for view, index in enumerate(matches.indices)}
    if views.keys() >= {*DTU_TEST_CAMERAS, *DTU_SOURCE_CAMERAS}:
        capture = replace(
            capture,
            test_views=[views[i] for i in DTU_TEST_CAMERAS],
            source_views=[views[i] for i in DTU_SOURCE_CAMERAS],
        )
    return replace(capture, notes=notes, root=directory.parent.parent, camera_files=camera_files)


def _make_absolute(path: Path) -> Path:
    """Removes ".." from `path`, but keeps symlinks, whose targets may lack `Cameras/`."""
    return Path(os.path.normpath(path.absolute()))


def _list_camera_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"[!.]*{CAMERA_SUFFIX}"))


def _read_capture(
    camera_files: Sequence[Path], matches: ImageMatches, intrinsics_scale: int
) -> Capture:
    extrinsics, lenses, depths = [], [], []
    for index, image in zip(matches.indices, matches.image_sets[0], strict=True):
        with wrap_parse_errors(file := camera_files[index]):
            words = read_text(file).split()
            if words[:18:17] != ["extrinsic", "intrinsic"] or not 29 <= len(words) <= 31:
                raise ValueError("expected extrinsic, 16 numbers, intrinsic, 9 numbers and depths")
            extrinsics.append(np.array(words[1:17], float))
            matrix = np.array(words[18:27], float).reshape(3, 3)
            matrix[:2] *= intrinsics_scale
            lenses.append(convert_intrinsic_matrix(file, matrix, read_image_size(image)))
            depths.append(_compute_depth_range(*map(float, words[27:])))
    source, names = camera_files[0].parent, [camera_files[i].name for i in matches.indices]
    poses, bounds = invert_poses(normalize_poses(extrinsics, source, names)), np.array(depths)
    near, far = bounds.T
    check_each_view((near > 0) & (near < far), source, names, "depths other than 0 < near < far")
    return Capture(matches.image_sets, poses, lenses, bounds, bounds, notes=matches.notes)


def _compute_depth_range(
    near: float, interval: float, plane_count: float = 0, far: float = 0
) -> tuple[float, float]:
    if not plane_count and interval > near:  # PatchmatchNet writes "DEPTH_MIN DEPTH_MAX".
        return near, interval
    return near, far or near + interval * (plane_count or DEFAULT_PLANE_COUNT)


FORMATS = {
    "mvsnet": Format(find_cams_directory, read_mvsnet),
    "dtu": Format(find_dtu_cameras, read_dtu),
}
