"""Early ray termination: each segment of samples is queried only for the rays that reach it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import ray_marching
from nerfool_jax.ops.ray_marching import (
    MIN_TRANSMITTANCE,
    Depths,
    Field,
    FieldValues,
    allow_early_termination,
)

SEGMENT_LENGTH = 8  # In samples.
RAYS_PER_QUERY = 64  # With the segment's samples, a layer's activations fit the cache.
MAX_THICKNESS = -math.log(MIN_TRANSMITTANCE)


@ray_marching.march_rays.register("cpu")
def march_rays(query_field: Field, rays: Any, depths: Depths) -> FieldValues:
    if not allow_early_termination.value:
        return query_field(rays, depths)
    ray_count, sample_count = depths.shape
    query_size = min(RAYS_PER_QUERY, ray_count)
    padded = jnp.pad(depths, ((0, 0), (0, -sample_count % SEGMENT_LENGTH)), "edge")

    def query_segment(total: Array, segment: Array) -> tuple[Array, FieldValues]:
        is_active = total < MAX_THICKNESS  # A NaN ends its ray, and stays in it.
        capacity = ray_count + -ray_count % query_size
        active = jnp.flatnonzero(is_active, size=capacity, fill_value=ray_count)

        def query_rays(index: Array, outputs: FieldValues) -> FieldValues:
            indices = active.reshape(-1, query_size)[index]
            inputs = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), (rays, segment))
            return jax.tree.map(
                lambda x, values: x.at[indices].set(values, mode="drop"),
                outputs,
                query_field(*inputs),
            )

        outputs = jnp.zeros_like(segment), jnp.zeros((*segment.shape, 3))
        outputs = jax.lax.fori_loop(0, -(-is_active.sum() // query_size), query_rays, outputs)
        return total + outputs[0].sum(axis=1), outputs

    segments = padded.reshape(ray_count, -1, SEGMENT_LENGTH).swapaxes(0, 1)
    thickness, rgb = (
        x.swapaxes(0, 1).reshape(ray_count, -1, *x.shape[3:])[:, :sample_count]
        for x in jax.lax.scan(query_segment, jnp.zeros(ray_count), segments)[1]
    )
    return thickness, rgb
