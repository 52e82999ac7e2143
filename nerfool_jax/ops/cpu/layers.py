"""Activations as polynomials, which XLA vectorizes; the instance norm; attention."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nerfool_jax.ops import layers
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.cpu.reduction import compute_max_logit, reduce_slices
from nerfool_jax.ops.layers import (
    INSTANCE_NORM_EPSILON,
    OCTAVE_COUNT,
    Activation,
    Heads,
    compute_spatial_mean,
)
from nerfool_jax.ops.unrolled import matmul_unrolled
from nerfool_jax.runtime.sharding import AxisName

# expm1(t) = t P(t) / Q(t) to within 1e-7 on [-16, 0]: a minimax fit, highest power first.
P = (1.5496143e-07, 2.40855516e-04, -2.58216239e-03, 3.4527474e-02, -9.15786871e-02, 1.0)
Q = (-2.28875662e-04, 2.97431472e-03, -2.7534103e-02, 1.63615639e-01, -5.91586352e-01, 1.0)
# sin(2 pi t) = t SINE(t^2) to within 1e-7 on [-1/2, 1/2].
SINE = (-12.2687614, 41.203682, -76.579674, 81.5961374, -41.3414193, 6.28318279)


@layers.elu.register("cpu")
@jax.custom_jvp
def elu(x: Array) -> Array:
    x = jnp.where(x < -16, -16, x)  # One instruction, unlike `jnp.maximum`.
    t = jnp.where(x > 0, 0, x)  # P(0) = Q(0), so positive inputs pass unchanged.
    return x * _evaluate_polynomial(P, t) / _evaluate_polynomial(Q, t)


elu.defjvps(lambda tangent, y, _: tangent * (jnp.minimum(y, 0) + 1))


def exp_nonpositive(x: Array) -> Array:
    """exp(x) for x <= 0, to the absolute accuracy that a softmax needs."""
    return 1 + elu(x)


@layers.fourier_features.register("cpu")
def fourier_features(x: Array, *, interleaved: bool) -> Array:
    octave, is_cosine, axis = np.indices((OCTAVE_COUNT, 2, 3))
    if not interleaved:
        octave, is_cosine, axis = (index.swapaxes(0, 1) for index in (octave, is_cosine, axis))
    frequencies = np.eye(3)[:, axis.ravel()] * 2.0 ** octave.ravel() / (2 * np.pi)
    phase = matmul_unrolled(x, jnp.asarray(frequencies, x.dtype))  # In periods.
    phase += jnp.asarray(is_cosine.ravel() / 4, x.dtype)
    phase -= jnp.round(phase)
    return jnp.concatenate([x, phase * _evaluate_polynomial(SINE, phase * phase)], axis=-1)


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Any:
    y: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        y = y * x + coefficient
    return y


@layers.instance_norm.register("cpu")
def instance_norm(
    x: Array,
    scale: Array,
    bias: Array,
    activation: Activation = jax.nn.identity,
    axis_name: AxisName = None,
) -> Array:
    return activation(_normalize(x, scale, bias, axis_name))


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalize(x: Array, scale: Array, bias: Array, axis_name: AxisName) -> Array:
    return _normalize_forward(x, scale, bias, axis_name)[0]


def _normalize_forward(x: Array, scale: Array, bias: Array, axis_name: AxisName) -> Any:
    centered = x - _compute_mean(x, axis_name)
    gain = jax.lax.rsqrt(_compute_mean(centered**2, axis_name) + INSTANCE_NORM_EPSILON)
    y = apply_fusion_barrier(centered * gain)
    return y * scale + bias, (y, gain * scale)


def _normalize_backward(axis_name: AxisName, residuals: Any, dy: Array) -> tuple[Array, ...]:
    """In terms of the standardized `y` alone, so that one array per norm is kept.

    The parameters' gradients are multiples of the two means. Each device returns an equal share.
    """
    (y, gain), dy = residuals, apply_fusion_barrier(dy)
    mean, slope = _compute_mean(dy, axis_name), _compute_mean(y * dy, axis_name)
    dscale, dbias = (x.sum(axis=(0, 1, 2)) * y.shape[1] * y.shape[2] for x in (slope, mean))
    return gain * (dy - mean - y * slope), dscale, dbias


_normalize.defvjp(_normalize_forward, _normalize_backward)


def _compute_mean(x: Array, axis_name: AxisName) -> Array:
    return compute_spatial_mean(reduce_slices(jnp.add, x, axis=1) / x.shape[1], axis_name)


@layers.attention.register("cpu")
def attention(
    query: Heads,
    key: Heads,
    value: Heads,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Heads:
    """Heads are narrow, so the samples are the last axis, along which loops are vectorized."""
    query, key, value = (jnp.moveaxis(x, 1, -1) for x in (query, key, value))
    head_width = query.shape[2]
    logits = key.mT @ (query / np.sqrt(head_width))  # (rays, heads, keys, queries)
    scores = exp_nonpositive(logits - compute_max_logit(logits, axis=2))
    # A row of ones makes the same matmul yield the softmax's denominator.
    sums = jnp.concatenate([value, jnp.ones_like(value[:, :, :1])], axis=2) @ scores
    numerator, denominator = jnp.split(sums, [head_width], axis=2)
    if dropout_rate:
        assert dropout_key is not None
        is_kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, scores.shape)
        numerator = value @ jnp.where(is_kept, scores / (1 - dropout_rate), 0)
    return jnp.moveaxis(numerator / denominator, -1, 1)
