"""The `transforms.json` format of nerfstudio and instant-ngp, and its origin, NeRF Synthetic.

Poses are camera-to-world in OpenGL axes: x right, y up, z backward. Intrinsics are top-level keys,
which a frame may override.
"""

import math
from collections import ChainMap
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import (
    MAX_CENTER_OFFSET,
    read_json,
    read_ply_points,
    wrap_parse_errors,
)
from nerfool_jax.scenes.capture import (
    TEST_VIEW_STRIDE,
    Capture,
    Poses,
    check_view_count,
    compute_angular_anchors,
    invert_poses,
    normalize_poses,
    tile_depth_range,
)
from nerfool_jax.scenes.depth_bounds import make_user_capture
from nerfool_jax.scenes.ignored_fields import describe_ignored_keys
from nerfool_jax.scenes.image_io import read_image_size
from nerfool_jax.scenes.image_matching import (
    ImageMatches,
    match_images_by_name,
    normalize_image_path,
)
from nerfool_jax.scenes.intrinsics import Distortion, Lens
from nerfool_jax.scenes.reader import Format, holding

TRAIN_FILE, TEST_FILE = "transforms_train.json", "transforms_test.json"
SYNTHETIC_DEPTH_RANGE = (2, 6)
CAMERA_MODELS = ("OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
# Keys by which instant-ngp selects a non-perspective projection.
UNSUPPORTED_PROJECTIONS = ("ftheta_p1", "latlong", "equirectangular", "orthographic")
UNSUPPORTED_COEFFICIENTS = ("k5", "k6")  # With these, k4 to k6 form a rational model's denominator.

Frame = ChainMap[str, Any]  # The frame's keys, falling back to the top-level keys.


@dataclass(frozen=True)
class _Views:
    frames: list[Frame]
    matches: ImageMatches
    poses: Poses
    lenses: list[Lens]
    notes: list[str]  # About ignored keys.

    def to_user_capture(self, file: Path) -> Capture:
        points, notes = np.zeros((0, 3)), list(self.notes)
        if name := self.frames[0].get("ply_file_path"):  # In the poses' world frame.
            point_cloud_file = file.parent / PureWindowsPath(str(name)).as_posix()
            if point_cloud_file.is_file():
                points = read_ply_points(point_cloud_file)
            else:
                notes.append(f"{file.name}: ply_file_path is ignored; {name!s:.120} is missing.")
        capture = make_user_capture(file, self.matches, self.poses, self.lenses, points)
        return replace(capture, white_background=True, notes=[*notes, *capture.notes])


def read_transforms(directory: Path, file: Path) -> Capture:
    """Reads the scene in `directory`, whose `transforms.json` is `file`."""
    views = _read_views(directory, file, _read_frames(file), sort=True)

    def find_listed_views(key: str) -> list[int]:
        paths = set(map(normalize_image_path, views.frames[0].get(key) or ()))
        indices = [
            i
            for i, frame in enumerate(views.frames)
            if normalize_image_path(frame["file_path"]) in paths
        ]
        if paths and not indices:
            raise UserError(f"{file}: no entry of {key} is the file_path of a frame with an image.")
        return indices

    if (directory / TEST_FILE).exists() and not (directory / TRAIN_FILE).exists():
        views.notes.append(
            f"{TEST_FILE} is ignored. To use it, rename {file.name} to {TRAIN_FILE}."
        )
    return replace(
        views.to_user_capture(file),
        test_views=find_listed_views("test_filenames") or find_listed_views("val_filenames"),
        source_views=find_listed_views("train_filenames"),
    )


def read_blender(directory: Path, file: Path) -> Capture:
    """Reads the NeRF Synthetic layout in `directory`, whose `transforms_train.json` is `file`.

    Test frames precede training frames, each in listed order, so that r_2 precedes r_10.
    """
    train, test = _read_frames(file), []
    if (directory / TEST_FILE).exists():  # BlenderNeRF may omit it, or list no frames in it.
        test = _read_frames(directory / TEST_FILE, allow_empty=True)
    file = directory / "transforms_*.json"
    views = _read_views(directory, file, test + train, sort=False)
    test_views = [view for view, index in enumerate(views.matches.indices) if index < len(test)]
    if len(test_views) == len(views.poses):
        raise UserError(f"{directory}: no image in {TRAIN_FILE} exists.")
    if not test_views:  # BlenderNeRF lists test poses without rendering them.
        views = _read_views(directory, file := directory / TRAIN_FILE, train, sort=False)
        views.notes.append(f"No images for {TEST_FILE}: testing on every 8th training frame.")
    (near, far), origin_depths = SYNTHETIC_DEPTH_RANGE, invert_poses(views.poses)[:, 2, 3]
    if "fl_x" in views.frames[0] or origin_depths.min() < near or origin_depths.max() > far:
        # A user capture that shares only its file names with NeRF Synthetic.
        capture = views.to_user_capture(file)
    else:
        depths = tile_depth_range(views.poses, near, far)
        capture = Capture(
            views.matches.image_sets, views.poses, views.lenses, depths, depths,
            white_background=True,
            anchors=compute_angular_anchors(views.poses),
            notes=views.notes + views.matches.missing_image_notes,
        )  # fmt: skip
        strided_test_views = [
            view for view in test_views if views.matches.indices[view] % TEST_VIEW_STRIDE == 0
        ]
        capture = replace(capture, test_views=strided_test_views)
    source_views = range(len(test_views), len(views.poses))
    return replace(capture, test_views=capture.test_views or test_views, source_views=source_views)


def _read_frames(file: Path, allow_empty: bool = False) -> list[Frame]:
    with wrap_parse_errors(file):
        document = read_json(file)
        if document["frames"] or not allow_empty:
            check_view_count(file, len(document["frames"]))
        return [ChainMap(dict(frame), document) for frame in document["frames"]]


def _read_views(directory: Path, file: Path, frames: list[Frame], sort: bool) -> _Views:
    with wrap_parse_errors(file):
        names = [frame["file_path"] for frame in frames]
        matches = match_images_by_name(directory, names, file, sort)
        frames, names = ([values[i] for i in matches.indices] for values in (frames, names))
        poses = normalize_poses(map(_get_transform_matrix, frames), file, names)
        # instant-ngp takes this key to mean Mitsuba's axes: x left, y up, z forward.
        poses *= [[[-1, -1, 1, 1] if "normal_mts_args" in f else [1, -1, -1, 1]] for f in frames]
        lenses = [
            _parse_lens(file, *view) for view in zip(frames, matches.image_sets[0], strict=True)
        ]
        return _Views(frames, matches, poses, lenses, describe_ignored_keys(file, frames))


def _get_transform_matrix(frame: Frame) -> Any:
    """Returns the frame's pose. As in instant-ngp, a moving camera's start pose has priority."""
    return frame.get("transform_matrix_start") or frame["transform_matrix"]


def _parse_lens(file: Path, frame: Frame, image: Path) -> Lens:
    model = frame.get("camera_model", "OPENCV")
    model = next((name for name in UNSUPPORTED_PROJECTIONS if frame.get(name)), model)
    if model not in CAMERA_MODELS:
        raise UserError(
            f"{file} has {model!r:.40} cameras. Only perspective and fisheye cameras are supported."
        )
    if key := next(filter(frame.get, UNSUPPORTED_COEFFICIENTS), None):
        raise UserError(
            f"{file} has the distortion coefficient {key}, which is supported only in COLMAP "
            "models. Use that model, or undistort the images."
        )
    has_size = "h" in frame or "w" in frame
    height, width = _get_recorded_size(frame, image)
    focals = _parse_focal_lengths(frame.maps[0], width, height) or _parse_focal_lengths(
        frame, width, height
    )
    if not focals:
        raise KeyError("fl_x or camera_angle_x")
    center = float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))
    if not has_size and np.abs(np.divide(center, (width, height)) - 0.5).max() > MAX_CENTER_OFFSET:
        raise UserError(
            f"{file}: cx and cy are far from the image center, so the images may have been "
            "resized. Add the w and h that the intrinsics refer to."
        )
    coefficients = [frame.get(key, 0) for key in ("k1", "k2", "k3", "k4", "p1", "p2")]
    *radial, p1, p2 = map(float, frame.get("distortion_params", coefficients))
    fisheye = model == "OPENCV_FISHEYE" or bool(frame.get("is_fisheye"))
    distortion = Distortion(tuple(radial), (p1, p2), fisheye)
    is_distorted = fisheye or any((*radial, p1, p2))
    return Lens((height, width), focals, center, distortion if is_distorted else None)


def _get_recorded_size(frame: Frame, image: Path) -> tuple[int, int]:
    """Returns (`h`, `w`). A missing side follows from the shape of `image`."""
    if "h" in frame and "w" in frame:
        return int(frame["h"]), int(frame["w"])
    height, width = read_image_size(image)
    scale = frame["h"] / height if "h" in frame else frame.get("w", width) / width
    return round(scale * height), round(scale * width)


def _parse_focal_lengths(entries: Any, width: int, height: int) -> tuple[float, float] | None:
    """Returns (fx, fy) in pixels from `x_fov`, `fl_x` or `camera_angle_x`, as instant-ngp does.

    If only one axis is given, it applies to both. A value of 0 counts as absent.
    """
    focals = []
    for axis, side in (("x", width), ("y", height)):
        if degrees := entries.get(f"{axis}_fov"):
            focals.append(side / 2 / math.tan(math.radians(degrees) / 2))
        elif pixels := entries.get(f"fl_{axis}"):
            focals.append(float(pixels))
        elif radians := entries.get(f"camera_angle_{axis}"):
            focals.append(side / 2 / math.tan(radians / 2))
    return (focals[0], focals[-1]) if focals else None


FORMATS = {
    "blender": Format(holding(TRAIN_FILE), read_blender),
    "transforms": Format(holding("transforms.json"), read_transforms),
}
