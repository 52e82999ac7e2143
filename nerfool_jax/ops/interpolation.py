"""Definitions of linear interpolation and upsampling, with PyTorch's `align_corners=True`."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from nerfool_jax.ops.dispatch import Op
from nerfool_jax.ops.layers import FeatureMaps

Grids = Float[Array, "batch *cells channels"]
Coordinates = Sequence[Float[Array, "batch *points"]]


@Op
def interpolate(grids: Grids, coordinates: Coordinates) -> Float[Array, "batch *points channels"]:
    """Interpolates each grid linearly at fractional indices, given as one array per axis.

    As in PyTorch's `grid_sample`, values fade to zero across the first cell outside the grid.
    """
    interpolate_channel = partial(map_coordinates, order=1, mode="constant")
    return jax.vmap(jax.vmap(interpolate_channel, (-1, None), -1))(grids, coordinates)


def grid_sample(
    maps: FeatureMaps, pixels: Float[Array, "batch *points 2"], image_size: tuple[int, int]
) -> Float[Array, "batch *points channels"]:
    """Interpolates each map at (x, y) `pixels` of an image that it spans corner to corner."""
    x, y = jnp.unstack(pixels, axis=-1)
    y_scale, x_scale = ((maps.shape[1 + i] - 1) / (image_size[i] - 1) for i in (0, 1))
    return interpolate(jnp.asarray(maps), [y * y_scale, x * x_scale])


def list_corners(
    coordinates: Coordinates, grid_shape: Sequence[int]
) -> list[tuple[tuple[Array, ...], Array]]:
    """Returns the indices and the weight of each corner; the weight is 0 outside the grid."""

    def list_neighbors(coordinate: Array, length: int) -> list[tuple[Array, Array]]:
        lower = jnp.floor(coordinate)
        return [
            (
                index.clip(0, length - 1).astype(jnp.int32),
                weight * ((index >= 0) & (index < length)),
            )
            for index, weight in ((lower, lower + 1 - coordinate), (lower + 1, coordinate - lower))
        ]

    corners = itertools.product(*map(list_neighbors, coordinates, grid_shape, strict=True))
    return [
        (indices, math.prod(weights[1:], start=weights[0]))
        for indices, weights in (zip(*corner, strict=True) for corner in corners)
    ]


def upsample_bilinear_2x(maps: FeatureMaps) -> FeatureMaps:
    """Doubles the height and the width. `jax.image.resize` does not align the corners."""
    return _upsample_axis(_upsample_axis(maps, 1), 2)


def _upsample_axis(x: Array, axis: int) -> Array:
    """Of n inputs, output 2i lies i / (2n - 1) before input i, and 2i + 1 mirrors that after it."""
    length = x.shape[axis]
    offset = (jnp.arange(length) / (2 * length - 1)).astype(x.dtype)
    offset = offset.reshape(-1, *[1] * (x.ndim - axis - 1))
    even = x + offset * (jnp.roll(x, 1, axis) - x)  # The entry that wraps around has offset 0.
    odd = x + offset[::-1] * (jnp.roll(x, -1, axis) - x)
    return jnp.stack([even, odd], axis + 1).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
