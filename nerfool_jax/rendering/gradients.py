"""The mean of a per-ray loss and its gradient, in memory independent of the ray count."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import AxisName, get_axis_size, get_local_shard, split_chunks


def compute_mean_and_gradient(
    axis_name: AxisName,
    encode: Callable[[Any], Any],
    compute_ray_losses: Callable[[Any, Any], Float[Array, " rays"]],
    inputs: Any,
    batch: Any,
    ray_cost: float,
) -> tuple[Float[Array, ""], Any]:
    """Returns this device's partial sums of the mean per-ray loss and of its gradient.

    Rays are independent, so each chunk's gradient is accumulated directly after its forward pass.
    Unlike `jax.grad` of the whole loop, this neither stores nor recomputes activations. The
    backward pass of `encode` runs once, at the end.

    Args:
        axis_name: The mesh axis over which rays are sharded, or None. The caller sums over it.
        encode: Maps `inputs` to the encoding that all rays share.
        compute_ray_losses: Maps the encoding and a chunk of `batch` to one loss per ray.
        inputs: The pytree with respect to which the gradient is taken.
        batch: A pytree with rays on the leading axis.
        ray_cost: The relative memory cost of one ray, which determines the chunk size.
    """

    def accumulate_chunk(total: Any, chunk: tuple[Any, Array]) -> tuple[Any, None]:
        rays, weights = chunk
        compute_chunk_gradient = jax.value_and_grad(
            lambda encoding: (compute_ray_losses(encoding, rays) * weights).sum()
        )
        return optax.tree.add(total, compute_chunk_gradient(encoding)), None

    with ops.use_gradient_precision():
        encoding, encoder_vjp = jax.vjp(encode, inputs)
        zeros = optax.tree.zeros_like((jnp.zeros(()), encoding))
        chunks = _get_local_chunks(axis_name, batch, ray_cost)
        (mean, gradient), _ = jax.lax.scan(accumulate_chunk, zeros, chunks)
        return mean, *encoder_vjp(gradient)


def compute_ray_mean(
    axis_name: AxisName,
    compute_ray_losses: Callable[[Any], Float[Array, " rays"]],
    batch: Any,
    ray_cost: float,
) -> Float[Array, ""]:
    """Returns this device's partial sum of the mean of `compute_ray_losses(batch)`.

    The loss need not be differentiable. See `compute_mean_and_gradient` for the arguments.
    """
    chunks, weights = _get_local_chunks(axis_name, batch, ray_cost)
    return (jax.lax.map(compute_ray_losses, chunks) * weights).sum()


def _get_local_chunks(axis_name: AxisName, batch: Any, ray_cost: float) -> tuple[Any, Array]:
    """Returns this device's chunks, and each ray's weight in the mean, which is 0 for padding."""
    ray_count, device_count = len(jax.tree.leaves(batch)[0]), get_axis_size(axis_name)
    chunk_size = get_profile().get_chunk_size(ray_cost, gradient=True)
    chunk_count = device_count * -(-ray_count // (device_count * chunk_size))
    indices = jnp.arange(chunk_count * -(-ray_count // chunk_count)).reshape(chunk_count, -1)
    weights = (indices < ray_count) / ray_count
    return get_local_shard((split_chunks(batch, chunk_count), weights), axis_name)
