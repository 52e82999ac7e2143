"""Reflection padding in forms that fuse, shared by the CPU and GPU implementations."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nerfool_jax.ops.layers import FeatureMaps


def gather_rows(maps: Array, index: Int[Array, "*points"]) -> Array:
    """Returns the channels of `maps` at each flat, in-bounds pixel `index`."""
    table = maps.reshape(-1, maps.shape[-1])
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def reflect_index(index: Any, length: int) -> Array:
    """Mirrors indices that lie less than `length` outside an axis, and clips any others."""
    return jnp.maximum(length - 1 - abs(length - 1 - abs(index)), 0)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def pad_reflect(x: FeatureMaps, margin: int) -> FeatureMaps:
    """One gather, where `jnp.pad` copies `x` once per axis."""
    batch_size, height, width, _ = x.shape
    rows, columns = (reflect_index(jnp.arange(n + 2 * margin) - margin, n) for n in (height, width))
    batch_index = jnp.arange(batch_size)[:, None, None]
    return gather_rows(x, (batch_index * height + rows[:, None]) * width + columns)


def fold_reflection(padded: FeatureMaps, margin: int) -> FeatureMaps:
    """The adjoint of `pad_reflect`: adds each border to the pixels it mirrors, with no scatter."""
    for axis in (1, 2):
        length = padded.shape[axis] - 2 * margin
        before, folded, after = jnp.split(padded, [margin, margin + length], axis)
        first = min(1, length - 1)  # An axis of length 1 mirrors itself.
        for border, start in ((before, first), (after, length - margin - first)):
            margins: Any = [(0, 0, 0)] * padded.ndim
            margins[axis] = (start, length - margin - start, 0)
            folded += jax.lax.pad(jnp.flip(border, axis), jnp.zeros((), padded.dtype), margins)
        padded = folded
    return padded


pad_reflect.defvjp(
    lambda x, margin: (pad_reflect(x, margin), None),
    lambda margin, _, dy: (fold_reflection(dy, margin),),
)
