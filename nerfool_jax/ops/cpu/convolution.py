"""Convolutions on a CPU.

XLA's own is fast only in two dimensions, and with its operands in the forward pass's layout.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nerfool_jax.ops import convolution
from nerfool_jax.ops.convolution import Kernel2D, Padding, Volume, compute_gaussian_taps
from nerfool_jax.ops.cpu import direct_convolution, im2col, winograd
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.layers import FeatureMaps
from nerfool_jax.ops.padding import pad_reflect
from nerfool_jax.ops.unrolled import sum_unrolled

MIN_WINOGRAD_CHANNELS = 32  # With fewer, the transforms cost more than they save.


@convolution.conv2d.register("cpu")
@partial(jax.jit, static_argnames=("stride", "padding"))
def conv2d(
    x: FeatureMaps, kernel: Kernel2D, stride: int = 1, padding: Padding = "reflect"
) -> FeatureMaps:
    return _convolve(apply_fusion_barrier(x), kernel, stride, padding)


@convolution.conv2d_float32.register("cpu")
def conv2d_float32(x: FeatureMaps, kernel: Kernel2D) -> FeatureMaps:
    return conv2d(x, kernel, padding="zeros")


def _suits_winograd(kernel: Kernel2D, stride: int) -> bool:
    return (len(kernel), stride) == (3, 1) and min(kernel.shape[2:]) >= MIN_WINOGRAD_CHANNELS


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: FeatureMaps, kernel: Kernel2D, stride: int, padding: Padding) -> FeatureMaps:
    margin = len(kernel) // 2
    if _suits_winograd(kernel, stride):
        return winograd.convolve(x, kernel, margin, padding)
    if padding == "reflect" and margin:
        x, margin = pad_reflect(x, margin), 0
    return direct_convolution.convolve(x, kernel, stride, [(margin, margin)] * 2)


def _convolve_backward(stride: int, padding: Padding, residuals: Any, dy: FeatureMaps) -> Any:
    """The input's gradient is a convolution with the flipped kernel."""
    x, kernel = residuals
    size, flipped = len(kernel), apply_fusion_barrier(kernel[::-1, ::-1].mT)
    reflected_margin = size // 2 if padding == "reflect" else 0
    margin = size // 2 + reflected_margin
    if _suits_winograd(kernel, stride):
        dx = winograd.convolve(dy, flipped, margin, "zeros")
    else:
        padded_size = [length + 2 * reflected_margin for length in x.shape[1:3]]
        dx = direct_convolution.convolve_dilated(dy, flipped, stride, margin, padded_size)
    if (size, stride) == (3, 1):
        dkernel = winograd.compute_kernel_gradient(x, dy, padding)
    else:
        dkernel = im2col.compute_kernel_gradient(x, dy, size, stride, padding)
    return _fold_reflection(dx, reflected_margin) if reflected_margin else dx, dkernel


def _fold_reflection(padded: FeatureMaps, margin: int) -> FeatureMaps:
    """`padding.fold_reflection` in place, so that only the borders are read."""
    for axis in (1, 2):
        length = padded.shape[axis] - 2 * margin
        first = min(1, length - 1)
        for source, start in ((0, margin + first), (margin + length, length - first)):
            border, target = (
                jax.lax.slice_in_dim(padded, index, index + margin, axis=axis)
                for index in (source, start)
            )
            total = apply_fusion_barrier(target + jnp.flip(border, axis))
            padded = jax.lax.dynamic_update_slice_in_dim(padded, total, start, axis)
    return padded[:, margin:-margin, margin:-margin]


_convolve.defvjp(lambda x, k, *options: (_convolve(x, k, *options), (x, k)), _convolve_backward)


@convolution.conv3d.register("cpu")
def conv3d(x: Volume, kernel: Array, stride: int = 1) -> Volume:
    """A 2D convolution of three planes whose channels are concatenated.

    If the outputs are fewer than the inputs, the three depth taps widen the outputs instead.
    """
    if stride == 1 and kernel.shape[-1] < kernel.shape[-2]:
        y = convolution.conv2d(x, jnp.concatenate(list(kernel), axis=-1), padding="zeros")
        terms = jnp.split(jnp.pad(y, ((1, 1), (0, 0), (0, 0), (0, 0))), 3, axis=-1)
        return sum_unrolled(term[tap : tap + len(x)] for tap, term in enumerate(terms))
    plane_count = -(-len(x) // stride)
    x = jnp.pad(x, ((1, stride * (plane_count + 2) - len(x) - 1), (0, 0), (0, 0), (0, 0)))
    # The gradient of a strided slice would be slow.
    phases = jnp.unstack(x.reshape(-1, stride, *x.shape[1:]), axis=1)
    planes = [phases[tap % stride][tap // stride :][:plane_count] for tap in range(3)]
    stacked_kernel = jnp.concatenate(list(kernel), axis=-2)
    return convolution.conv2d(jnp.concatenate(planes, axis=-1), stacked_kernel, stride, "zeros")


@convolution.conv_transpose3d.register("cpu")
def conv_transpose3d(x: Volume, kernel: Array) -> Volume:
    """A plain convolution that gives each cell's eight outputs as channels.

    Along each axis, output 2i is k[1] x[i], and output 2i + 1 is k[2] x[i] + k[0] x[i + 1].
    """
    taps = np.array([[3, 3], [1, 2], [3, 0]])  # (neighbor, phase); tap 3 is zero.
    kernel = jnp.pad(kernel, [(0, 1)] * 3 + [(0, 0)] * 2)
    kernel = kernel[
        taps[:, None, None, :, None, None], taps[:, None, None, :, None], taps[:, None, None]
    ]
    y = conv3d(x, kernel.reshape(3, 3, 3, -1, x.shape[-1]).mT)
    y = y.reshape(*x.shape[:3], 2, 2, 2, -1).transpose(0, 3, 1, 4, 2, 5, 6)
    return y.reshape(*(2 * length for length in x.shape[:3]), -1)


@convolution.gaussian_blur.register("cpu")
def gaussian_blur(images: FeatureMaps, sigma: float) -> FeatureMaps:
    """A weighted sum of shifted copies, along one axis at a time."""
    taps = compute_gaussian_taps(sigma)
    for axis in (1, 2):
        length, margins = images.shape[axis], np.outer(np.arange(4) == axis, [len(taps) // 2] * 2)
        padded = apply_fusion_barrier(jnp.pad(images, margins, "symmetric"))
        images = sum_unrolled(
            float(tap) * jax.lax.slice_in_dim(padded, shift, shift + length, axis=axis)
            for shift, tap in enumerate(taps)
        )
    return apply_fusion_barrier(images)
