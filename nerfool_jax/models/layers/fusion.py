"""Marks a block of per-sample layers for `ops.fuse_samples`, without changing parameter names."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jaxtyping import Array

from nerfool_jax import ops

# A plain function, so that the layers that it creates belong to the module that calls it.
Block = Callable[..., list[Array]]


class _BlockModule(nn.Module):
    block: Block

    @nn.compact
    def __call__(self, *inputs: Array) -> list[Array]:
        return self.block(*inputs)


def apply_block(parent: nn.Module, block: Block, *inputs: Array) -> list[Array]:
    """Returns `block(*inputs)`, whose layers are `parent`'s. See `ops.fuse_samples` for shapes."""
    if parent.has_rng("params"):  # Initialization, or training, whose dropout draws from it.
        return block(*inputs)

    def apply(params: Any, *inputs: Array) -> Any:
        return _BlockModule(block, parent=None).apply({"params": params}, *inputs)

    return ops.fuse_samples(apply, parent.variables["params"], *inputs)
