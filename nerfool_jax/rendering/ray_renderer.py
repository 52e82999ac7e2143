"""Renders a ray model's pixels in chunks, in memory independent of the ray count."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.models.protocol import Encoding, Model, Rendering
from nerfool_jax.runtime import sharding
from nerfool_jax.runtime.compilation import Program
from nerfool_jax.runtime.profile import get_profile, use_profile
from nerfool_jax.runtime.sharding import RAY_AXES

ProgressCallback = Callable[[int, int], None]  # (completed_count, total_count)


def render_pixels(model: Model, encoding: Encoding, camera: Camera, pixels: Array) -> Rendering:
    """Renders flat (x, y) `pixels` in a pure loop, on one device."""

    @jax.checkpoint  # The backward pass recomputes each chunk instead of storing activations.
    def render_chunk(pixels: Array) -> Rendering:
        outputs = model.render_rays(encoding, camera.rays(pixels))
        return Rendering(outputs.rgb, outputs.depth)

    chunk_size = get_profile().get_chunk_size(model.ray_cost(encoding.sources))
    if getattr(model.network, "marches_rays", False) and ops.is_marching_chunked():
        chunk_size = len(pixels)
    chunks = sharding.split_chunks(pixels, -(-len(pixels) // chunk_size))
    return sharding.merge_chunks(jax.lax.map(render_chunk, chunks), len(pixels))


def render_on_all_devices(
    model: Model,
    encoding: Encoding,
    camera: Camera,
    pixels: np.ndarray,
    progress: ProgressCallback | None,
) -> Rendering:
    """Renders fixed-size blocks, so that the program does not depend on the pixel count."""
    mesh, profile = sharding.make_ray_mesh(jax.local_device_count()), get_profile()
    chunk_size = profile.get_chunk_size(model.ray_cost(encoding.sources))
    block_size = mesh.size * profile.chunks_per_call * chunk_size
    inputs = sharding.replicate((model, encoding, camera), mesh)
    shape, pixels = pixels.shape[:-1], pixels.reshape(-1, 2)
    zeros: Any = np.zeros((*shape, 3), np.float32), np.zeros(shape, np.float32)
    image = sharding.unreplicate(Rendering(*zeros))
    for start in range(0, len(pixels), block_size):
        block_pixels = pixels.take(np.arange(start, start + block_size), axis=0, mode="clip")
        with use_profile(profile.enable_bfloat16_matmuls()) if model.bfloat16 else nullcontext():
            block = _render_block(mesh, *inputs, block_pixels)
        jax.block_until_ready(image)  # Waits for the previous block while `block` is queued.
        image = _write_block(image, sharding.unreplicate(block), start)
        if progress:
            progress(start, len(pixels))
    return jax.block_until_ready(image)


@partial(jax.jit, donate_argnames="image")
def _write_block(image: Rendering, block: Rendering, start: int) -> Rendering:
    """Writes `block` into `image` at flat pixel index `start`, dropping the padding."""

    def write_leaf(destination: Array, values: Array) -> Array:
        flat = destination.reshape(-1, *values.shape[1:])
        return (
            flat.at[start + jnp.arange(len(values))]
            .set(values, mode="drop")
            .reshape(destination.shape)
        )

    return jax.tree.map(write_leaf, image, block)


@partial(Program, static_argnames="mesh")
def _render_block(
    mesh: Mesh, model: Model, encoding: Encoding, camera: Camera, pixels: Array
) -> Rendering:
    replicated, sharded = jax.P(), jax.P(RAY_AXES)
    render = jax.shard_map(
        render_pixels,
        mesh=mesh,
        in_specs=(replicated, replicated, replicated, sharded),
        out_specs=sharded,
        check_vma=False,
    )
    with ops.allow_early_termination(True):
        block = render(model, encoding, camera, pixels)
    if mesh.is_multi_process:  # Each host needs the whole block.
        return jax.lax.with_sharding_constraint(block, jax.NamedSharding(mesh, replicated))
    return block
