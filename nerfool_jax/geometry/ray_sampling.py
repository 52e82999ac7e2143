"""Sample depths along rays, in scene units. Sampling is deterministic if `key` is None."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax.geometry.ray_keys import RayKey, sample_uniform


def sample_depth(
    depth_range: Float[Array, "rays 2"], count: int, key: RayKey | None = None
) -> Float[Array, "rays samples"]:
    """Returns `count` evenly spaced depths in (near, far). `key` enables stratified sampling."""
    return _jitter_depths(jnp.linspace(depth_range[:, 0], depth_range[:, 1], count, axis=-1), key)


def sample_inverse_depth(
    depth_range: Float[Array, "rays 2"], count: int, key: RayKey | None = None
) -> Float[Array, "rays samples"]:
    """Returns `count` depths per ray that are evenly spaced in inverse depth.

    Args:
        depth_range: Each ray's (near, far) bounds, which are the first and last sample.
        count: The number of samples per ray.
        key: If given, each depth is jittered within its interval (stratified sampling).
    """
    inverse_near, inverse_far = 1 / depth_range[:, :1], 1 / depth_range[:, 1:]
    return _jitter_depths(
        1 / (inverse_near + jnp.arange(count) * ((inverse_far - inverse_near) / (count - 1))), key
    )


def sample_hierarchical(
    depths: Float[Array, "rays samples"],
    weights: Float[Array, "rays samples"],
    count: int,
    key: RayKey | None = None,
) -> Float[Array, "rays more_samples"]:
    """Importance-samples `count` more depths. No gradient flows through the result.

    Args:
        depths: The coarse pass's depths, in ascending order.
        weights: The coarse pass's compositing weights, which define a piecewise-constant PDF.
        count: The number of additional samples per ray.
        key: If given, the quantiles are random instead of evenly spaced.

    Returns:
        `depths` and the additional depths, sorted, with shape (rays, samples + count).
    """
    depths, weights = jax.lax.stop_gradient((depths, weights))
    if key is None:
        quantiles = jnp.broadcast_to(jnp.linspace(0, 1, count), (len(depths), count))
    else:
        quantiles = sample_uniform(key, len(depths), count)
    # Far to near, so that inverse depth increases. The two outermost samples have no bin.
    edges, mass = _compute_midpoints(1 / depths)[:, ::-1], weights[:, -2:0:-1] + 1e-5
    fine_depths = 1 / _invert_cdf(edges, mass, quantiles)
    return jnp.sort(jnp.concatenate([depths, fine_depths], axis=-1), axis=-1, stable=False)


def _jitter_depths(depths: Array, key: RayKey | None) -> Array:
    if key is None:
        return depths
    edges = jnp.concatenate([depths[:, :1], _compute_midpoints(depths), depths[:, -1:]], axis=-1)
    return edges[:, :-1] + jnp.diff(edges) * sample_uniform(key, *depths.shape)


def _compute_midpoints(values: Array) -> Array:
    return (values[:, 1:] + values[:, :-1]) / 2


def _invert_cdf(edges: Array, mass: Array, quantiles: Array) -> Array:
    """Evaluates the inverse CDF of the histogram with `mass` between consecutive `edges`."""
    cdf = jnp.pad(jnp.cumsum(mass / mass.sum(-1, keepdims=True), axis=-1), ((0, 0), (1, 0)))
    bin_indices = (cdf[:, 1:-1, None] <= quantiles[:, None, :]).sum(axis=1)

    def gather_bin_bounds(values: Array) -> tuple[Array, Array]:
        take = partial(jnp.take_along_axis, values, axis=-1, mode="promise_in_bounds")
        return take(bin_indices), take(bin_indices + 1)

    (cdf_low, cdf_high), (low, high) = gather_bin_bounds(cdf), gather_bin_bounds(edges)
    bin_mass = cdf_high - cdf_low
    return low + (high - low) * (quantiles - cdf_low) / jnp.where(bin_mass < 1e-5, 1, bin_mass)
