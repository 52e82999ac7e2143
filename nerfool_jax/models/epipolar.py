"""Epipolar sampling: gathers source view colors and features at the samples along rays."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera, Rays, Views


class Observations(struct.PyTreeNode):
    """The colors, features and viewing directions of each source view at each ray sample."""

    rgb: Float[Array, "views rays samples 3"]
    features: Float[Array, "views rays samples channels"]
    seen: Bool[Array, "views rays samples"]  # Whether the sample is in the view's frustum.
    # These compare the unit vectors from the sample to the target and to the source camera.
    ray_direction_difference: Float[Array, "views rays samples 3"]  # Normalized.
    versine: Float[Array, "views rays samples"]  # 1 - cos(angle), accurate at small angles

    @property
    def direction_features(self) -> tuple[Array, Array]:
        """The networks' four directional inputs: the direction difference and cos(angle)."""
        return self.ray_direction_difference, 1 - self.versine[..., None]


def observe(
    sources: Views,
    feature_maps: Float[Array, "views map_height map_width channels"],
    rays: Rays,
    depths: Float[Array, "rays samples"],
) -> Observations:
    """Projects the ray samples into each source view and samples it bilinearly.

    Args:
        sources: The source images and cameras.
        feature_maps: One map per view, at any resolution. Its corner pixels align with the
            image's, as with PyTorch's `align_corners=True`.
        rays: A flat batch of target rays.
        depths: The sample depths along `rays`, in scene units.
    """
    points = rays.points(depths)
    pixels, seen = jax.vmap(lambda camera: camera.project(points))(sources.cameras)
    ray_direction_difference, versine = compare_directions(
        sources.cameras, rays.directions[:, None], points
    )
    return Observations(
        rgb=ops.grid_sample(sources.images, pixels, sources.cameras.size),
        features=ops.grid_sample(feature_maps, pixels, sources.cameras.size),
        seen=ops.apply_fusion_barrier(seen),
        ray_direction_difference=ray_direction_difference,
        versine=versine,
    )


def compare_directions(
    cameras: Camera, directions: Array, points: Float[Array, "rows columns 3"]
) -> tuple[Float[Array, "views rows columns 3"], Float[Array, "views rows columns"]]:
    """Returns `Observations`' last two fields, for `points` on rays with those `directions`."""
    to_target, _ = _normalize_vectors(-directions)
    to_source, _ = _normalize_vectors(cameras.position[:, None, None] - points)
    difference, chord = _normalize_vectors(to_target - to_source)
    return ops.apply_fusion_barrier(difference), ops.apply_fusion_barrier(chord**2 / 2)


def _normalize_vectors(
    vectors: Float[Array, "*n 3"],
) -> tuple[Float[Array, "*n 3"], Float[Array, "*n"]]:
    """Returns unit vectors and norms. Clamping keeps both, and their gradients, finite at 0."""
    x, y, z = jnp.unstack(vectors, axis=-1)
    norm = jnp.sqrt(jnp.maximum(x * x + y * y + z * z, 1e-12))
    return vectors / norm[..., None], norm
