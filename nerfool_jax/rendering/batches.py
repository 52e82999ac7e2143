"""A batch of target rays, and either kind of model's outputs for it, in attacks and training."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Rays
from nerfool_jax.geometry.ray_keys import RayKey
from nerfool_jax.models.protocol import Encoding, Model, RayOutputs, Rendering
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import merge_chunks, split_chunks


class RayBatch(struct.PyTreeNode):
    """A batch of rays. As a target, it is the same batch in every step.

    Attributes:
        rays: A flat batch, or (patches, height, width) for an objective on patches.
        expected: What the objective compares with; by default the clean render of `rays`.
        pixels: The rays' integer (x, y) coordinates in `camera`. An image model needs both.
        camera: The one camera that all rays come from.
    """

    rays: Rays
    expected: RayOutputs | None = None
    pixels: Float[Array, "*rays 2"] | None = None
    camera: Camera | None = None

    def sample(self, key: Array, count: int) -> RayBatch:
        return self


def prepare_view(
    model: Model, encoding: Encoding, camera: Camera | None, key: Array | None = None
) -> Encoding | Rendering:
    """Returns what all chunks of a batch share: the encoding, or an image model's whole image."""
    if not model.renders_images:
        return encoding
    if camera is None:
        raise UserError("An image model needs a target whose RayBatch has pixels and a camera.")
    return model.render_image(encoding, camera, key)


def render_chunk(
    model: Model, prepared: Encoding | Rendering, chunk: RayBatch, key: RayKey | None = None
) -> RayOutputs:
    """Returns the outputs for `chunk`, in the shape of its rays, from `prepare_view`'s result."""
    if isinstance(prepared, Rendering):
        assert chunk.pixels is not None
        return gather_pixels(prepared, chunk.pixels)
    shape = chunk.rays.origins.shape[:-1]
    if len(shape) == 1:
        return model.render_rays(prepared, chunk.rays, key)
    # A patch may exceed a chunk, so its parts are recomputed in the backward pass.
    rays = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), chunk.rays)
    ray_count = len(rays.origins)
    part_size = get_profile().get_chunk_size(model.ray_cost(prepared.sources), gradient=True)
    render = partial(model.render_rays, prepared, key=key)
    if ray_count <= 4 * part_size:
        outputs = render(rays)
    else:
        parts = split_chunks(rays, -(-ray_count // part_size))
        outputs = merge_chunks(jax.lax.map(jax.checkpoint(render), parts), ray_count)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), outputs)


def gather_pixels(image: Rendering, pixels: Float[Array, "*rays 2"]) -> RayOutputs:
    """Returns the values of `image` at integer (x, y) `pixels`."""
    x, y = jnp.unstack(pixels.astype(jnp.int32), axis=-1)
    values = jax.tree.map(lambda field: jnp.asarray(field)[y, x], image)
    return RayOutputs(values.rgb, values.depth, jnp.ones(y.shape, bool), values.thickness)
