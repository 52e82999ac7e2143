"""Long reductions as elementwise operations on slices. XLA's own are not vectorized."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier

SLICE_COUNT = 8  # Per stage. The producer of the input is compiled once per slice.


def reduce_slices(
    combine: Callable[[Array, Array], Array], x: Array, axis: int, max_length: int = 1
) -> Array:
    """Reduces `axis` to at most `max_length`, in stages that each combine `SLICE_COUNT` slices."""
    while (length := x.shape[axis]) > max_length:
        count = min(SLICE_COUNT, length)
        *slices, remainder = jnp.split(x, [length // count * (n + 1) for n in range(count)], axis)
        x = apply_fusion_barrier(jnp.concatenate([reduce(combine, slices), remainder], axis))
    return x


def compute_max_logit(logits: Array, axis: int) -> Array:
    """Returns a softmax's shift. `jnp.maximum` would take more instructions to propagate NaN."""
    return reduce_slices(lambda a, b: jnp.where(a > b, a, b), jax.lax.stop_gradient(logits), axis)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def broadcast_channels(vector: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a bias or a scale to `shape`, with a gradient that `reduce_slices` sums."""
    return jnp.broadcast_to(vector, shape)


def _sum_channels(shape: tuple[int, ...], _: None, dy: Array) -> tuple[Array]:
    rows = apply_fusion_barrier(dy).reshape(-1, shape[-1])
    max_length = max(SLICE_COUNT, len(rows) // 4)  # One stage leaves little for XLA's reduction.
    return (reduce_slices(jnp.add, rows, 0, max_length).sum(axis=0),)


broadcast_channels.defvjp(lambda x, shape: (jnp.broadcast_to(x, shape), None), _sum_channels)
