"""JPEG compression: Pillow's codec, and a differentiable approximation in JAX."""

import io
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from PIL import Image
from scipy import fft

from nerfool_jax.config import DefenseConfig
from nerfool_jax.config.validated import declare_field
from nerfool_jax.defenses.transformations import Defense, Images, round_straight_through
from nerfool_jax.quantization import to_uint8

RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)  # From the JFIF standard.
DCT_MATRIX = fft.dct(np.eye(8), axis=0, norm="ortho")

_einsum = partial(jnp.einsum, precision="highest")


class JPEG(Defense):
    """JPEG compression at `quality` (up to 100) with 4:2:0 chroma subsampling.

    The exact form runs on the host, through `jax.pure_callback`.
    """

    quality: int = declare_field(DefenseConfig, "jpeg", static=True, required=True)

    def __call__(self, images: Images, key: PRNGKeyArray) -> Images:
        def compress_images(images: np.ndarray) -> np.ndarray:
            decoded = [_compress_image(image, self.quality) for image in to_uint8(images)]
            return np.array(decoded) / np.float32(255)

        return jax.pure_callback(compress_images, images, images, vmap_method="sequential")

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        return imitate_jpeg(images, get_quantization_tables(self.quality))


def get_quantization_tables(quality: int) -> Float[np.ndarray, "2 8 8"]:
    """Returns the codec's luma and chroma quantization steps at `quality`."""
    sample = _compress_image(np.zeros((1, 1, 3), np.uint8), quality)
    tables = sample.quantization  # type: ignore[attr-defined]
    return np.array([tables[0], tables[1]], np.float32).reshape(2, 8, 8)


def imitate_jpeg(images: Images, tables: Float[Any, "2 8 8"]) -> Images:
    """Returns a differentiable approximation of the codec with those quantization `tables`."""
    views, height, width, _ = images.shape
    padded = jnp.pad(images, ((0, 0), (0, -height % 16), (0, -width % 16), (0, 0)), "edge")
    planes = _einsum("vyxc,dc->dvyx", padded * 255 - 128, RGB_TO_YCBCR)
    chroma = planes[1:].reshape(2, views, -1, 2, padded.shape[2] // 2, 2).mean(axis=(3, 5))
    chroma = jax.image.resize(_quantize_blocks(chroma, tables[1]), planes[1:].shape, "linear")
    planes = jnp.concatenate([_quantize_blocks(planes[:1], tables[0]), chroma])
    rgb = _einsum("dvyx,cd->vyxc", planes[..., :height, :width], np.linalg.inv(RGB_TO_YCBCR))
    return ((rgb + 128) / 255).clip(0, 1)


def _compress_image(image: np.ndarray, quality: int) -> Image.Image:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality, subsampling="4:2:0")
    return Image.open(file)


def _quantize_blocks(planes: Float[Array, "n views height width"], steps: Any) -> Array:
    """Rounds the DCT coefficients of each 8x8 block to multiples of the entries of `steps`."""
    blocks = planes.reshape(-1, 8, planes.shape[-1] // 8, 8)
    coefficients = _einsum("aybx,uy,wx->abuw", blocks, DCT_MATRIX, DCT_MATRIX)
    coefficients = round_straight_through(coefficients / steps) * steps
    return _einsum("abuw,uy,wx->aybx", coefficients, DCT_MATRIX, DCT_MATRIX).reshape(planes.shape)
