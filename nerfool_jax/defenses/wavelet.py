"""Wavelet denoising by soft thresholding (Donoho, 1995)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax.config import DefenseConfig
from nerfool_jax.config.validated import declare_field
from nerfool_jax.defenses.transformations import Defense, Images

LEVEL_COUNT = 3
# The true slope below the threshold is 0, which would hide those coefficients from an attack.
SURROGATE_SLOPE = 0.5


class Wavelet(Defense):
    """Shrinks each channel's Haar detail coefficients by `threshold` 8-bit levels.

    The transform is orthonormal and has three levels.
    """

    threshold: float = declare_field(DefenseConfig, "wavelet", required=True)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        return _denoise_images(images, self.threshold / 255, LEVEL_COUNT).clip(0, 1)


def _denoise_images(images: Array, threshold: float, level_count: int) -> Array:
    if not level_count:
        return images
    view_count, height, width, _ = images.shape
    padded = jnp.pad(images, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "edge")
    mean, *details = _transform_haar(*(padded[:, y::2, x::2] for y in (0, 1) for x in (0, 1)))
    corners = _transform_haar(
        _denoise_images(mean, threshold, level_count - 1),
        *(_shrink_coefficients(x, threshold) for x in details),
    )
    rows = [jnp.stack(corners[:2], axis=3), jnp.stack(corners[2:], axis=3)]
    return jnp.stack(rows, axis=2).reshape(view_count, *padded.shape[1:])[:, :height, :width]


def _transform_haar(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    """The orthonormal Haar transform of a 2x2 block, which is its own inverse."""
    return [(a + b + c + d) / 2, (a - b + c - d) / 2, (a + b - c - d) / 2, (a - b - c + d) / 2]


def _shrink_coefficients(coefficients: Array, threshold: float) -> Array:
    removed = coefficients.clip(-threshold, threshold)
    constant = jax.lax.stop_gradient(removed)
    return coefficients - constant - (1 - SURROGATE_SLOPE) * (removed - constant)
