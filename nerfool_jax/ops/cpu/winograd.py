"""The 3x3 convolution by Winograd's F(4, 3) (Lavin and Gray, 2016), one strip of tiles at a time.

Along one axis, four outputs of a three-tap filter are OUTPUT @ ((FILTER @ taps) * (INPUT @ six
inputs)). In two dimensions that is 36 products in place of 144. The transforms are matmuls too,
so XLA has little code to generate. The transformed tiles are over twice the size of the image, so
only a strip of them exists at once.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nerfool_jax.ops.convolution import Kernel2D, Padding
from nerfool_jax.ops.cpu.im2col import Strip, gather_pixels, list_strips, sum_over_strips
from nerfool_jax.ops.layers import FeatureMaps
from nerfool_jax.runtime.sharding import merge_chunks

INPUT = np.array([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
                  [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]])  # fmt: skip
FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0],
                   [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])  # fmt: skip
TILES_PER_STRIP = 128  # With fewer, reading the filters takes longer than multiplying by them.

# Never rounded to bfloat16, whose error the transforms would amplify.
_matmul = partial(jnp.matmul, precision="highest")


def convolve(x: FeatureMaps, kernel: Kernel2D, margin: int, padding: Padding) -> FeatureMaps:
    """Convolves `x`, padded by `margin` pixels, with a 3x3 kernel."""
    batch_size, (height, width) = len(x), np.add(x.shape[1:3], 2 * margin - 2)
    row_count, column_count = -(-height // 4), -(-width // 4)
    filters = _transform(FILTER, kernel).reshape(36, *kernel.shape[2:])

    @jax.jit
    def convolve_strip(strip: Strip) -> Float[Array, "rows 4 columns 4 outputs"]:
        products = _matmul(
            _transform_tiles(INPUT, x, strip, column_count, margin, padding), filters
        )
        y = _transform(OUTPUT, products).reshape(4, 4, len(strip), column_count, -1)
        return y.transpose(2, 0, 3, 1, 4)

    def write_strip(index: Array, output: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(output, convolve_strip(strips[index]), index, 0)

    strips = list_strips(batch_size, row_count, TILES_PER_STRIP // column_count)
    # `lax.map` starts from zeros, which depend on nothing, so XLA would allocate them all at once.
    output = jnp.full((len(strips), *convolve_strip.eval_shape(strips[0]).shape), x[0, 0, 0, 0])
    y = merge_chunks(jax.lax.fori_loop(0, len(strips), write_strip, output), batch_size * row_count)
    return y.reshape(batch_size, 4 * row_count, 4 * column_count, -1)[:, :height, :width]


def compute_kernel_gradient(x: FeatureMaps, dy: FeatureMaps, padding: Padding) -> Kernel2D:
    row_count, column_count = -(-np.array(x.shape[1:3]) // 4)

    def multiply_strip(strip: Strip) -> Float[Array, "36 inputs outputs"]:
        inputs = _transform_tiles(INPUT, x, strip, column_count, 1, padding)
        return _matmul(inputs.mT, _transform_tiles(OUTPUT.T, dy, strip, column_count, 0, "zeros"))

    strips = list_strips(len(x), row_count, TILES_PER_STRIP // column_count)
    total = sum_over_strips(multiply_strip, strips)
    return _transform(FILTER.T, total).reshape(3, 3, *total.shape[1:])


def _transform_tiles(
    matrix: np.ndarray,
    maps: FeatureMaps,
    strip: Strip,
    column_count: int,
    margin: int,
    padding: Padding,
) -> Float[Array, "36 tiles channels"]:
    """Tiles lie four pixels apart, starting `margin` pixels outside `maps`."""
    offsets = np.arange(matrix.shape[1])[:, None, None] - margin
    batch_index, row = strip.T[..., None]
    y, x = 4 * row + offsets[:, None], 4 * np.arange(column_count) + offsets
    tiles = gather_pixels(maps, batch_index, y, x, padding)  # (y, x, rows, columns, channels)
    return _transform(matrix, tiles).reshape(36, -1, maps.shape[-1])


def _transform(matrix: np.ndarray, tiles: Array) -> Array:
    """Applies `matrix` along both axes of a tile, which lead in `tiles` and are flat afterwards."""
    both_axes = np.kron(matrix, matrix).astype(tiles.dtype)
    return _matmul(both_axes, tiles.reshape(both_axes.shape[1], -1))
