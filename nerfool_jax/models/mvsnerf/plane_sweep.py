"""The plane-sweep cost volume: feature variance across views in the reference frustum."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera, Rays
from nerfool_jax.models.mvsnerf.blocks import InPlaceABN
from nerfool_jax.runtime.sharding import AxisName, exchange_halo, get_local_shard

FEATURE_STRIDE = 4  # Image pixels per feature map pixel.
VOLUME_CHANNELS = 8


def get_sweep_range(cameras: Camera) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the (near, far) depths that enclose the depth ranges of all `cameras`."""
    return cameras.depth_range[:, 0].min(), cameras.depth_range[:, 1].max()


class PlaneSweep(nn.Module):
    """Computes the cost volume, fused with the U-Net's first layer.

    At 960x640, the 41-channel volume would take 1.3 GB, and its gradient several times that. So
    the layer's three depth taps are applied per plane, and the backward pass recomputes each plane.
    """

    planes: int
    pad: int  # Feature map pixels of padding on each side of the reference view.
    axis_name: AxisName  # The mesh axis over which the planes are sharded.

    @nn.compact
    def __call__(
        self,
        colors: Float[Array, "views h w 3"],
        features: Float[Array, "views h w channels"],
        cameras: Camera,
    ) -> Float[Array, "shard padded_h padded_w 8"]:
        views, height, width, channels = features.shape
        features = features.astype(jnp.float32)  # For the variance and gradient accumulation.
        kernel = self.param(
            "kernel", nn.initializers.he_normal(), (3, 3, 3, 3 * views + channels, VOLUME_CHANNELS)
        )
        taps = jnp.concatenate(list(kernel), axis=-1)
        feature_cameras = cameras.replace(
            focal=cameras.focal / FEATURE_STRIDE,
            principal_point=cameras.principal_point / FEATURE_STRIDE,
            size=(height, width),
        )
        padded_camera = feature_cameras[0].replace(
            size=(height + 2 * self.pad, width + 2 * self.pad)
        )
        rays = padded_camera.rays(padded_camera.pixels() - self.pad)
        padding = ((self.pad, self.pad), (self.pad, self.pad), (0, 0))
        reference_colors = jnp.pad(colors[0], padding)
        reference_features = jnp.pad(features[0], padding)
        source_colors, source_features = colors[1:], features[1:]

        def compute_costs(depth: Array, rows: tuple[Rays, Array, Array]) -> Array:
            rays, reference_colors, reference_features = rows
            points = rays.origins + depth * rays.directions
            pixels, mask = jax.vmap(lambda camera: camera.project(points))(feature_cameras[1:])
            warped = ops.grid_sample(source_features, pixels, feature_cameras.size)
            # Out-of-frustum views are not counted, but their zero-padded border samples are summed.
            view_count = 1 + ops.sum_over_views(mask.astype(jnp.float32))[..., None]
            mean = (reference_features + ops.sum_over_views(warped)) / view_count
            mean_square = (reference_features**2 + ops.sum_over_views(warped**2)) / view_count
            warped_colors = jnp.unstack(
                ops.grid_sample(source_colors, pixels, feature_cameras.size)
            )
            return jnp.concatenate([reference_colors, *warped_colors, mean_square - mean**2], -1)

        @jax.checkpoint
        def sweep_plane(depth: Array) -> list[Array]:
            rows = rays, reference_colors, reference_features
            costs = ops.map_rows(partial(compute_costs, depth), rows)
            return jnp.split(ops.conv2d(costs[None], taps, padding="zeros")[0], 3, axis=-1)

        depths = get_local_shard(
            jnp.linspace(*get_sweep_range(cameras), self.planes), self.axis_name
        )
        to_next, to_same, to_previous = ops.map_slices(sweep_plane, depths)
        previous_halo, _ = exchange_halo(to_next, self.axis_name)
        _, next_halo = exchange_halo(to_previous, self.axis_name)
        x = jnp.concatenate([previous_halo, to_next[:-1]]) + to_same
        x += jnp.concatenate([to_previous[1:], next_halo])
        return InPlaceABN(self.axis_name, name="norm")(x)
