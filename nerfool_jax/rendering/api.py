"""`encode` and `render_view`, for ray models and image models alike."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.models.protocol import Encoding, Model, Rendering, choose_encoder_size
from nerfool_jax.rendering.image_renderer import render_image_pixels, run_image_program
from nerfool_jax.rendering.ray_renderer import (
    ProgressCallback,
    render_on_all_devices,
    render_pixels,
)
from nerfool_jax.runtime import sharding
from nerfool_jax.runtime.compilation import Program
from nerfool_jax.runtime.sharding import ENCODER_AXIS, is_traced


def encode(model: Model, sources: Views) -> Encoding:
    """Encodes `sources` with `model`, for reuse in `render_view` and `run_attack`.

    Outside a JAX transformation, the work is sharded over local devices if the model supports it.
    """
    if is_traced(model, sources):
        return model.encode(sources)
    model.get_capabilities(sources)  # Validates a wrapped model.
    mesh = _make_encoder_mesh(model, sources)
    inputs = sharding.replicate((model, sources), mesh)
    features = ops.retry_on_overflow(partial(_encode_on_mesh, mesh, *inputs))
    return sharding.unreplicate(Encoding(features, sources))


def check_sources(model: Model, sources: Views) -> None:
    """Raises any error that `model` raises for `sources`. `encode` reuses the trace."""
    model.get_capabilities(sources)  # Validates a wrapped model.
    trace_encoder(model, sources)


def trace_encoder(model: Model, sources: Views) -> jax.stages.Traced:
    """Returns the traced program that `encode` runs for `model` and `sources`."""
    mesh = _make_encoder_mesh(model, sources)
    return _encode_on_mesh.jitted.trace(mesh, *sharding.replicate((model, sources), mesh))


def _make_encoder_mesh(model: Model, sources: Views) -> Mesh:
    size = choose_encoder_size([model], len(sources.images), jax.local_device_count())
    return sharding.make_mesh(size, size)


@partial(Program, static_argnames="mesh")
def _encode_on_mesh(mesh: Mesh, model: Model, sources: Views) -> Any:
    if not model.shards_views:
        encode_all_views = partial(Model.encode, axis_name=ENCODER_AXIS)
        return sharding.map_replicated(encode_all_views, mesh)(model, sources).features
    sharded = jax.P(ENCODER_AXIS)
    encode_views = jax.shard_map(
        Model.encode, mesh=mesh, in_specs=(jax.P(), sharded), out_specs=sharded, check_vma=False
    )
    features = encode_views(model, sharding.pad_to_multiple(sources, mesh.size)).features
    return jax.tree.map(lambda x: x[: len(sources.images)], features)


def render_view(
    model: Model,
    sources: Views | Encoding,
    camera: Camera,
    pixels: Float[Array, "*pixels 2"] | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> Rendering:
    """Renders a novel view.

    A direct call uses all local devices. Under `jit`, `vmap` or `grad`, it is a pure loop over
    chunks of rays. An image model renders the whole image on one device, whatever `pixels` is.

    Args:
        model: The network and its weights.
        sources: The source views, or the result of `encode` if several renders share them.
        camera: The target camera.
        pixels: The (x, y) pixel coordinates to render. Defaults to the full image.
        progress: Called after each block with the completed and total ray counts.

    Returns:
        Colors and depths with the leading shape of `pixels`, by default (height, width).
    """
    encoding = sources if isinstance(sources, Encoding) else encode(model, sources)
    pixels = camera.pixels() if pixels is None else pixels
    is_transformed = is_traced(model, encoding, camera, pixels)
    if model.renders_images:
        if is_transformed:
            return render_image_pixels(model, encoding, camera, pixels)
        return ops.retry_on_overflow(partial(run_image_program, model, encoding, camera, pixels))
    if not is_transformed:
        inputs = model, encoding, camera, np.asarray(pixels), progress
        return ops.retry_on_overflow(partial(render_on_all_devices, *inputs))
    result = render_pixels(model, encoding, camera, pixels.reshape(-1, 2))
    return jax.tree.map(lambda x: x.reshape(*pixels.shape[:-1], *x.shape[1:]), result)
