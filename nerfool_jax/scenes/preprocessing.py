"""Converts a `Capture` to a `Scene`: undistorted pinhole views at one working resolution."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.geometry.poses import to_homogeneous
from nerfool_jax.scenes.capture import TEST_VIEW_STRIDE, Capture, check_cameras, check_each_view
from nerfool_jax.scenes.image_io import (
    MAX_SIDE,
    LazyImages,
    Size,
    format_size,
    read_image,
    read_image_size,
    thumbnails_match,
)
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.scenes.stored_files import StoredFiles

COMPARED_VIEW_COUNT = 5


def preprocess_capture(
    directory: Path, capture: Capture, factor: float | None, size: Sequence[int] | None
) -> Scene:
    """Returns the scene at the working resolution. Images are resampled lazily.

    Views of different sizes are scaled to cover the smallest one, then center-cropped.

    Args:
        directory: Scene directory, which names the scene.
        capture: Output of a format reader.
        factor: Downscale factor from the recorded resolution. None selects the largest stored one.
        size: Exact (height, width) in pixels, or (maximum longer side,). Overrides `factor`.
    """
    names = [file.name for file in capture.image_sets[0]]
    intrinsics = np.array(
        [(*lens.size, *lens.focal, *lens.center) for lens in capture.lenses], float
    )
    is_valid = np.isfinite(intrinsics).all(axis=1) & (intrinsics[:, :4] > 0).all(axis=1)
    check_each_view(
        is_valid, directory, names, "an image size or focal length that is not a positive number"
    )
    recorded_sizes = intrinsics[:, :2]
    full_size = recorded_sizes.min(axis=0)
    crop_sizes = full_size * (recorded_sizes / full_size).min(axis=1, keepdims=True)
    crop_corners = np.floor((recorded_sizes - crop_sizes) / 2 + 1e-9).clip(0)
    files, originals, output_size, largest_size = _select_image_set(
        capture, crop_sizes[0], full_size, factor, size
    )
    notes = list(capture.notes)
    if files is not originals and _is_stale(files, originals):
        notes.append(
            f"{files[0].parent} is ignored: its images do not match {originals[0].parent}."
        )
        files = originals

    scales = output_size / crop_sizes
    if capture.uses_reference_convention and factor and not size:
        # The reference loaders divide the focal length by `factor`, ignoring size rounding.
        focal_correction = (full_size / factor / output_size)[::-1]
    else:
        focal_correction = np.ones(2)
    lenses = [
        lens.crop_and_scale(scale[::-1], output_size, corner[::-1])
        for lens, scale, corner in zip(capture.lenses, scales, crop_corners, strict=True)
    ]
    pinholes = _compute_pinhole_lenses(directory, names, lenses)

    boxes = np.stack([crop_corners, crop_corners + crop_sizes], axis=1)

    def load_image(view: int) -> np.ndarray:
        file = files[view]
        stored_size = _read_checked_size(file, recorded_sizes[view])
        box = boxes[view] * stored_size / recorded_sizes[view]
        if (output_size - (box[1] - box[0]) >= 1).any():
            raise UserError(
                f"{file} is only {format_size(stored_size)}, and no larger copy matches it. "
                "Increase scene.factor."
            )
        image = read_image(
            file, output_size, np.minimum(box, stored_size), capture.white_background
        )
        return lenses[view].undistort(image, pinholes[view])

    def to_float32(values: Any) -> Any:
        return np.array(values, np.float32)

    pixel_center_shift = 0 if capture.uses_reference_convention else 0.5
    cameras = Camera(
        focal=to_float32([lens.focal for lens in pinholes] * focal_correction),
        principal_point=to_float32([lens.center for lens in pinholes]) - pixel_center_shift,
        camera_to_world=to_float32(to_homogeneous(capture.poses)),
        depth_range=to_float32(capture.depth_range),
        size=output_size,
    )
    check_cameras(cameras, directory, names)
    views = range(len(files))
    test_views = tuple(capture.test_views or views[::TEST_VIEW_STRIDE])
    if (recorded_sizes != full_size).any():
        notes.append(
            f"The views differ in size, and are all cropped to {format_size(output_size)}."
        )
    return Scene(
        name=directory.resolve().name,
        cameras=cameras,
        images_uint8=LazyImages(len(files), load_image),
        bounds=capture.bounds,
        test_views=test_views,
        source_views=tuple(sorted(set(capture.source_views or views) - set(test_views))),
        anchors=capture.anchors,
        unit=capture.unit,
        factor=full_size.max() / max(output_size),
        depth_source=capture.depth_source,
        files=tuple(files),
        notes=tuple(notes),
        stored=StoredFiles(
            directory,
            capture,
            originals,
            largest_size,
            boxes / recorded_sizes[:, None],
            lenses,
            pinholes,
        ),
    )


def resample_scene(scene: Scene, size: Size) -> Scene:
    """Returns `scene` at another `size`, from its files. Its split and depth ranges are kept."""
    assert scene.stored
    resampled = preprocess_capture(scene.stored.directory, scene.stored.capture, None, size)
    return replace(
        resampled,
        cameras=resampled.cameras.replace(depth_range=scene.cameras.depth_range),
        test_views=scene.test_views,
        source_views=scene.source_views,
    )


def _is_stale(copies: Sequence[Path], originals: Sequence[Path]) -> bool:
    """Returns whether most sampled `copies` differ from `originals`. A few may be user edits."""
    indices = np.unique(np.linspace(0, len(copies) - 1, COMPARED_VIEW_COUNT).astype(int)).tolist()

    def is_mismatch(index: int) -> bool:
        with contextlib.suppress(UserError):  # A damaged image is an error only if it is used.
            return not thumbnails_match(copies[index], originals[index])
        return False

    with ThreadPoolExecutor() as executor:
        return sum(executor.map(is_mismatch, indices)) > len(indices) / 2


def _compute_pinhole_lenses(
    directory: Path, names: Sequence[str], lenses: Sequence[Lens]
) -> list[Lens]:
    to_pinhole, pinholes = functools.cache(Lens.to_pinhole), []
    for name, lens in zip(names, lenses, strict=True):
        try:
            pinholes.append(to_pinhole(lens))
        except UserError as error:
            raise UserError(
                f"{directory}: view {name}: {error}. Check the distortion coefficients."
            ) from error
    return pinholes


def _select_image_set(
    capture: Capture,
    crop_size: np.ndarray,
    full_size: np.ndarray,
    factor: float | None,
    size: Sequence[int] | None,
) -> tuple[Sequence[Path], Sequence[Path], Size, Size]:
    """Returns (files to decode, original files, output size, largest stored size).

    The files to decode are the set stored at the output size if there is one, else the largest set.
    """
    recorded_size, sets_by_size, errors = np.array(capture.lenses[0].size, float), {}, []
    for files in reversed(capture.image_sets):  # Between sets of equal size, the earlier wins.
        try:
            stored_size = _read_checked_size(files[0], recorded_size)
            sets_by_size[_round_size(crop_size * stored_size / recorded_size)] = files
        except UserError as error:
            errors.append(error)
    if not sets_by_size:
        raise errors[-1]
    largest = max(sets_by_size)
    if size and len(size) == 1:
        output_size = _round_size(np.array(largest) * min(1, size[0] / max(largest)))
    elif size:
        output_size = size[0], size[1]
    elif factor:
        matching_sizes = (key for key in sets_by_size if _is_downscale(key, full_size, factor))
        output_size = next(matching_sizes, _round_size(full_size / factor))
    else:
        output_size = min(largest, _round_size(full_size / max(1, full_size.max() / MAX_SIDE)))
    if np.greater(output_size, largest).any():
        setting = f"scene.size={size}" if size else f"scene.factor={factor:g}"
        raise SceneTooSmallError(
            f"{setting} requires {format_size(output_size)}, which would upscale "
            f"{sets_by_size[largest][0].parent} ({format_size(largest)}).\n"
            "Use at most that size: a factor of at least "
            f"{full_size.max() / max(largest):.3g}."
        )
    originals = next(files for files in capture.image_sets if files in sets_by_size.values())
    return sets_by_size.get(output_size, sets_by_size[largest]), originals, output_size, largest


def _read_checked_size(file: Path, recorded_size: np.ndarray) -> Size:
    """Returns the size of `file`, which must have the aspect ratio of `recorded_size`."""
    stored_size = read_image_size(file)
    # Allow for rounding: one scale factor must give both sides to within a pixel.
    sides = np.array(stored_size)
    if ((sides - 1) / recorded_size).max() >= ((sides + 1) / recorded_size).min():
        raise UserError(
            f"{file} is {format_size(stored_size)}, but its pose is for "
            f"{recorded_size[1]:g}x{recorded_size[0]:g}. "
            "Was it rotated or cropped after pose estimation?"
        )
    return stored_size


def _round_size(size: np.ndarray) -> Size:
    height, width = np.floor(size + 0.5)  # Halves round up, as in ImageMagick.
    return int(height), int(width)


def _is_downscale(size: Size, full_size: np.ndarray, factor: float) -> bool:
    """Returns whether `size` equals `full_size / factor` under any rounding mode."""
    return bool((np.abs(size - full_size / factor) < 1).all())
