"""Notes on the fields and files that other programs act on, and that no reader here applies."""

import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

UNMASKED = "masked pixels are used like all others"
UNCROPPED = "the scene is not cropped to that box"
ALL_FRAMES = "all frames are used"
DEPTH_OVERRIDE = "scene.depth_range sets the depths to render"
NO_DEPTH_MAPS = "depth maps are not read"
START_POSE = "the start pose is used for the whole image"

# {transforms.json key: what happens instead}. Keys that only place the world frame, such as
# `scale`, `offset`, `aabb_scale` and `applied_transform`, do not affect a render.
IGNORED_KEYS = {
    "mask_path": UNMASKED,
    "depth_file_path": NO_DEPTH_MAPS,
    "depth_path": NO_DEPTH_MAPS,
    "fisheye_crop_radius": "pixels outside that radius are used like all others",
    "rolling_shutter": START_POSE,
    "transform_matrix_end": START_POSE,
    "n_frames": ALL_FRAMES,
    "sharpness_discard_threshold": ALL_FRAMES,
    "sharpen": "the images are not sharpened",
    "black_transparent": "black pixels stay opaque",
    "envmap": "transparent pixels are white",
    "driver_parameters": "the models assume constant lighting",
    "aabb": UNCROPPED,
    "render_aabb": UNCROPPED,
    "near": DEPTH_OVERRIDE,
    "far": DEPTH_OVERRIDE,
}

# {name pattern, in the scene directory or beside its images: what happens instead}
IGNORED_FILES = {
    "mask": UNMASKED,
    "masks": UNMASKED,
    "dynamic_mask_*.png": UNMASKED,
    "*.alpha.*": "only an image's own alpha channel is read",
    "rays_*.dat": "rays are computed from the cameras",
    "planes.txt": DEPTH_OVERRIDE,
    "pair.txt": "the source views are the nearest cameras",
}


def describe_ignored_keys(file: Path, frames: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a note for each key of `frames`, from the JSON `file`, whose effect is lost."""
    notes = [
        f"{file.name}: {key} is ignored; {consequence}."
        for key, consequence in IGNORED_KEYS.items()
        if any(_has_effect(key, frame) for frame in frames)
    ]
    if len({repr(frame["time"]) for frame in frames if "time" in frame}) > 1:
        notes.append(
            f"{file.name}: time is ignored. Its frames describe a dynamic scene, but the models "
            "assume a static one, so anything that moves is rendered wrongly."
        )
    return notes


def describe_ignored_files(directory: Path, image_directory: Path) -> list[str]:
    """Returns a note for each of `IGNORED_FILES` in `directory` or `image_directory`."""
    names = sorted(
        path.name for parent in {directory, image_directory} for path in parent.iterdir()
    )
    return [
        f"{matches[0]} is ignored; {consequence}."
        for pattern, consequence in IGNORED_FILES.items()
        if (matches := fnmatch.filter(names, pattern))
    ]


def _has_effect(key: str, frame: Mapping[str, Any]) -> bool:
    if not (value := frame.get(key)):
        return False
    match key:
        case "n_frames":
            return bool(value < len(frame["frames"]))
        case "rolling_shutter":
            return bool(np.any(value))
        case "transform_matrix_end":
            return bool(value != frame.get("transform_matrix_start", frame.get("transform_matrix")))
    return True
