"""MVSGaussian's depth estimate: two cascaded plane sweeps in the target camera's frustum."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.models.mvsgaussian.blocks import VolumeUNet
from nerfool_jax.ops import FeatureMaps, Volume

MIN_VARIANCE = 1e-10
MIN_INTERVAL = 1e-6
ROWS_PER_CHUNK = 16


class Surface(NamedTuple):
    """One sample per target pixel."""

    estimate: Float[Array, "height width"]  # The expected depth.
    depth: Float[Array, "height width"]  # The sample's, which stays within the fine sweep.
    voxels: Float[Array, "height width 3"]  # Its fractional index in `volume`.
    volume: Volume


class DepthCascade(nn.Module):
    """A sweep over inverse depth at 1/8 resolution, then one around its estimate at 1/2."""

    coarse_planes: int
    fine_planes: int

    @nn.compact
    def __call__(self, features: list[FeatureMaps], cameras: Camera, target: Camera) -> Surface:
        """`features` are `ImageEncoder`'s maps of the source `cameras`."""
        near, far = target.depth_range
        coarse, fine = _downscale(target, 8), _downscale(target, 2)
        disparities = jnp.linspace(1 / near, 1 / far, self.coarse_planes)[:, None, None]
        costs = _sweep_planes(features[0], _downscale(cameras, 4), coarse, 1 / disparities)
        _, logits = VolumeUNet(2, name="coarse")(costs)
        mean, deviation = _resize(_regress_depth(logits, disparities), fine.size)
        bounds = (
            1 / jnp.minimum(mean + deviation, 1 / near),
            1 / jnp.maximum(mean - deviation, 1 / far),
        )

        depths = jnp.linspace(*bounds, self.fine_planes)
        costs = _sweep_planes(features[1], _downscale(cameras, 2), fine, depths)
        volume, logits = VolumeUNet(3, name="fine")(costs)
        mean, deviation, near, far = _resize(
            [*_regress_depth(logits, depths), *bounds], target.size
        )
        depth = (jnp.maximum(mean - deviation, near) + jnp.minimum(mean + deviation, far)) / 2
        plane = (depth - near) / jnp.maximum(far - near, MIN_INTERVAL) * (self.fine_planes - 1)
        x, y = jnp.unstack(target.pixels(), axis=-1)
        y_scale, x_scale = ((m - 1) / (n - 1) for m, n in zip(fine.size, target.size, strict=True))
        return Surface(mean, depth, jnp.stack([plane, y * y_scale, x * x_scale], axis=-1), volume)


def _downscale(camera: Camera, factor: int) -> Camera:
    return camera.replace(
        focal=camera.focal / factor,
        principal_point=camera.principal_point / factor,
        size=(camera.size[0] // factor, camera.size[1] // factor),
    )


def _sweep_planes(features: FeatureMaps, cameras: Camera, target: Camera, depths: Array) -> Volume:
    """Returns the views' variance and context at `depths`, which are (planes, height, width)."""

    def compute_costs(points: Array) -> Array:
        pixels, _ = jax.vmap(lambda camera: camera.project(points))(cameras)
        warped = ops.grid_sample(features, pixels, cameras.size)
        mean, mean_square = (ops.sum_over_views(x) / len(warped) for x in (warped, warped**2))
        # The released weights were trained with this context, rather than with the mean.
        costs = jnp.concatenate([mean_square - mean**2, mean**2 / len(warped)], axis=-1)
        return ops.cast_activations(costs)

    rays = target.rays(target.pixels())
    points = rays.origins + depths[..., None] * rays.directions
    costs = ops.map_rows(compute_costs, points.reshape(-1, *points.shape[2:]), ROWS_PER_CHUNK)
    return costs.reshape(*points.shape[:3], -1)


def _regress_depth(logits: Array, values: Array) -> list[Array]:
    """Returns the mean and the standard deviation of `values` under the planes' softmax."""
    logits = ops.apply_fusion_barrier(logits)
    max_logit = ops.apply_fusion_barrier(ops.max_over_views(jax.lax.stop_gradient(logits)))
    weights = jnp.exp(logits - max_logit)
    weights = ops.apply_fusion_barrier(weights / ops.sum_over_views(weights))
    mean = ops.apply_fusion_barrier(ops.sum_over_views(weights * values))
    variance = ops.sum_over_views(weights * (values - mean) ** 2)
    return [mean, jnp.sqrt(jnp.maximum(variance, MIN_VARIANCE))]


def _resize(maps: list[Array], size: tuple[int, int]) -> tuple[Array, ...]:
    """Resizes (height, width) maps bilinearly, with aligned corners."""
    x = jnp.stack(maps)
    for axis, length in enumerate(size, start=1):
        position = jnp.linspace(0, x.shape[axis] - 1, length)
        index = position.astype(jnp.int32).clip(max=x.shape[axis] - 2)
        low, high = (jnp.take(x, index + n, axis, mode="clip") for n in (0, 1))
        fraction = (position - index).reshape(-1, *[1] * (2 - axis))
        x = ops.apply_fusion_barrier(low + fraction * (high - low))
    return jnp.unstack(x)
