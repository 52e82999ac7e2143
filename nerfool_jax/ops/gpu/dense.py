"""A dense layer as one 16-bit matmul, in shapes that cuBLAS runs on tensor cores."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from nerfool_jax.ops import layers
from nerfool_jax.ops.gpu.precision import (
    align_axis,
    cast_activations,
    get_activation_dtype,
)
from nerfool_jax.ops.unrolled import matmul_unrolled, sum_unrolled

MAX_UNROLLED_ROWS = 8


@layers.dense.register("gpu")
def dense(
    inputs: Sequence[Array],
    kernel: Array,
    bias: Array | None = None,
    *,
    scale: Array | None = None,
    split_indices: Sequence[int] = (),
) -> list[Array]:
    """One matmul for the wide inputs, and a smaller one for any that would be broadcast.

    Narrow inputs are multiplied inside the kernel that consumes the result, since concatenating
    them would copy the wide ones.
    """
    blocks = jnp.split(kernel, np.cumsum([x.shape[-1] for x in inputs])[:-1])
    wide_groups, narrow_terms = defaultdict(list), []
    for x, block in zip(inputs, blocks, strict=True):
        if len(block) <= MAX_UNROLLED_ROWS:
            narrow_terms.append(_matmul_narrow(x, block, get_activation_dtype()))
        else:
            wide_groups[x.shape[:-1]].append((cast_activations(x), block))
    # cuBLAS adds the bias at no cost, unless the product must be scaled first.
    is_bias_fused = scale is None and bool(wide_groups)
    terms = [
        _matmul(group, bias if is_bias_fused and index == 0 else None)
        for index, group in enumerate(wide_groups.values())
    ]
    if len(terms) + len(narrow_terms) > 1:
        # XLA would store the other terms, broadcast, for cuBLAS to add.
        terms = [jax.lax.optimization_barrier(term) for term in terms]
    y = sum_unrolled(terms + narrow_terms)
    if scale is not None:
        y *= cast_activations(scale)[..., None]
    return jnp.split(y if is_bias_fused else _add_bias(y, bias), split_indices, axis=-1)


def _matmul(group: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
    """`group` pairs each input with its rows of the kernel."""
    inputs, blocks = zip(*group, strict=True)
    x, kernel = jnp.concatenate(inputs, axis=-1), cast_activations(jnp.concatenate(blocks))
    width = kernel.shape[1]
    if width > 1:
        kernel, bias = align_axis(kernel, 1), None if bias is None else align_axis(bias, 0)
    x, kernel = align_axis(x, -1), align_axis(kernel, 0)
    y = jnp.matmul(x.reshape(-1, len(kernel)), kernel, precision="default")
    return _add_bias(y, bias).reshape(*x.shape[:-1], -1)[..., :width]


def _add_bias(y: Array, bias: Array | None) -> Array:
    """Broadcasts before it casts, so that the gradient is summed in float32."""
    return y if bias is None else y + cast_activations(jnp.broadcast_to(bias, y.shape))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _matmul_narrow(x: Array, kernel: Array, dtype: Any) -> Array:
    return matmul_unrolled(x.astype(jnp.float32), kernel).astype(dtype)


@partial(_matmul_narrow.defjvp, symbolic_zeros=True)
def _matmul_narrow_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    products = (
        jnp.matmul(left.astype(dtype), right.astype(dtype), precision="default")
        for left, right in ((dx, kernel), (x, dkernel))
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    )
    return _matmul_narrow(x, kernel, dtype), sum_unrolled(products)
