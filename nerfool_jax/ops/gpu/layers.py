"""ELU and the norms: 16-bit inputs and outputs, float32 arithmetic."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import layers
from nerfool_jax.ops.gpu.precision import (
    cast_activations,
    rematerialize,
)
from nerfool_jax.ops.layers import INSTANCE_NORM_EPSILON, Activation
from nerfool_jax.runtime.sharding import AxisName, get_axis_size, sum_over_devices


@layers.elu.register("gpu")
@jax.custom_jvp
def elu(x: Array) -> Array:
    """`exp` is one instruction, and in float32 `exp(x) - 1` has more digits than the result."""
    return jnp.where(x > 0, x, (jnp.exp(x.astype(jnp.float32)) - 1).astype(x.dtype))


elu.defjvps(lambda tangent, y, _: tangent * (jnp.minimum(y, 0) + 1))


@layers.layer_norm.register("gpu")
@rematerialize
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return cast_activations(
        layers.layer_norm.definition(x.astype(jnp.float32), scale, bias, epsilon)
    )


@layers.instance_norm.register("gpu")
def instance_norm(
    x: Array,
    scale: Array,
    bias: Array,
    activation: Activation = jax.nn.identity,
    axis_name: AxisName = None,
) -> Array:
    return _normalize(activation, axis_name, cast_activations(x), scale, bias)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalize(activation: Activation, axis_name: AxisName, *inputs: Array) -> Array:
    return _normalize_forward(activation, axis_name, *inputs)[0]


def _normalize_forward(
    activation: Activation, axis_name: AxisName, x: Array, scale: Array, bias: Array
) -> Any:
    """Both moments come from one pass over `x`, which is the only large residual."""
    wide = x.astype(jnp.float32)
    mean, mean_square = _compute_means(_sum_over_pixels(wide, wide**2), x, axis_name)
    gain = jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + INSTANCE_NORM_EPSILON)
    output = activation((wide - mean) * gain * scale + bias)
    return output.astype(x.dtype), (x, mean, gain, scale, bias)


def _normalize_backward(
    activation: Activation, axis_name: AxisName, residuals: Any, doutput: Array
) -> Any:
    x, mean, gain, scale, bias = residuals
    y = (x.astype(jnp.float32) - mean) * gain
    (dy,) = jax.vjp(activation, y * scale + bias)[1](doutput.astype(jnp.float32))
    sums = _sum_over_pixels(dy * y, dy)
    slope, offset = _compute_means(sums, x, axis_name)
    dx = (gain * scale) * (dy - offset - y * slope)
    return dx.astype(x.dtype), *(total.sum(axis=(0, 1, 2)) for total in sums)


_normalize.defvjp(_normalize_forward, _normalize_backward)


def _sum_over_pixels(*maps: Array) -> list[Array]:
    """Sums over the rows first. On small maps, XLA would store a single reduction's inputs."""
    column_sums = jax.lax.optimization_barrier([x.sum(axis=1, keepdims=True) for x in maps])
    return [x.sum(axis=2, keepdims=True) for x in column_sums]


def _compute_means(sums: list[Array], x: Array, axis_name: AxisName) -> list[Array]:
    pixel_count = x.shape[1] * x.shape[2] * get_axis_size(axis_name)
    return [total / pixel_count for total in sum_over_devices(sums, axis_name)]
