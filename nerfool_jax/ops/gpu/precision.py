"""The two 16-bit dtypes: float16 to render, bfloat16 to differentiate.

float16 has three more significant bits, which scores need. Gradients would underflow in it, and a
vanished gradient would make a model look robust; bfloat16 has float32's range.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax.ops import execution
from nerfool_jax.ops.dispatch import get_ops_name, use_ops
from nerfool_jax.ops.precision import (
    is_bfloat16_requested,
    is_gradient_precision_used,
    use_gradient_precision,
)

ALIGNMENT = 8  # Tensor cores and vector loads need rows of a multiple of 16 bytes.

# The backward pass keeps the 16-bit inputs, and recomputes the float32 intermediates from them.
rematerialize = partial(jax.checkpoint, prevent_cse=False)


def get_activation_dtype() -> Any:
    return jnp.bfloat16 if is_gradient_precision_used() or is_bfloat16_requested() else jnp.float16


@execution.cast_activations.register("gpu")
def cast_activations(x: Array) -> Array:
    return x.astype(get_activation_dtype())


def align_axis(x: Array, axis: int) -> Array:
    """Pads `axis` with zeros to a multiple of `ALIGNMENT`."""
    margins = [(0, 0)] * x.ndim
    margins[axis] = (0, -x.shape[axis] % ALIGNMENT)
    return jnp.pad(x, margins) if x.shape[axis] % ALIGNMENT else x


@execution.apply_module.register("gpu")
def apply_module(
    module: nn.Module, params: Any, *inputs: Any, key: PRNGKeyArray | None = None
) -> Any:
    apply = _apply_and_widen if is_gradient_precision_used() else _apply_switching_dtype
    return apply(module, params, inputs, key)


def _apply_and_widen(module: nn.Module, params: Any, inputs: Any, key: Array | None) -> Any:
    """Returns float32, so that neither dtype shows outside the module."""
    outputs = execution.apply_module.definition(module, params, *inputs, key=key)
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if x.dtype == get_activation_dtype() else x, outputs
    )


def _apply_for_gradient(module: nn.Module, *arguments: Any) -> Any:
    with use_ops("gpu"), use_gradient_precision():  # JAX may call this after the caller's context.
        return jax.vjp(partial(_apply_and_widen, module), *arguments)


_apply_switching_dtype = jax.custom_vjp(_apply_and_widen, nondiff_argnums=(0,))
_apply_switching_dtype.defvjp(_apply_for_gradient, lambda _, pull_back, dy: pull_back(dy))


def retry_on_overflow[Tree](compute: Callable[[], Tree]) -> Tree:
    """Returns `compute()`, repeated in float32 if it exceeds float16's range. Not under `jit`."""
    result = compute()
    if get_ops_name() not in ("gpu", "gpu_fused") or _is_finite(result):
        return result
    with use_ops("xla"):
        return compute()


@jax.jit
def _is_finite(tree: Any) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
