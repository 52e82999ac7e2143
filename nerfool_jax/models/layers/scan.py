"""Applies identical blocks with `ops.scan_layers`, so that only one is traced and compiled.

`nn.scan` would store their parameters stacked. Checkpoints store them per block instead, so a
model initializes its blocks sequentially and scans over them only in `apply`.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax import ops


def scan_blocks[Carry](
    block: nn.Module,
    block_params: Sequence[Any],
    carry: Carry,
    *constants: Any,
    dropout_key: PRNGKeyArray | None = None,
) -> Carry:
    """Applies `carry = block(carry, *constants)` once for each entry of `block_params`."""

    def apply_block(carry: Any, inputs: tuple[Any, Array | None]) -> Any:
        params, key = inputs
        return block.apply({"params": params}, carry, *constants, rngs=key)

    block_count = len(block_params)
    keys = (
        [None] * block_count if dropout_key is None else jax.random.split(dropout_key, block_count)
    )
    return ops.scan_layers(apply_block, carry, list(zip(block_params, keys, strict=True)))
