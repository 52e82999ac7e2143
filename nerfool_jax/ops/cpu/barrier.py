"""XLA's CPU backend recomputes a cheap chain of operations in each consumer, and once per channel
if it is broadcast. A barrier makes it store the value, and its gradient, once."""

import jax

from nerfool_jax.ops import execution


@execution.apply_fusion_barrier.register("cpu")
def apply_fusion_barrier[Tree](tree: Tree) -> Tree:
    return jax.tree.map(jax.lax.optimization_barrier, tree)
