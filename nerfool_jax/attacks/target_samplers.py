"""Target samplers: the distributions from which each attack step draws its rays."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nerfool_jax.config import AttackConfig
from nerfool_jax.config.validated import ValidatedNode, declare_field
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.geometry.trajectories import interpolate_cameras
from nerfool_jax.models.protocol import Rendering
from nerfool_jax.rendering.batches import RayBatch, gather_pixels


class Target(Protocol):
    """A distribution of rays. The target is a pytree.

    For image models and objectives on patches, it also has `sample_view(key)`, which returns a
    `OneView`.
    """

    def sample(self, key: PRNGKeyArray, count: int) -> RayBatch:
        """Returns `count` rays."""


class OneView(ValidatedNode):
    """The pixels of one camera: the view-specific attack (paper, 4.1).

    Attributes:
        camera: The target view.
        margin: The fraction of each side that is not sampled.
        clean_render: The camera's whole clean render. It becomes the pseudo ground truth and
            saves the clean pass of every step, so the objective can read only `clean.rgb`,
            `clean.depth` and `clean.rays`.
    """

    camera: Camera
    margin: float = declare_field(AttackConfig, "margin")
    clean_render: Rendering | None = None

    def sample(self, key: PRNGKeyArray, count: int) -> RayBatch:
        return self.make_batch(_sample_pixels(key, count, self.camera.size, self.margin))

    def sample_view(self, key: PRNGKeyArray) -> OneView:
        """Returns this view."""
        return self

    def sample_patches(self, key: PRNGKeyArray, count: int, side: int) -> RayBatch:
        """Returns `count` square patches of `side` pixels, whose centers are as in `sample`."""
        if side > min(self.camera.size):
            raise UserError(f"The objective's patch_size, {side}, exceeds {self.camera.size}.")
        corners = _sample_pixels(key, count, self.camera.size, self.margin) - side // 2
        corners = corners.clip(0, jnp.array(self.camera.size[::-1]) - side)
        offsets = self.camera.replace(size=(side, side)).pixels()
        return self.make_batch(corners[:, None, None] + offsets)

    def get_mask(self) -> Bool[Array, "height width"]:
        """Returns which pixels lie inside the margin."""
        corner = (jnp.array(self.camera.size) * self.margin).astype(jnp.int32)[::-1]
        pixels = self.camera.pixels()
        return ((pixels >= corner) & (pixels[::-1, ::-1] >= corner)).all(axis=-1)

    def make_batch(self, pixels: Float[Array, "*rays 2"]) -> RayBatch:
        """Returns the rays through integer (x, y) `pixels`."""
        batch = RayBatch(self.camera.rays(pixels), pixels=pixels, camera=self.camera)
        if self.clean_render is None:
            return batch
        if (shape := self.clean_render.depth.shape) != self.camera.size:
            raise UserError(
                f"clean_render has shape {shape}, but camera.size is {self.camera.size}. "
                "Render every pixel of that camera."
            )
        return batch.replace(expected=gather_pixels(self.clean_render, pixels))


class BetweenViews(ValidatedNode):
    """The pixels of novel poses, each between two of the `cameras`: NeRFool+ (paper, 5.2).

    The paper draws one pose per step. One per ray costs no more, and its gradient averages over
    all poses. Image models and objectives on patches take one per step.

    Attributes:
        cameras: A stack of at least two cameras.
        poses: Poses per step; 0 for one per ray.
        margin: The fraction of each side that is not sampled.
    """

    cameras: Camera
    poses: int = declare_field(AttackConfig, "poses")
    margin: float = declare_field(AttackConfig, "margin")

    def sample_camera(self, key: PRNGKeyArray) -> Camera:
        """Returns a random interpolation of two distinct cameras."""
        first_key, second_key, fraction_key = jax.random.split(key, 3)
        cameras = jax.tree.map(jnp.asarray, self.cameras)
        count = len(cameras.focal)
        first = jax.random.randint(first_key, (), 0, count)
        second = (first + jax.random.randint(second_key, (), 1, count)) % count
        return interpolate_cameras(
            cameras[first], cameras[second], jax.random.uniform(fraction_key)
        )

    def sample_view(self, key: PRNGKeyArray) -> OneView:
        """Returns one novel pose."""
        return OneView(self.sample_camera(key), self.margin)

    def sample(self, key: PRNGKeyArray, count: int) -> RayBatch:
        pose_key, pixel_key = jax.random.split(key)
        pose_indices = jnp.arange(count) % jnp.where(self.poses > 0, self.poses, count)
        cameras = jax.vmap(lambda n: self.sample_camera(jax.random.fold_in(pose_key, n)))(
            pose_indices
        )
        pixels = _sample_pixels(pixel_key, count, cameras.size, self.margin)
        return RayBatch(jax.vmap(Camera.rays)(cameras, pixels))


def _sample_pixels(
    key: PRNGKeyArray, count: int, size: tuple[int, int], margin: float
) -> Float[Array, "count 2"]:
    """Returns stratified (x, y) samples: one from each of `count` equal ranges of pixels."""
    corner = (jnp.array(size) * margin).astype(jnp.int32)
    height, width = jnp.array(size) - 2 * corner
    fractions = (jnp.arange(count) + jax.random.uniform(key, (count,))) / count
    index = (fractions * (height * width)).astype(jnp.int32).clip(max=height * width - 1)
    return (jnp.stack([index % width, index // width], axis=-1) + corner[::-1]).astype(jnp.float32)
