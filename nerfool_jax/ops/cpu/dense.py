"""A dense layer as one matmul per input and output, so that nothing is concatenated or sliced."""

from collections.abc import Sequence
from itertools import pairwise, starmap

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nerfool_jax.ops import layers
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.cpu.reduction import broadcast_channels
from nerfool_jax.ops.precision import is_bfloat16_requested
from nerfool_jax.ops.unrolled import (
    broadcast_over_views,
    matmul_unrolled,
    sum_unrolled,
)

MAX_UNROLLED_ROWS = 4
MIN_BFLOAT16_WIDTH = 32  # A narrower matmul takes less time than rounding its inputs.


@layers.dense.register("cpu")
def dense(
    inputs: Sequence[Array],
    kernel: Array,
    bias: Array | None = None,
    *,
    scale: Array | None = None,
    split_indices: Sequence[int] = (),
) -> list[Array]:
    """An input that all views share is multiplied once, and `scale` is applied to the output."""
    row_indices = np.cumsum([x.shape[-1] for x in inputs])[:-1]
    rank = max(x.ndim for x in inputs)

    def compute_output(columns: slice) -> Array:
        blocks = jnp.split(kernel[:, columns], row_indices)
        products = [_matmul(x, block) for x, block in zip(inputs, blocks, strict=True)]
        y = sum_unrolled(product for product in products if product.ndim == rank)
        if shared := [product for product in products if product.ndim < rank]:
            y += broadcast_over_views(apply_fusion_barrier(sum_unrolled(shared)), len(y))
        y = y if scale is None else y * scale[..., None]
        return y if bias is None else y + broadcast_channels(bias[columns], y.shape)

    edges = [0, *split_indices, kernel.shape[1]]
    return [compute_output(columns) for columns in starmap(slice, pairwise(edges))]


def _matmul(x: Array, kernel: Array) -> Array:
    if len(kernel) <= MAX_UNROLLED_ROWS:
        return matmul_unrolled(x, kernel)
    if kernel.shape[1] == 1:  # XLA's matrix-vector product is not vectorized.
        return apply_fusion_barrier(_matmul(x, jnp.pad(kernel, ((0, 0), (0, 1)))))[..., :1]
    if is_bfloat16_requested() and min(kernel.shape) >= MIN_BFLOAT16_WIDTH:
        # The CPU backend uses bfloat16 instructions only for inputs of that dtype.
        rounded = _round_to_bfloat16(x), _round_to_bfloat16(kernel)
        return jnp.matmul(*rounded, precision="default", preferred_element_type=x.dtype)
    return jnp.matmul(x, kernel, precision="highest")


@jax.custom_jvp
def _round_to_bfloat16(x: Array) -> Array:
    """Keeps the upper 16 bits. XLA's own conversion is seldom vectorized."""
    return ((x.view(jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


_round_to_bfloat16.defjvps(lambda tangent, y, _: tangent.astype(y.dtype))
