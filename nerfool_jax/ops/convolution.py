"""Definitions of convolutions, with channels last and PyTorch's padding."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nerfool_jax.ops.dispatch import Op
from nerfool_jax.ops.layers import FeatureMaps
from nerfool_jax.ops.precision import is_bfloat16_requested

LAYOUT_2D = "NHWC", "HWIO", "NHWC"
LAYOUT_3D = "NDHWC", "DHWIO", "NDHWC"

Padding = Literal["reflect", "zeros"]
Kernel2D = Float[Array, "size size inputs outputs"]
Volume = Float[Array, "_depth _height _width _channels"]


@Op
def conv2d(
    x: FeatureMaps, kernel: Kernel2D, stride: int = 1, padding: Padding = "reflect"
) -> FeatureMaps:
    """PyTorch's `Conv2d(padding=size // 2)`, for an odd size."""
    margins = [(len(kernel) // 2,) * 2] * 2
    if padding == "reflect":
        x, margins = jnp.pad(x, [(0, 0), *margins, (0, 0)], "reflect"), [(0, 0)] * 2
    convolution = partial(jax.lax.conv_general_dilated, dimension_numbers=LAYOUT_2D)
    return _apply_convolution(convolution, x, kernel, [stride] * 2, margins)


@Op
def conv2d_float32(x: FeatureMaps, kernel: Kernel2D) -> FeatureMaps:
    """A zero-padded `conv2d` that is never rounded to 16 bits or TF32, for metrics."""
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=LAYOUT_2D, precision="highest"
    )


@Op
def conv3d(x: Volume, kernel: Float[Array, "3 3 3 inputs outputs"], stride: int = 1) -> Volume:
    """PyTorch's `Conv3d(padding=1)`."""
    convolution = partial(jax.lax.conv_general_dilated, dimension_numbers=LAYOUT_3D)
    return _apply_convolution(convolution, x[None], kernel, [stride] * 3, [(1, 1)] * 3)[0]


@Op
def conv_transpose3d(x: Volume, kernel: Float[Array, "3 3 3 outputs inputs"]) -> Volume:
    """PyTorch's `ConvTranspose3d(stride=2, padding=1, output_padding=1)`: twice the size."""
    convolution = partial(
        jax.lax.conv_transpose, dimension_numbers=LAYOUT_3D, transpose_kernel=True
    )
    return _apply_convolution(convolution, x[None], kernel, [2] * 3, [(1, 2)] * 3)[0]


def _apply_convolution(
    convolution: Callable[..., Array], x: Array, kernel: Array, *window: list
) -> Array:
    """Convolutions accept no dot algorithm as their precision, so bfloat16 is a cast."""
    if not is_bfloat16_requested():
        return convolution(x, kernel, *window)
    rounded = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return convolution(*rounded, *window, precision="default").astype(x.dtype)


@Op
def gaussian_blur(images: FeatureMaps, sigma: float) -> FeatureMaps:
    """Blurs each channel by `sigma` pixels, in full precision and with symmetric padding."""
    taps = compute_gaussian_taps(sigma)
    channel_count, margins = images.shape[-1], (len(taps) // 2,) * 2
    images = jnp.pad(images, [(0, 0), margins, margins, (0, 0)], "symmetric")
    for shape in ((-1, 1, 1, 1), (1, -1, 1, 1)):
        images = jax.lax.conv_general_dilated(
            images,
            jnp.asarray(taps.reshape(shape).repeat(channel_count, axis=-1), images.dtype),
            window_strides=(1, 1),
            padding="VALID",
            dimension_numbers=LAYOUT_2D,
            feature_group_count=channel_count,
            precision="highest",
        )
    return images


def compute_gaussian_taps(sigma: float) -> np.ndarray:
    """Returns a normalized Gaussian that extends just past 3 `sigma` on each side."""
    radius = int(3 * sigma) + 1
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()
