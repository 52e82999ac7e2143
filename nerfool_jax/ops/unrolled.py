"""Reductions over a few arrays, shared by the CPU and GPU implementations.

Unrolled into elementwise operations, they fuse with their producers and consumers.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import pooling


def sum_unrolled(terms: Iterable[Array]) -> Array:
    return reduce(jnp.add, terms)


@pooling.sum_over_views.register("cpu", "gpu")
def sum_over_views(x: Array) -> Array:
    return sum_unrolled(jnp.unstack(x))


@pooling.max_over_views.register("cpu", "gpu")
def max_over_views(x: Array) -> Array:
    return reduce(jnp.maximum, jnp.unstack(x))


@pooling.broadcast_over_views.register("cpu", "gpu")
@partial(jax.custom_jvp, nondiff_argnums=(1,))
def broadcast_over_views(x: Array, view_count: int) -> Array:
    """A broadcast whose gradient is an unrolled sum."""
    return jnp.broadcast_to(x, (view_count, *x.shape))


@broadcast_over_views.defjvp
def _broadcast_jvp(view_count: int, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    return broadcast_over_views(*primals, view_count), jnp.stack(tangents * view_count)


@jax.custom_jvp
def matmul_unrolled(x: Array, kernel: Array) -> Array:
    """`x @ kernel` for a kernel of a few rows. Its derivative is faster as a matmul."""
    return sum_unrolled(x[..., index, None] * row for index, row in enumerate(kernel))


matmul_unrolled.defjvps(lambda dx, _, x, kernel: dx @ kernel, lambda dk, _, x, kernel: x @ dk)
