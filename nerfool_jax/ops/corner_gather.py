"""Interpolation on a CPU or GPU: each corner's weight is computed once, not once per channel,
and the gradient is one scatter, not one per corner."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from nerfool_jax.ops import interpolation
from nerfool_jax.ops.execution import apply_fusion_barrier
from nerfool_jax.ops.interpolation import Coordinates, Grids, list_corners
from nerfool_jax.ops.padding import gather_rows
from nerfool_jax.ops.unrolled import sum_unrolled


@interpolation.interpolate.register("cpu", "gpu")
def interpolate(grids: Grids, coordinates: Coordinates) -> Array:
    """Returns float32, in which the scatter accumulates too."""
    batch_index = jnp.arange(len(grids)).reshape(-1, *[1] * (coordinates[0].ndim - 1))
    coordinates = [apply_fusion_barrier(coordinate) for coordinate in coordinates]
    corners, weights = zip(*list_corners(coordinates, grids.shape[1:-1]), strict=True)
    indices = [jnp.ravel_multi_index((batch_index, *i), grids.shape[:-1], "clip") for i in corners]
    stored = jax.tree.map(apply_fusion_barrier, (indices, list(weights)))
    return apply_fusion_barrier(_blend(grids.astype(jnp.float32), *stored))


def _sum_weighted_rows(grids: Grids, indices: list[Array], weights: list[Array]) -> Array:
    pairs = zip(indices, weights, strict=True)
    return sum_unrolled(gather_rows(grids, index) * weight[..., None] for index, weight in pairs)


_blend = jax.custom_jvp(_sum_weighted_rows)


@partial(_blend.defjvp, symbolic_zeros=True)
def _blend_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (grids, indices, weights), (dgrids, _, dweights) = primals, tangents
    terms = []
    if not isinstance(dgrids, SymbolicZero):  # One gather, so its transpose is one scatter.
        # Without a reshape, XLA scatters in place into the gradient that a loop accumulates.
        cells = jnp.unravel_index(jnp.stack(indices), grids.shape[:-1])
        corners = dgrids.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
        terms.append((corners * apply_fusion_barrier(jnp.stack(weights))[..., None]).sum(axis=0))
    if not isinstance(dweights[0], SymbolicZero):  # Only an attack on the poses has these.
        terms.append(_sum_weighted_rows(grids, indices, dweights))
    return _blend(*primals), sum_unrolled(terms)
