"""Volume rendering: alpha compositing of the samples along a ray (paper, Eq. 1)."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def composite(
    thickness: Float[Array, "rays samples"],
    rgb: Float[Array, "rays samples 3"],
    depths: Float[Array, "rays samples"],
) -> tuple[Float[Array, "rays 3"], Float[Array, " rays"], Float[Array, "rays samples"]]:
    """Alpha-composites each ray's samples over a black background.

    Args:
        thickness: Each sample's optical thickness: density times interval length. The built-in
            models predict this product directly, which makes them independent of scene scale.
        rgb: Each sample's color.
        depths: Each sample's depth, in ascending order.

    Returns:
        Each ray's color, its expected depth, and the samples' compositing weights.
    """
    accumulated_thickness = jnp.pad(jnp.cumsum(thickness[:, :-1], axis=-1), ((0, 0), (1, 0)))
    weights = -jnp.expm1(-thickness) * jnp.exp(-accumulated_thickness)
    # One reduction per channel: on a CPU, only reductions over the last axis are fast.
    *color, depth = ((weights * x).sum(axis=1) for x in (*jnp.unstack(rgb, axis=-1), depths))
    return jnp.stack(color, axis=-1), depth, weights
