"""CPU implementations, in float32. `python -m benchmarks.ops` measures what each one gains."""

from nerfool_jax.ops.cpu import (  # noqa: F401
    convolution,
    dense,
    execution,
    layers,
    pooling,
    ray_marching,
)
