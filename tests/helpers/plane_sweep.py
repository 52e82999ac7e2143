"""Plane-sweep stereo rendering, which checks camera poses without a trained model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera, Views

PLANE_COUNT = 64
WINDOW_SIZE = 7


@jax.jit
def render_plane_sweep(sources: Views, camera: Camera) -> Float[Array, "height width 3"]:
    """Renders `camera` as the mean color of `sources` at each pixel's lowest-variance depth.

    The result is much closer to the ground truth than the unwarped mean of `sources` only if the
    poses and depth bounds are correct, because the ground truth is not an input.
    """
    rays = camera.rays(camera.pixels())
    max_pixel = jnp.array(sources.cameras.size[::-1]) - 1

    def evaluate_plane(depth: Array) -> tuple[Array, Array]:
        points = rays.origins + depth * rays.directions
        pixels, _ = jax.vmap(lambda source: source.project(points))(sources.cameras)
        colors = ops.grid_sample(sources.images, pixels.clip(0, max_pixel), sources.cameras.size)
        variance = colors.var(axis=0).mean(axis=-1)
        cost = jax.lax.reduce_window(
            variance, 0.0, jax.lax.add, (WINDOW_SIZE, WINDOW_SIZE), (1, 1), "SAME"
        )
        return cost, colors.mean(axis=0)

    near, far = camera.depth_range
    costs, colors = jax.lax.map(evaluate_plane, 1 / jnp.linspace(1 / near, 1 / far, PLANE_COUNT))
    return jnp.take_along_axis(colors, costs.argmin(axis=0)[None, ..., None], axis=0)[0]
