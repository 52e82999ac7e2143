"""PSNR and SSIM. The render is clipped to [0, 1] first, as it is when saved."""

from typing import Any

import chex
import dm_pix
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

SSIM_WINDOW = 11
MIN_SQUARED_ERROR = 1e-10  # That of the highest PSNR, 100 dB.
NORMAL_QUANTILE = 1.96  # Of a two-sided 95% confidence interval.

Image = Float[Array, "height width 3"]


@jax.jit
def psnr(render: Image, photograph: Image) -> Float[Array, ""]:
    """Returns the PSNR in dB of `render` against the ground truth `photograph`, both in [0, 1].

    It is capped at 100, because JSON cannot store the infinite PSNR of equal images.
    """
    return jnp.minimum(dm_pix.psnr(render.clip(0, 1), photograph), 100)


@jax.jit
def ssim(render: Image, photograph: Image) -> Float[Array, ""]:
    """Returns the SSIM of `render` against the ground truth `photograph`, both in [0, 1].

    It matches `tf.image.ssim`. Each side must be at least `SSIM_WINDOW` pixels.
    """
    # dm_pix does not reject an image smaller than its window.
    chex.assert_axis_dimension_gteq(render, 0, SSIM_WINDOW)
    chex.assert_axis_dimension_gteq(render, 1, SSIM_WINDOW)
    return dm_pix.ssim(render.clip(0, 1), photograph, filter_size=SSIM_WINDOW)


def compute_psnr_margin(render: Any, ground_truth: Any, fraction: float) -> float:
    """Returns the half-width in dB of a 95% confidence interval for the whole image's PSNR.

    The (..., 3) colors are a `fraction` of its pixels, treated as a simple random sample. A regular
    grid is stratified, so its true error is usually smaller.
    """
    errors = ((np.clip(render, 0, 1) - ground_truth) ** 2).mean(axis=-1, dtype=float)
    standard_error = errors.std() * np.sqrt((1 - fraction) / max(1, errors.size - 1))
    relative_error = standard_error / max(errors.mean(), MIN_SQUARED_ERROR)
    return float(NORMAL_QUANTILE * 10 / np.log(10) * relative_error)  # The delta method.


def crop_margins(image: np.ndarray, fraction: float) -> np.ndarray:
    """Removes `fraction` of the height and width, rounded down, from each side of `image`."""
    top, left = (int(side * fraction + 1e-9) for side in image.shape[:2])
    return image[top : image.shape[0] - top, left : image.shape[1] - left]
