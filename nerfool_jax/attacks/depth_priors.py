"""Depth priors for the depth objective: given depth maps, or a monocular model's estimates."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from nerfool_jax.geometry.cameras import Camera, Rays
from nerfool_jax.models.protocol import Encoding, Model
from nerfool_jax.rendering.api import render_view

ALIGNMENT_SIDE, ESTIMATION_SIDE = 48, 256  # Longest sides of the clean renders, in pixels.

Estimator = Callable[[np.ndarray], np.ndarray]  # An image's inverse depth, up to scale and shift.


class DepthMaps(struct.PyTreeNode):
    """One depth map per camera, in scene units. A value that is not positive is unknown."""

    cameras: Camera
    depths: Float[Array, "cameras rows columns"]

    @classmethod
    def scaled_to(
        cls, model: Model, clean: Encoding, cameras: Camera, depths: Sequence[np.ndarray]
    ) -> DepthMaps:
        """Rescales `depths` to scene units by the median ratio of rendered to given depth.

        Args:
            model: Renders the clean depth.
            clean: The encoding of the clean sources.
            cameras: A stack with one camera per map.
            depths: (rows, columns) arrays that share one shape and unit.
        """
        maps, ratios = np.nan_to_num(np.stack(depths), posinf=0).astype(np.float32), []
        for index, depth in enumerate(maps):
            camera = cameras[index]
            pixels = _make_pixel_grid(camera, ALIGNMENT_SIDE)
            prior_depth, _ = camera.sample_image_at_points(
                jnp.asarray(depth),
                camera.rays(pixels).get_surface_points(jnp.ones(pixels.shape[:-1])),
            )
            rendered = render_view(model, clean, camera, pixels).depth
            ratios.append(np.asarray(rendered / prior_depth)[prior_depth > 0])
        valid_ratios = np.concatenate(ratios)
        return cls(
            cameras, jnp.asarray(maps * (np.median(valid_ratios) if valid_ratios.size else 0))
        )

    @classmethod
    def estimated(
        cls, model: Model, clean: Encoding, cameras: Camera, estimate: Estimator
    ) -> DepthMaps:
        """Estimates depth from clean renders, fitted in scale and shift to their inverse depth.

        Args:
            model: Renders the clean views.
            clean: The encoding of the clean sources.
            cameras: A stack of the cameras to estimate depth for.
            estimate: From a (height, width, 3) image in [0, 1] to its relative inverse depth.
        """
        maps = []
        for index in range(len(cameras.focal)):
            camera = cameras[index]
            render = jax.device_get(
                render_view(model, clean, camera, _make_pixel_grid(camera, ESTIMATION_SIDE))
            )
            near, far = np.asarray(camera.depth_range)
            prediction, inverse_depth = estimate(render.rgb), 1 / render.depth.clip(near, far)
            terms = np.stack([prediction, np.ones_like(prediction)], axis=-1).astype(float)
            coefficients, *_ = np.linalg.lstsq(terms.reshape(-1, 2), inverse_depth.ravel())
            maps.append(1 / (terms @ coefficients).clip(1 / far, 1 / near))
        return cls(cameras, jnp.asarray(np.stack(maps), jnp.float32))

    def sample_depth_along(self, rays: Rays, clean: Float[Array, " rays"]) -> Float[Array, " rays"]:
        """Returns the `clean` depth, rescaled by the nearest map that sees its surface point.

        For a ray from a map's camera, this is the map's value.
        """
        points = rays.get_surface_points(clean)

        def sample_map(camera: Camera, depths: Array) -> tuple[Array, Array]:
            depth, is_visible = camera.sample_image_at_points(depths, points)
            distance = ((rays.origins - camera.position) ** 2).sum(axis=-1)
            ratio = depth / camera.world_to_camera(points)[:, 2]
            return ratio, jnp.where(is_visible & (depth > 0), distance, jnp.inf)

        all_ratios, distances = jax.vmap(sample_map)(self.cameras, self.depths)
        ratio = jnp.take_along_axis(all_ratios, distances.argmin(axis=0)[None], axis=0)[0]
        is_known = jnp.isfinite(distances.min(axis=0))
        return jnp.where(is_known, ratio * clean.clip(*rays.depth_range.T), clean)


def _make_pixel_grid(camera: Camera, side: int) -> Float[Array, "rows columns 2"]:
    """Returns the pixel centers of the camera's image, downscaled to at most `side` pixels."""
    size = np.array(camera.size)
    rows, columns = np.ceil(size * min(1, side / size.max())).astype(int).tolist()
    downscaled = camera.replace(size=(rows, columns))
    return (downscaled.pixels() + 0.5) * (size[::-1] / [columns, rows]) - 0.5
