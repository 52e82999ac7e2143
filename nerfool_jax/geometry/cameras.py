"""Pinhole cameras, rays and posed images.

Conventions: OpenCV axes (x right, y down, z forward), camera-to-world poses, and (x, y) pixel
coordinates with pixel centers at integers. Positions and depths are in scene units.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from nerfool_jax.notebook import encode_png, summarize_fields


def transform_vectors(
    matrix: Float[Array, "3 3"], vectors: Float[Array, "*n 3"]
) -> Float[Array, "*n 3"]:
    """Returns `matrix @ vector` without a matmul, whose TF32 or bfloat16 error can be pixels."""
    x, y, z = jnp.unstack(vectors, axis=-1)
    return jnp.stack([row[0] * x + row[1] * y + row[2] * z for row in matrix], axis=-1)


class Rays(struct.PyTreeNode):
    """A batch of rays. `directions` have camera-space z = 1, so the ray parameter is z-depth."""

    origins: Float[Array, "*rays 3"]
    directions: Float[Array, "*rays 3"]
    depth_range: Float[Array, "*rays 2"]

    def points(self, depths: Float[Array, "*rays samples"]) -> Float[Array, "*rays samples 3"]:
        """Returns the world-space points at `depths` along each ray."""
        return self.origins[..., None, :] + depths[..., None] * self.directions[..., None, :]

    def get_surface_points(self, depth: Float[Array, "*rays"]) -> Float[Array, "*rays 3"]:
        """Returns the world-space point at each ray's rendered `depth`.

        `depth` is clipped to `depth_range`, because an empty ray renders a depth near zero.
        """
        clipped_depth = depth.clip(*jnp.unstack(self.depth_range, axis=-1))
        return self.points(clipped_depth[..., None])[..., 0, :]


class Camera(struct.PyTreeNode):
    """A pinhole camera, or a batch of cameras with one image size.

    The methods take a single camera; use `jax.vmap` for a batch.
    """

    focal: Float[Array, "*cameras 2"]  # (fx, fy), in pixels
    principal_point: Float[Array, "*cameras 2"]  # (cx, cy), in pixels
    camera_to_world: Float[Array, "*cameras 4 4"]
    depth_range: Float[Array, "*cameras 2"]  # (near, far) scene bounds
    size: tuple[int, int] = struct.field(pytree_node=False)  # (height, width)

    def __getitem__(self, index: int | slice | np.ndarray | Int[Array, "..."]) -> Camera:
        return jax.tree.map(lambda field: field[index], self)

    @property
    def position(self) -> Float[Array, "*cameras 3"]:
        """The camera center in world coordinates."""
        return self.camera_to_world[..., :3, 3]

    def pixels(self) -> Float[Array, "height width 2"]:
        """Returns the (x, y) coordinates of every pixel center."""
        height, width = self.size
        grid = jnp.meshgrid(jnp.arange(width), jnp.arange(height))
        return jnp.stack(grid, axis=-1).astype(jnp.float32)

    def rays(self, pixels: Float[Array, "*rays 2"]) -> Rays:
        """Returns the world-space rays through the (x, y) coordinates `pixels`."""
        slopes = (pixels - self.principal_point) / self.focal
        camera_directions = jnp.concatenate([slopes, jnp.ones_like(slopes[..., :1])], axis=-1)
        directions = transform_vectors(self.camera_to_world[:3, :3], camera_directions)
        return Rays(
            origins=jnp.broadcast_to(self.position, directions.shape),
            directions=directions,
            depth_range=jnp.broadcast_to(self.depth_range, pixels.shape),
        )

    def world_to_camera(self, points: Float[Array, "*points 3"]) -> Float[Array, "*points 3"]:
        """Transforms world-space `points` to camera space."""
        return transform_vectors(self.camera_to_world[:3, :3].T, points - self.position)

    def project(
        self, points: Float[Array, "*points 3"]
    ) -> tuple[Float[Array, "*points 2"], Bool[Array, "*points"]]:
        """Returns the (x, y) pixel coordinates of world-space `points`, and an in-frustum mask."""
        right, down, depth = jnp.unstack(self.world_to_camera(points), axis=-1)
        # Points on or behind the camera plane get finite coordinates far outside the image.
        x, y = (
            ((offset * self.focal[i] + depth * self.principal_point[i]) / depth.clip(1e-8)).clip(
                -1e6, 1e6
            )
            for i, offset in enumerate((right, down))
        )
        height, width = self.size
        in_frustum = (depth > 0) & (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
        return jnp.stack([x, y], axis=-1), in_frustum

    def sample_image_at_points(
        self, image: Float[Array, "rows columns ..."], points: Float[Array, "*points 3"]
    ) -> tuple[Array, Bool[Array, "*points"]]:
        """Samples `image` at the projections of `points`, with nearest-neighbor interpolation.

        Args:
            image: Covers this camera's field of view, at any resolution.
            points: World-space points.

        Returns:
            The samples, with shape (*points, ...), and a mask of the points inside the frustum.
        """
        pixels, _ = self.project(points)
        normalized_coordinates = (pixels[..., ::-1] + 0.5) / np.array(self.size)
        indices = (normalized_coordinates * np.array(image.shape[:2])).astype(jnp.int32)
        in_frustum = ((normalized_coordinates >= 0) & (normalized_coordinates < 1)).all(axis=-1) & (
            self.world_to_camera(points)[..., 2] > 0
        )
        return image.at[*jnp.unstack(indices.clip(0), axis=-1)].get(mode="clip"), in_frustum


class Views(struct.PyTreeNode):
    """Posed images: RGB values in [0, 1], and one camera per image."""

    images: Float[Array, "views height width 3"]
    cameras: Camera

    __repr__ = summarize_fields

    def _repr_png_(self) -> bytes | None:
        return encode_png([self.images])
