"""`gpu_fused`: the `gpu` ops, with each per-sample block of layers in one kernel.

`tracing` turns a block into a graph of tile operations, `tiles` evaluates that graph, and `kernel`
supplies the loads, stores and matmuls of a Hopper GPU.
"""

from nerfool_jax.ops.fused import fusion  # noqa: F401
