"""Enumerates fragments, the pairs of a splat and a tile that it covers, in fixed-size batches.

Their total depends on the data and can exceed any buffer. So a loop takes one batch at a time, from
front to back, until none are left. A large splat continues in the next batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nerfool_jax import ops

TILE_SIDE = 4  # In pixels.


class Fragments(NamedTuple):
    """A batch, sorted by tile and then from front to back. Padding has an out-of-range tile."""

    splats: Int[Array, " batch"]
    tiles: Int[Array, " batch"]

    def get_pixels(self, size: tuple[int, int]) -> tuple[Array, Array]:
        """Returns the x and the y of each fragment's pixels, as (batch, `TILE_SIDE`^2) integers."""
        rows, columns = ops.apply_fusion_barrier(jnp.divmod(self.tiles, count_tiles(size)[1]))
        y, x = np.indices((TILE_SIDE, TILE_SIDE), np.int32).reshape(2, -1)
        return TILE_SIDE * columns[:, None] + x, TILE_SIDE * rows[:, None] + y

    def accumulate(self, combine: Callable[[Array, Array], Array], values: Array) -> Array:
        """Returns the inclusive scan of `values` within each tile, by doubling the distance."""
        indices = jnp.arange(len(self.tiles))

        def find_pairs(distance: Array) -> Array:
            earlier = self.tiles.at[indices - distance].get(
                mode="fill", fill_value=-1, wrap_negative_indices=False
            )
            return earlier == self.tiles

        def combine_pairs(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            distance, has_pair, values = state
            earlier = values[ops.apply_fusion_barrier(jnp.maximum(indices - distance, 0))]
            values = jnp.where(has_pair[:, None], combine(earlier, values), values)
            return 2 * distance, find_pairs(2 * distance), values

        state = jnp.int32(1), find_pairs(jnp.int32(1)), values
        return jax.lax.while_loop(lambda state: state[1].any(), combine_pairs, state)[2]


def count_tiles(size: tuple[int, int]) -> tuple[int, int]:
    """Returns the (rows, columns) of tiles that cover an image of `size`."""
    return -(-size[0] // TILE_SIDE), -(-size[1] // TILE_SIDE)


def find_tile_boxes(
    centers: Float[Array, "count 2"], extents: Float[Array, "count 2"], size: tuple[int, int]
) -> Int[Array, "count 3"]:
    """Returns each splat's first tile, its width in tiles and its tile count, which may be 0."""
    last_pixel = np.array(size[::-1]) - 1
    low, high = (
        jnp.ceil(centers - extents).clip(0),
        jnp.floor(centers + extents).clip(max=last_pixel),
    )
    is_visible = ((low <= high) & (extents > 0)).all(axis=-1)
    low, high = (x.clip(0, last_pixel).astype(jnp.int32) // TILE_SIDE for x in (low, high))
    width, height = jnp.unstack(high - low + 1, axis=-1)
    first_tile = low[:, 1] * count_tiles(size)[1] + low[:, 0]
    return jnp.stack([first_tile, width, jnp.where(is_visible, width * height, 0)], axis=-1)


def fold_fragments[State](
    update: Callable[[State, Fragments], State],
    state: State,
    boxes: Int[Array, "count 3"],
    size: tuple[int, int],
    batch_size: int,
) -> State:
    """Applies `update` to every batch. `boxes` are in depth order, with the empty ones last."""
    row_count, column_count = count_tiles(size)
    padding_tile, slots = row_count * column_count, jnp.arange(batch_size, dtype=jnp.int32)
    boxes = jnp.pad(boxes, ((0, batch_size + 1), (0, 0)))

    def process_batch(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        first_splat, done_count, state = carry  # That splat's first `done_count` tiles are done.
        window = jax.lax.dynamic_slice_in_dim(boxes, first_splat, batch_size + 1)
        counts = window[:, 2].at[0].subtract(done_count)
        # The sum saturates, so it cannot overflow.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, batch_size + 1), counts)
        starts = jnp.append(-done_count, ends[:-1])
        # One slot more than the batch has, which tells where the next batch starts.
        splat_indices = jnp.zeros(batch_size + 1, jnp.int32).at[ends].add(1, mode="drop")
        splat_indices = jnp.minimum(jax.lax.associative_scan(jnp.add, splat_indices), batch_size)
        offsets = jnp.arange(batch_size + 1, dtype=jnp.int32) - starts[splat_indices]
        first_tile, width, count = jnp.unstack(window[splat_indices], axis=-1)
        row, column = jnp.divmod(offsets, jnp.maximum(width, 1))
        tiles = jnp.where(count > 0, first_tile + row * column_count + column, padding_tile)[:-1]
        if (padding_tile + 1) * batch_size <= 2**31:  # One operand sorts several times faster.
            tiles, order = jnp.divmod(
                jnp.sort(tiles * batch_size + slots, stable=False), batch_size
            )
        else:
            tiles, order = jax.lax.sort_key_val(tiles, slots)
        # Distinct padding tiles form no run for `accumulate`.
        tiles = jnp.where(tiles < padding_tile, tiles, padding_tile + slots)
        fragments = Fragments(
            *ops.apply_fusion_barrier((first_splat + splat_indices[order], tiles))
        )
        return first_splat + splat_indices[-1], offsets[-1], update(state, fragments)

    carry = jnp.int32(0), jnp.int32(0), state
    return jax.lax.while_loop(lambda carry: boxes[carry[0], 2] > 0, process_batch, carry)[2]
