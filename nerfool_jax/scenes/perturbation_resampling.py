"""Carries a perturbation from the working resolution to another size, or to a stored file.

Perturbations here are (height, width, 3) float32 arrays in 8-bit levels.
"""

import functools
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import interpolate, ndimage

from nerfool_jax.scenes.image_io import Size, open_image
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.stored_files import StoredFiles

OVERSAMPLING = 2
BACK_PROJECTION_COUNT = 8
MESH_SIDE = 129  # Of the mesh that inverts a distortion. Its error is below 0.01 pixels.


def resize_perturbation(perturbation: np.ndarray, size: Size) -> np.ndarray:
    """Resamples `perturbation` to `size`, without exceeding its maximum magnitude."""
    bound = np.abs(perturbation).max()
    resized = _resize_channels(perturbation, size)
    return resized.clip(-bound, bound, out=resized)


def oversample_perturbation(perturbation: np.ndarray, max_size: Size) -> np.ndarray:
    """Returns a larger array within the same bound, whose downscaled version is `perturbation`.

    Upscaling, clipping and downscaling lose much of a perturbation that alternates between pixels,
    so this solves the bounded least-squares problem by iterative back-projection.
    """
    height, width, _ = perturbation.shape
    size = min(OVERSAMPLING * height, max_size[0]), min(OVERSAMPLING * width, max_size[1])
    bound, result = np.abs(perturbation).max(), resize_perturbation(perturbation, size)
    for _ in range(BACK_PROJECTION_COUNT):
        residual = perturbation - _resize_channels(result, (height, width))
        result = (result + _resize_channels(residual, size)).clip(-bound, bound)
    return result


def map_to_file(perturbation: np.ndarray, stored: StoredFiles, view: int, size: Size) -> np.ndarray:
    """Inverts the undistortion, crop and resize of `view`, for its file of that `size`.

    The result is 0 at the pixels that the view does not show.
    """
    if stored.lenses[view].distort:
        indices = _invert_distortion(
            stored.lenses[view], stored.pinholes[view], perturbation.shape[:2]
        )
        bound, channels = np.abs(perturbation).max(), np.unstack(perturbation, axis=-1)
        channels = tuple(
            ndimage.map_coordinates(x, indices, mode="grid-constant") for x in channels
        )
        perturbation = np.stack(channels, axis=-1).clip(-bound, bound)
    (top, left), (bottom, right) = np.round(stored.boxes[view] * size).astype(int).tolist()
    resized = resize_perturbation(perturbation, (bottom - top, right - left))
    return np.pad(resized, ((top, size[0] - bottom), (left, size[1] - right), (0, 0)))


def _resize_channels(array: np.ndarray, size: Size) -> np.ndarray:
    channels = (Image.fromarray(x) for x in np.unstack(array.astype(np.float32), axis=-1))
    return np.stack([x.resize(size[::-1], Image.Resampling.LANCZOS) for x in channels], axis=-1)


@functools.lru_cache(2)
def _invert_distortion(lens: Lens, pinhole: Lens, size: Size) -> np.ndarray:
    """Returns the (2, height, width) undistorted array index of each distorted pixel at `size`."""
    assert lens.distort
    extent, axis = np.array(lens.size[::-1]), np.linspace(0, 1, MESH_SIDE)
    mesh = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    rays = (mesh * extent - pinhole.center) / pinhole.focal
    distorted = (lens.distort(rays) * lens.focal + lens.center) / extent
    invert = interpolate.LinearNDInterpolator(distorted[:, ::-1], mesh[:, ::-1], fill_value=-1)
    centers = (np.moveaxis(np.indices(size), 0, -1) + 0.5) / size
    return np.moveaxis(invert(centers) * size - 0.5, -1, 0)


def read_opacity(stored: StoredFiles, view: int, file: Path) -> np.ndarray:
    """Returns the (height, width, 1) alpha in [0, 1] of `view`, from one of its files."""
    lens = stored.lenses[view]
    with open_image(file) as image:
        (top, left), (bottom, right) = (stored.boxes[view].clip(0, 1) * image.size[::-1]).tolist()
        alpha = image.convert("RGBA").getchannel("A")
    alpha = alpha.resize(lens.size[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom))
    undistorted = lens.undistort(np.asarray(alpha.convert("RGB")), stored.pinholes[view])
    return undistorted[..., :1] / np.float32(255)
