"""MVSGaussian's implementation of the model protocol, as an image model.

Liu et al., "MVSGaussian: Fast Generalizable Gaussian Splatting Reconstruction from Multi-View
Stereo", ECCV 2024.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Rays, Views
from nerfool_jax.geometry.splatting.projection import Gaussians
from nerfool_jax.geometry.splatting.rasterizer import rasterize
from nerfool_jax.models.epipolar import compare_directions
from nerfool_jax.models.field_ranges import METADATA_KEY, UNIT_INTERVAL, FieldRange
from nerfool_jax.models.mvsgaussian.blocks import ImageEncoder
from nerfool_jax.models.mvsgaussian.depth import ROWS_PER_CHUNK, DepthCascade
from nerfool_jax.models.mvsgaussian.heads import WIDTH, ColorBlender, GaussianHead
from nerfool_jax.models.protocol import Encoding, Rendering

SIZE_MULTIPLE = 32  # The coarse sweep is at 1/8, and its U-Net halves that twice.
NEAR_PLANE = 0.2  # The PyTorch code's rasterizer culls here, in the network's units.
PLANE_COUNT = {METADATA_KEY: FieldRange(2, 256)}


@dataclass(frozen=True)
class MVSGaussian:
    """Feed-forward Gaussian splatting. The defaults are those of its LLFF protocol.

    Attributes:
        coarse_planes: The first sweep's plane count. DTU's protocol has 64.
        fine_planes: The second sweep's plane count.
        splat_weight: The splatted image's weight in the output, beside the blended colors. DTU's
            protocol has 0.5, and 0 skips the Gaussians.
        near_depth: The scene is scaled so that its near depth is this, since the network predicts
            absolute sizes. The protocols have about 204 for fern, and 425 for DTU.
    """

    coarse_planes: int = field(default=16, metadata=PLANE_COUNT)
    fine_planes: int = field(default=8, metadata=PLANE_COUNT)
    splat_weight: float = field(default=0.2, metadata=UNIT_INTERVAL)
    near_depth: float = field(default=204.0, metadata={METADATA_KEY: FieldRange(is_integer=False)})

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Returns randomly initialized parameters."""
        keys, pairs = iter(jax.random.split(key, 6)), jnp.ones((2, 2))
        cameras = Camera(pairs, pairs, jnp.tile(jnp.eye(4), (2, 1, 1)), pairs, (32, 32))
        features, encoder = ImageEncoder().init_with_output(next(keys), jnp.zeros((2, 32, 32, 3)))
        variables = {
            "encoder": encoder,
            "depth": self._cascade.init(next(keys), features, cameras, cameras[0]),
        }
        # The checkpoints also hold heads at a quarter of the resolution, which nothing renders.
        for prefix, channel_count in (("", 8), ("coarse_", 32)):
            per_view = [jnp.zeros((2, 1, 1, count)) for count in (channel_count, 3, 3, 1)]
            inputs = jnp.zeros((1, 1, 8)), *per_view[:2], per_view[2:]
            variables[f"{prefix}blender"] = ColorBlender().init(next(keys), *inputs)
            inputs = jnp.zeros((4, 4, WIDTH)), jnp.zeros((4, 4, 3))
            variables[f"{prefix}gaussians"] = GaussianHead().init(next(keys), *inputs)
        return {name: collections["params"] for name, collections in variables.items()}

    def encode(self, params: Any, sources: Views) -> list[Array]:
        """Returns each view's feature maps at a quarter, half and all of the padded resolution."""
        if len(sources.images) < 2:
            raise UserError("MVSGaussian needs at least 2 source views. Raise scene.num_sources.")
        return ops.apply_module(ImageEncoder(), params["encoder"], _pad_images(sources.images))

    def render_image(
        self, params: Any, encoding: Encoding, camera: Camera, key: PRNGKeyArray | None
    ) -> Rendering:
        """Returns a weighted mean of the blended and splatted colors, and the sweeps' depth."""
        cameras = encoding.sources.cameras
        ranges = jnp.concatenate([cameras.depth_range, camera.depth_range[None]])
        near, far = ranges[:, 0].min(), ranges[:, 1].max()
        scale = self.near_depth / near
        camera = camera.replace(depth_range=jnp.stack([near, far]))
        cameras, target = _scale_and_pad(cameras, scale), _scale_and_pad(camera, scale)

        surface = ops.apply_module(
            self._cascade, params["depth"], encoding.features, cameras, target
        )
        rays = target.rays(target.pixels())
        maps = encoding.features[-1], _pad_images(encoding.sources.images)

        def blend_rows(rows: tuple[Rays, Array, Array]) -> Any:
            rays, depth, voxels = rows
            points = rays.origins + depth[..., None] * rays.directions
            pixels, _ = jax.vmap(lambda camera: camera.project(points))(cameras)
            pixels = pixels.clip(0, np.array(cameras.size[::-1]) - 1)  # Border padding.
            features, rgb = (ops.grid_sample(x, pixels, cameras.size) for x in maps)
            difference, versine = compare_directions(cameras, rays.directions, points)
            inputs = ops.interpolate(volume, jnp.unstack(voxels[None], axis=-1))[0], features, rgb
            directions = [-difference, 1 - versine[..., None]]
            return ops.apply_module(ColorBlender(), params["blender"], *inputs, directions)

        volume = surface.volume[None]
        thickness, features, rgb = ops.map_rows(
            blend_rows, (rays, surface.depth, surface.voxels), ROWS_PER_CHUNK
        )
        if self.splat_weight:
            outputs = ops.apply_module(GaussianHead(), params["gaussians"], features, rgb)
            alpha = -jnp.expm1(-thickness)
            means = rays.origins + alpha * surface.depth[..., None] * rays.directions
            rgb += self.splat_weight * (splat_pixels(target, means, *outputs) - rgb)
        height, width = camera.size
        padded = Rendering(rgb, surface.estimate / scale, thickness[..., 0])
        return jax.tree.map(lambda x: x[:height, :width], padded)

    @property
    def _cascade(self) -> DepthCascade:
        return DepthCascade(self.coarse_planes, self.fine_planes)


def splat_pixels(camera: Camera, *fields: Float[Array, "height width _channels"]) -> Array:
    """Rasterizes one Gaussian per pixel, from its mean, scales, opacity and color."""
    means, scales, opacities, colors = (x.reshape(-1, x.shape[-1]) for x in fields)
    rotations = jnp.ones((len(means), 4))  # The released network predicts none.
    gaussians = Gaussians(means, scales, rotations, opacities[:, 0], colors)
    return rasterize(gaussians, camera, NEAR_PLANE).rgb


def _pad_images(images: Float[Array, "views height width 3"]) -> Array:
    margins = [(0, -side % SIZE_MULTIPLE) for side in images.shape[1:3]]
    return jnp.pad(images, [(0, 0), *margins, (0, 0)], "edge")


def _scale_and_pad(camera: Camera, scale: Array) -> Camera:
    """Returns `camera` in a world that is `scale` times larger, with the padded image size."""
    height, width = (side + -side % SIZE_MULTIPLE for side in camera.size)
    return camera.replace(
        camera_to_world=jnp.asarray(camera.camera_to_world).at[..., :3, 3].multiply(scale),
        depth_range=camera.depth_range * scale,
        size=(height, width),
    )
