"""Sorts the files of a capture by whether a protected copy can include them."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.image_io import open_image
from nerfool_jax.scenes.loading import detect_formats
from nerfool_jax.scenes.stored_files import StoredFiles

# Any other file, such as a video, a dense point cloud or an annotation, may hold clean colors.
CAMERA_FILE_NAMES = re.compile(
    r"(?is).*\.txt|(transforms.*|models|reconstruction)\.json|(poses_bounds|hwf_cxcy)\.npy"
    r"|cameras.*\.npz|points3d\.ply|(cameras|images|points3d|rigs|frames)\.bin"
)
MAP_DIRECTORY_NAMES = re.compile(r"(?i)(masks?|depths?)(_\d+)?")
AUXILIARY_REFERENCE = re.compile(rb'"(?:mask|depth|depth_file|ply_file)_path"\s*:\s*"([^"]+)"')


class CaptureListing(NamedTuple):
    """Paths relative to the capture's root.

    Attributes:
        images: By view, its image at each stored resolution.
        copied: Camera files, and single-channel masks and depth maps.
        omitted: All other files, including images without a pose.
    """

    images: list[list[Path]]
    copied: list[Path]
    omitted: list[Path]


def list_capture(stored: StoredFiles, is_excluded: Callable[[Path], bool]) -> CaptureListing:
    """Lists the capture, without hidden files and the directories for which `is_excluded` holds."""
    images = [
        [get_output_path(stored, file) for file in stored.list_files(view)]
        for view in range(len(stored.originals))
    ]
    files = [*_list_files(stored.directory, is_excluded, set()), *stored.capture.camera_files]
    others = sorted({get_output_path(stored, file) for file in files}.difference(*images))
    detected = {stored.get_relative_path(f) for f in detect_formats(stored.directory).values()}
    copied = {p for p in others if p in detected or CAMERA_FILE_NAMES.fullmatch(p.name)}
    text = b"".join((stored.root / path).read_bytes() for path in copied if path.suffix == ".json")
    if any(bytes(stored.root / path) in text for path in images[0]):
        raise UserError(
            f"The camera file of {stored.directory} has absolute image paths, so a copy of it "
            "would refer to the clean images. Make those paths relative."
        )
    referenced = {Path(os.fsdecode(name)) for name in AUXILIARY_REFERENCE.findall(text)}
    for path in others:
        is_auxiliary = path in referenced or MAP_DIRECTORY_NAMES.fullmatch(path.parent.name)
        if (path in referenced and path.suffix == ".ply") or (
            is_auxiliary and _is_single_channel_image(stored.root / path)
        ):
            copied.add(path)
    return CaptureListing(images, sorted(copied), [path for path in others if path not in copied])


def _is_single_channel_image(file: Path) -> bool:
    try:
        with open_image(file) as image:
            return image.mode != "P" and len(image.getbands()) == 1
    except UserError:
        return False


def get_output_path(stored: StoredFiles, file: Path) -> Path:
    """Returns the path of `file` in a copy of the capture, relative to that copy's root."""
    path = stored.get_relative_path(file)
    if ".." in path.parts:
        raise UserError(
            f"{file} is outside the capture's directory, {stored.root}, so a copy of the capture "
            "would still refer to it. Move it inside, and update the camera file."
        )
    return path


def _list_files(
    directory: Path, is_excluded: Callable[[Path], bool], visited: set[Path]
) -> Iterator[Path]:
    visited.add(directory.resolve())
    for path in sorted(directory.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited and not is_excluded(path):
            yield from _list_files(path, is_excluded, visited)
