"""Normalization layers with a learned scale and bias."""

import flax.linen as nn
from jaxtyping import Array

from nerfool_jax import ops


def declare_affine_parameters(module: nn.Module, x: Array) -> tuple[Array, Array]:
    """Returns `module`'s scale and bias, with one entry per channel of `x`."""
    scale = module.param("scale", nn.initializers.ones, x.shape[-1:])
    return scale, module.param("bias", nn.initializers.zeros, x.shape[-1:])


class InstanceNorm(nn.Module):
    """Normalizes each channel of each image, then applies `activation`."""

    activation: ops.Activation

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return ops.instance_norm(x, *declare_affine_parameters(self, x), self.activation)


class LayerNorm(nn.Module):
    """Normalizes over the last axis."""

    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return ops.layer_norm(x, *declare_affine_parameters(self, x), self.epsilon)
