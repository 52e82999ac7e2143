"""Loops over layers and rows on a CPU."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax

from nerfool_jax.ops import execution
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier


@execution.scan_layers.register("cpu")
def scan_layers[Carry](
    apply_layer: Callable[[Carry, Any], Carry], carry: Carry, layer_inputs: Sequence[Any]
) -> Carry:
    """Calls one traced layer repeatedly. XLA compiles equal kernels once anyway.

    A loop would copy every parameter and residual, which slows a transformer's gradient by 15%.
    """
    return reduce(jax.jit(apply_layer), layer_inputs, carry)


@execution.map_rows.register("cpu")
def map_rows[Tree](function: Callable[[Any], Tree], inputs: Any, max_rows: int = 1) -> Tree:
    """One row stays in the cache. Several let a single device split each kernel over the cores."""

    @jax.checkpoint
    def compute_rows(row: Any) -> Tree:
        return apply_fusion_barrier(function(apply_fusion_barrier(row)))

    row_count = math.gcd(max_rows, len(jax.tree.leaves(inputs)[0]))
    rows = jax.tree.map(lambda x: x.reshape(-1, row_count, *x.shape[1:]), inputs)
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), jax.lax.map(compute_rows, rows))
