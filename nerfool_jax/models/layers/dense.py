"""Dense layers."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax import ops


class Dense(nn.Module):
    """A dense layer on the concatenation of its inputs. See `ops.dense`."""

    features: int
    split_indices: tuple[int, ...] = ()  # If given, the output is a list of arrays.

    @nn.compact
    def __call__(self, *inputs: Array, scale: Array | None = None) -> Any:
        shape = sum(x.shape[-1] for x in inputs), self.features
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        outputs = ops.dense(inputs, kernel, bias, scale=scale, split_indices=self.split_indices)
        return outputs if self.split_indices else outputs[0]


class DenseParameters(nn.Module):
    """Returns a dense layer's kernel and bias, for a caller that folds consecutive layers."""

    input_width: int
    output_width: int
    use_bias: bool = False

    @nn.compact
    def __call__(self) -> tuple[Array, Any]:
        shape = self.input_width, self.output_width
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:]) if self.use_bias else None
        return kernel, bias


def fold_weights(first: Array, second: Array) -> Array:
    """Multiplies two layers' weights in full precision, so the product is rounded only once."""
    return jnp.matmul(first, second, precision="highest")
