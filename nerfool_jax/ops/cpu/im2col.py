"""Image patches, gathered one cache-sized strip of rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nerfool_jax.ops.convolution import Kernel2D, Padding
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.layers import FeatureMaps
from nerfool_jax.ops.padding import gather_rows, reflect_index

STRIP_ELEMENTS = 200_000  # In the patches of one strip.

Strip = Int[Array, "rows 2"]  # (batch index, row)


def list_strips(batch_size: int, row_count: int, max_rows: int) -> Int[Array, "strips rows 2"]:
    """Splits all rows into equal strips. Rows that only pad the last have no valid batch index."""
    total = batch_size * row_count
    strip_count = -(-total // max(1, max_rows))
    rows = np.divmod(np.arange(strip_count * -(-total // strip_count)), row_count)
    return jnp.asarray(np.stack(rows, axis=-1).reshape(strip_count, -1, 2))


def gather_pixels(maps: FeatureMaps, batch_index: Any, y: Any, x: Any, padding: Padding) -> Array:
    """Returns the channels at those broadcast indices of the padded `maps`."""
    batch_size, height, width, _ = maps.shape
    if padding == "reflect":
        y, x = reflect_index(y, height), reflect_index(x, width)
    is_inside = (batch_index < batch_size) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    # The loop over channels is vectorized only if no index arithmetic is fused into it.
    index = apply_fusion_barrier(jnp.where(is_inside, (batch_index * height + y) * width + x, -1))
    return jnp.where(index[..., None] >= 0, gather_rows(maps, jnp.maximum(index, 0)), 0)


def sum_over_strips(function: Callable[[Strip], Array], strips: Array) -> Array:
    function = jax.jit(function)
    zeros = jnp.zeros_like(function.eval_shape(strips[0]))
    return jax.lax.scan(lambda total, strip: (total + function(strip), None), zeros, strips)[0]


def compute_kernel_gradient(
    x: FeatureMaps, dy: FeatureMaps, size: int, stride: int, padding: Padding
) -> Kernel2D:
    """Returns the gradient of a `size` x `size` kernel, as patches^T @ `dy`."""
    _, height, width, output_count = dy.shape
    taps, patch_length = np.arange(size) - size // 2, size * size * x.shape[-1]
    columns = stride * np.arange(width)[:, None, None] + taps

    def multiply_strip(strip: Strip) -> Float[Array, "patch_length outputs"]:
        batch_index, row = strip.T[..., None, None, None]
        patches = gather_pixels(x, batch_index, stride * row + taps[:, None], columns, padding)
        rows = dy.at[*strip.T].get(mode="clip").reshape(-1, output_count)
        return patches.reshape(-1, patch_length).T @ rows

    strips = list_strips(len(x), height, STRIP_ELEMENTS // (width * patch_length))
    return sum_over_strips(multiply_strip, strips).reshape(size, size, -1, output_count)
