"""Ops that decide how values are stored or scheduled, not what they are."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax.ops.dispatch import Op
from nerfool_jax.runtime.profile import get_profile


@Op
def apply_module(
    module: nn.Module, params: Any, *inputs: Any, key: PRNGKeyArray | None = None
) -> Any:
    """Applies a module that is built from ops. Its floating-point outputs are float32."""
    return module.apply({"params": params}, *inputs, rngs=key)


@Op
def cast_activations(x: Array) -> Array:
    """Returns `x` in the dtype that the layer ops return. Never cast geometry."""
    return x


@Op
def apply_fusion_barrier(x: Any) -> Any:
    """Returns the pytree `x`, and marks it to be stored once, not recomputed in each consumer."""
    return x


@Op
def scan_layers[Carry](
    apply_layer: Callable[[Carry, Any], Carry], carry: Carry, layer_inputs: Sequence[Any]
) -> Carry:
    """Applies `carry = apply_layer(carry, inputs)` for each of `layer_inputs`, traced once."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layer_inputs)
    return jax.lax.scan(lambda carry, inputs: (apply_layer(carry, inputs), None), carry, stacked)[0]


@Op
def fuse_samples(function: Callable[..., list[Array]], params: Any, *inputs: Array) -> list[Array]:
    """Returns `function(params, *inputs)`, and marks it as a block that one kernel can compute.

    Samples must be independent. Inputs are ([views,] rays, samples, channels), where `samples`
    may be 1, and outputs are (rays, samples, channels). Inputs of several channels may be rounded
    to 16 bits.
    """
    return function(params, *inputs)


@Op
def map_rows[Tree](function: Callable[[Any], Tree], inputs: Any, max_rows: int = 1) -> Tree:
    """Returns `function(inputs)`, and marks it as independent along every array's leading axis.

    An implementation may compute up to `max_rows` at a time, and recompute them for the gradient.
    """
    return function(inputs)


def map_slices[Tree](function: Callable[[Array], Tree], xs: Array) -> Tree:
    """`jax.lax.map` of a function of image-sized memory, as many at once as suits the device."""
    batch_size = get_profile().slices_per_chunk
    return jax.lax.map(function, xs, batch_size=batch_size if batch_size > 1 else None)


def get_fragment_batch_size(expected_count: int) -> int:
    """Returns how many of about `expected_count` fragments the rasterizer composites at once."""
    return min(get_profile().fragments_per_batch, 2 ** expected_count.bit_length())
