"""GPU implementations: 16-bit activations, with float32 accumulation and statistics.

These networks are bound by memory traffic, so each op reads and writes as few bytes as it can.
"""

from nerfool_jax.ops.gpu import attention, convolution, dense, layers, pooling  # noqa: F401
