"""Depth-ordered alpha compositing of projected Gaussians, and its gradient.

    value = sum_i w_i v_i,   w_i = alpha_i T_i,   T_i = prod_{j < i} (1 - alpha_j)

Both passes run from front to back, and keep only per-pixel and per-Gaussian arrays.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.geometry.splatting.fragments import (
    TILE_SIDE,
    Fragments,
    count_tiles,
    find_tile_boxes,
    fold_fragments,
)
from nerfool_jax.geometry.splatting.projection import Gaussians, compute_alphas, project_gaussians
from nerfool_jax.notebook import summarize_fields

Size = tuple[int, int]
Tiles = Float[Array, "tiles channels pixels"]


class Raster(struct.PyTreeNode):
    """What `rasterize` returns. Colors and z-depths are composited over 0, and not normalized."""

    rgb: Float[Array, "height width channels"]
    depth: Float[Array, "height width"]
    opacity: Float[Array, "height width"]  # Add a background with weight 1 - opacity.

    __repr__ = summarize_fields


@jax.jit
def rasterize(gaussians: Gaussians, camera: Camera, near: float = 0.01) -> Raster:
    """Renders 3D Gaussians, differentiably in reverse mode with respect to them and the camera.

    As in Kerbl et al., Gaussians are ordered by the depth of their centers, and alpha is at most
    0.99 and counts as 0 below 1/255. There is no limit on their size or overlap. Memory is linear
    in the numbers of Gaussians and pixels, and time in the area that the Gaussians cover.
    Any NaN in them makes the whole result NaN.

    Args:
        gaussians: The scene.
        camera: A single camera.
        near: Gaussians whose centers are not deeper than this, in scene units, are culled.
    """
    _check_shapes(gaussians)
    splats, extents, depths = project_gaussians(gaussians, camera, near)
    values = jnp.column_stack([gaussians.colors, depths])
    boxes = find_tile_boxes(*jax.lax.stop_gradient((splats[:, :2], extents)), camera.size)
    order = jnp.argsort(jnp.where(boxes[:, 2] > 0, jax.lax.stop_gradient(depths), jnp.inf))
    table, boxes = ops.apply_fusion_barrier((jnp.column_stack([splats, values]), boxes))
    table = jnp.pad(table.at[order].get(unique_indices=True), ((0, 1), (0, 0)))
    (height, width), (row_count, column_count) = camera.size, count_tiles(camera.size)
    batch_size = ops.get_fragment_batch_size(len(order) + row_count * column_count)
    tiles, transmittance = _composite(camera.size, batch_size, table, boxes[order])

    tiles = jnp.concatenate([tiles, 1 - transmittance[:, None]], axis=1)
    image = tiles.reshape(row_count, column_count, -1, TILE_SIDE, TILE_SIDE).transpose(
        0, 3, 1, 4, 2
    )
    image = image.reshape(row_count * TILE_SIDE, column_count * TILE_SIDE, -1)[:height, :width]
    image = jnp.where(jnp.isfinite(table).all(), image, jnp.nan)  # NaN would pass for off-screen.
    return Raster(image[..., :-2], image[..., -2], image[..., -1])


def _check_shapes(gaussians: Gaussians) -> None:
    count, channel_shape = len(gaussians.means), gaussians.colors.shape[1:][-1:] or (3,)
    expected = {"means": (3,), "scales": (3,), "rotations": (4,), "opacities": ()}
    for name, shape in (expected | {"colors": channel_shape}).items():
        if (actual := getattr(gaussians, name).shape) != (count, *shape):
            raise UserError(f"Gaussians' {name} has shape {actual}, but must be {(count, *shape)}.")


def _get_rows(array: Array, indices: Array) -> Array:
    return ops.apply_fusion_barrier(array.at[indices].get(mode="clip", wrap_negative_indices=False))


def _compute_fragment_weights(
    size: Size, table: Array, transmittance: Array, fragments: Fragments
) -> tuple[Array, Array, Array, Any, Array]:
    """Returns the fragments' values, alphas and T, the alphas' VJP, and the new transmittance."""
    splats, values = jnp.split(_get_rows(table, fragments.splats), [6], axis=1)
    x, y = (pixels.astype(table.dtype) for pixels in fragments.get_pixels(size))
    alphas, pull_back = jax.vjp(partial(compute_alphas, x=x, y=y), splats)
    alphas = ops.apply_fusion_barrier(alphas)
    transmittance_after = fragments.accumulate(jnp.multiply, 1 - alphas) * _get_rows(
        transmittance, fragments.tiles
    )
    transmittance_after = ops.apply_fusion_barrier(transmittance_after)
    transmittance = _write_last(transmittance, fragments, transmittance_after)
    return values, alphas, transmittance_after / (1 - alphas), pull_back, transmittance


def _write_last(state: Array, fragments: Fragments, values: Array) -> Array:
    """Sets each tile's `state` to the value of its last fragment."""
    is_last = fragments.tiles != jnp.append(fragments.tiles[1:], -1)
    return state.at[jnp.where(is_last, fragments.tiles, len(state))].set(values, mode="drop")


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _composite(size: Size, batch_size: int, table: Array, boxes: Array) -> tuple[Tiles, Array]:
    """Each row of `table` is a splat and its values. Returns the sums and the transmittance."""

    def add_fragments(state: tuple[Tiles, Array], fragments: Fragments) -> tuple[Tiles, Array]:
        sums, transmittance = state
        values, alphas, transmittance_before, _, transmittance = _compute_fragment_weights(
            size, table, transmittance, fragments
        )
        values, weights = ops.apply_fusion_barrier((values, alphas * transmittance_before))
        terms = ops.apply_fusion_barrier(values[..., None] * weights[:, None])
        return sums.at[fragments.tiles].add(terms, mode="drop"), transmittance

    row_count, column_count = count_tiles(size)
    shape = row_count * column_count, table.shape[1] - 6, TILE_SIDE**2
    state = jnp.zeros(shape, table.dtype), jnp.ones(shape[::2], table.dtype)
    return fold_fragments(add_fragments, state, boxes, size, batch_size)


def _composite_forward(size: Size, batch_size: int, table: Array, boxes: Array) -> Any:
    outputs = _composite(size, batch_size, table, boxes)
    return outputs, (table, boxes, outputs)


def _composite_backward(size: Size, batch_size: int, residuals: Any, cotangents: Any) -> Any:
    """With g_i = v_i . dvalue, and R_i the part of the loss that lies behind fragment i:

    dloss/dalpha_i = T_i g_i - R_i / (1 - alpha_i),   R_i = R_{i-1} - w_i g_i.
    """
    (table, boxes, (sums, final_transmittance)), (dsums, dtransmittance) = residuals, cotangents

    def add_gradients(state: tuple[Array, Array, Array], fragments: Fragments) -> Any:
        dtable, transmittance, remainder = state
        values, alphas, transmittance_before, pull_back, transmittance = _compute_fragment_weights(
            size, table, transmittance, fragments
        )
        indices = jnp.where(fragments.tiles < len(sums), fragments.splats, len(table))
        channels = jnp.unstack(_get_rows(dsums, fragments.tiles), axis=1)
        dweights: Any = sum(channel * values[:, n, None] for n, channel in enumerate(channels))
        weights, dweights = ops.apply_fusion_barrier((alphas * transmittance_before, dweights))
        suffix_sum = _get_rows(remainder, fragments.tiles) - fragments.accumulate(
            jnp.add, weights * dweights
        )
        (dsplats,) = pull_back(
            ops.apply_fusion_barrier(transmittance_before * dweights - suffix_sum / (1 - alphas))
        )
        dvalues = [(weights * channel).sum(axis=1) for channel in channels]
        rows = ops.apply_fusion_barrier(jnp.column_stack([dsplats, *dvalues]))
        dtable = dtable.at[indices].add(rows, mode="drop")
        return dtable, transmittance, _write_last(remainder, fragments, suffix_sum)

    total = (sums * dsums).sum(axis=1) + final_transmittance * dtransmittance
    state = jnp.zeros_like(table), jnp.ones_like(total), total
    return fold_fragments(add_gradients, state, boxes, size, batch_size)[0], None


_composite.defvjp(_composite_forward, _composite_backward)
