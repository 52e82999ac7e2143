"""XLA's 2D convolution, with operands rearranged so that its matmul is wide and has few zeros."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nerfool_jax.ops.convolution import LAYOUT_2D
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.layers import FeatureMaps

MAX_GROUP_CHANNELS = 48
MAX_GROUP_SIZE = 8  # In output pixels.


def convolve(
    x: FeatureMaps, kernel: Array, stride: int, margins: Sequence[tuple[int, int]]
) -> FeatureMaps:
    """Convolves `x`, zero-padded by the (before, after) `margins` of its height and width.

    With few output channels, the time goes into gathering patches. So one wider patch yields a
    group of neighboring pixels, as the channels of a kernel that holds shifted copies.
    """
    _, tap_count, _, channel_count = kernel.shape
    group_size = min(MAX_GROUP_SIZE, max(1, MAX_GROUP_CHANNELS // channel_count))
    group_size = 1 if tap_count == 1 else 2 ** (group_size.bit_length() - 1)
    left, right = margins[1]
    width = (left + x.shape[2] + right - tap_count) // stride + 1
    copies = [
        jnp.pad(kernel, ((0, 0), (stride * n, stride * (group_size - 1 - n)), (0, 0), (0, 0)))
        for n in range(group_size)
    ]
    y = jax.lax.conv_general_dilated(
        x,
        apply_fusion_barrier(jnp.concatenate(copies, axis=-1)),
        (stride, stride * group_size),
        [margins[0], (left, right + stride * (-width % group_size))],
        dimension_numbers=LAYOUT_2D,
        precision="highest",
    )
    return y.reshape(*y.shape[:2], -1, channel_count)[:, :, :width]


def convolve_dilated(
    x: FeatureMaps, kernel: Array, dilation: int, margin: int, size: Sequence[int]
) -> FeatureMaps:
    """Convolves `x`, dilated and padded by `margin`, without multiplying by the inserted zeros.

    Output `dilation * i + phase` reads input `i + offset` through tap
    `dilation * offset + margin - phase`, so each pair of phases becomes a group of channels.
    """
    first, last = -(margin // dilation), (len(kernel) + dilation - 2 - margin) // dilation
    taps = dilation * np.arange(first, last + 1)[:, None] + margin - np.arange(dilation)
    taps = np.where((taps >= 0) & (taps < len(kernel)), taps, len(kernel))  # That tap is zero.
    kernel = jnp.pad(kernel, [(0, 1)] * 2 + [(0, 0)] * 2)[taps[:, None, :, None], taps[:, None]]
    kernel = jnp.moveaxis(kernel, 4, 2).reshape(len(taps), len(taps), x.shape[-1], -1)
    height, width = (-(-length // dilation) for length in size)
    y = convolve(
        x, kernel, 1, [(-first, last + height - x.shape[1]), (-first, last + width - x.shape[2])]
    )
    y = y.reshape(len(x), height, width, dilation, -1).swapaxes(2, 3)
    return y.reshape(len(x), dilation * height, dilation * width, -1)[:, : size[0], : size[1]]
