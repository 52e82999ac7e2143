"""MVSNeRF's implementation of the model protocol: a neural encoding volume and an MLP.

Chen et al., "MVSNeRF: Fast Generalizable Radiance Field Reconstruction from Multi-View Stereo",
ICCV 2021. The volume lies in the frustum of the first source view, the reference view.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Rays, Views, transform_vectors
from nerfool_jax.geometry.ray_keys import RayKey
from nerfool_jax.geometry.ray_sampling import sample_depth
from nerfool_jax.geometry.volume_rendering import composite
from nerfool_jax.models.field_ranges import LAYER_COUNT, NON_NEGATIVE
from nerfool_jax.models.mvsnerf.blocks import VOLUME_STRIDE, FeatureNet, VolumeUNet
from nerfool_jax.models.mvsnerf.mlp import RadianceMLP
from nerfool_jax.models.mvsnerf.plane_sweep import (
    FEATURE_STRIDE,
    VOLUME_CHANNELS,
    PlaneSweep,
    get_sweep_range,
)
from nerfool_jax.models.protocol import Encoding, RayOutputs, Samples
from nerfool_jax.models.resampling import rescale_density
from nerfool_jax.runtime.sharding import AxisName, gather_shards

SOURCE_VIEW_COUNT = 3
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class VolumeEncoder(nn.Module):
    """Maps three source views to the neural encoding volume."""

    planes: int
    pad: int
    axis_name: AxisName = None

    @nn.compact
    def __call__(self, sources: Views) -> Float[Array, "1 planes padded_h padded_w 8"]:
        images = (sources.images - IMAGENET_MEAN) / IMAGENET_STD
        features = FeatureNet(name="features")(images)
        sweep = PlaneSweep(self.planes, self.pad, self.axis_name, name="sweep")
        costs = sweep(_downsample_images(images), features, sources.cameras)
        volume = VolumeUNet(self.axis_name, name="unet")(costs)
        # Has the shape that `ops.interpolate` reads, so that gradients accumulate in place.
        return gather_shards(volume, self.axis_name, self.planes)[None]


@dataclass(frozen=True)
class MVSNeRF:
    """A radiance field conditioned on a plane-sweep cost volume.

    Attributes:
        depth: The MLP's layer count.
        width: The MLP's hidden width.
        samples: Samples per ray.
        planes: The number of depth planes in the cost volume.
        pad: The volume's padding on each side, in feature map pixels. None selects 24 at
            960x640, scaled with the image size.
    """

    takes_key_per_ray: ClassVar[bool] = True
    marches_rays: ClassVar[bool] = True  # It calls `ops.march_rays`.

    depth: int = field(default=6, metadata=LAYER_COUNT)
    width: int = 128
    samples: int = 128
    planes: int = 128
    pad: int | None = field(default=None, metadata=NON_NEGATIVE)

    @property
    def ray_cost(self) -> float:
        """The memory cost of one ray, relative to IBRNet's."""
        return 0.5 * (self.samples / MVSNeRF.samples) * (self.width / MVSNeRF.width)

    @property
    def encoding_parts(self) -> int:
        """The maximum shard count. Each shard's plane count must be a multiple of the stride."""
        return 1 if self.planes % VOLUME_STRIDE else self.planes // VOLUME_STRIDE

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Returns randomly initialized parameters."""
        encoder_key, field_key = jax.random.split(key)
        pairs, poses = (
            jnp.ones((SOURCE_VIEW_COUNT, 2)),
            jnp.tile(jnp.eye(4), (SOURCE_VIEW_COUNT, 1, 1)),
        )
        dummy_sources = Views(
            jnp.zeros((SOURCE_VIEW_COUNT, 32, 32, 3)), Camera(pairs, pairs, poses, pairs, (32, 32))
        )
        inputs = (
            jnp.zeros((1, 1, 3)),
            jnp.zeros((1, 1, VOLUME_CHANNELS + 4 * SOURCE_VIEW_COUNT)),
            jnp.zeros((1, 3)),
        )
        return {
            "encoder": VolumeEncoder(self.planes, 0).init(encoder_key, dummy_sources)["params"],
            "field": RadianceMLP(self.depth, self.width).init(field_key, *inputs)["params"],
        }

    def resample(self, params: Any, samples: int) -> tuple[MVSNeRF, Any]:
        """Returns the network and parameters that render the same field with `samples`."""
        density = rescale_density(params["field"]["density"], self.samples, samples)
        return replace(self, samples=samples), params | {
            "field": params["field"] | {"density": density}
        }

    def encode(self, params: Any, sources: Views, axis_name: AxisName = None) -> Any:
        """Returns the encoding volume. The planes are sharded over `axis_name`, if given."""
        if len(sources.images) != SOURCE_VIEW_COUNT:
            raise UserError(
                f"MVSNeRF takes exactly {SOURCE_VIEW_COUNT} source views, "
                f"not {len(sources.images)}. "
                f"Set scene.num_sources={SOURCE_VIEW_COUNT}, as configs/llff_mvsnerf.py does."
            )
        encoder = VolumeEncoder(self.planes, self._get_padding(sources.cameras), axis_name)
        return ops.apply_module(encoder, params["encoder"], sources)

    def render_rays(
        self, params: Any, encoding: Encoding, rays: Rays, key: RayKey | None
    ) -> RayOutputs:
        """Volume-renders a flat batch of `rays`. `key` enables stratified sampling."""
        depths = sample_depth(rays.depth_range, self.samples, key)
        thickness, rgb = ops.march_rays(partial(self._query_field, params, encoding), rays, depths)
        color, depth, weights = composite(thickness, rgb, depths)
        valid, samples = jnp.ones(len(depth), bool), Samples(depths, weights, rgb)
        return RayOutputs(color, depth, valid, thickness.sum(axis=1), samples=samples)

    def sample_colors(self, params: Any, encoding: Encoding, rays: Rays, depths: Array) -> Array:
        """Returns the colors (rays, samples, 3) at `depths` (rays, samples)."""
        return self._query_field(params, encoding, rays, depths)[1]

    def _query_field(self, params: Any, encoding: Encoding, rays: Rays, depths: Array) -> Any:
        """Returns the optical thickness and the color at `depths`."""
        images, cameras = encoding.sources.images, encoding.sources.cameras
        points = rays.points(depths)
        pixels, masks = jax.vmap(lambda camera: camera.project(points))(cameras)

        # Normalized volume coordinates, in [0, 1] along (x, y, depth).
        (near, far), pad = get_sweep_range(cameras), self._get_padding(cameras)
        size = np.array(cameras.size[::-1], np.float32)
        extent = size / FEATURE_STRIDE + 2 * pad
        x, y = (
            (pixels[0, ..., i] / (size[i] - 1) * size[i] / FEATURE_STRIDE + pad) / extent[i]
            for i in (0, 1)
        )
        z = (cameras[0].world_to_camera(points)[..., 2] - near) / (far - near)
        voxel_coordinates = [z * (self.planes - 1), y * (extent[1] - 1), x * (extent[0] - 1)]
        features = [
            ops.interpolate(encoding.features, [axis[None] for axis in voxel_coordinates])[0]
        ]

        colors = ops.grid_sample(images, pixels.clip(0, size - 1), cameras.size)  # Border padding.
        for color, mask in zip(jnp.unstack(colors), masks, strict=True):
            features += [color, mask[..., None]]
        directions = rays.directions / jnp.linalg.norm(rays.directions, axis=-1, keepdims=True)
        return ops.apply_module(
            RadianceMLP(self.depth, self.width),
            params["field"],
            jnp.stack([x, y, z], axis=-1),
            jnp.concatenate(features, axis=-1),
            transform_vectors(cameras.camera_to_world[0, :3, :3].T, directions),
        )

    def _get_padding(self, cameras: Camera) -> int:
        return round(24 * max(cameras.size) / 960) if self.pad is None else self.pad


def _downsample_images(images: Float[Array, "views height width 3"]) -> Float[Array, "views h w 3"]:
    """Downsamples `images` by `FEATURE_STRIDE`, bilinearly and without anti-aliasing."""
    views, height, width, _ = images.shape
    images = jnp.pad(
        images,
        ((0, 0), (0, -height % FEATURE_STRIDE), (0, -width % FEATURE_STRIDE), (0, 0)),
        "edge",
    )
    blocks = images.reshape(
        views, -1, FEATURE_STRIDE, images.shape[2] // FEATURE_STRIDE, FEATURE_STRIDE, 3
    )
    return blocks[:, :, 1:3, :, 1:3].mean(axis=(2, 4))
