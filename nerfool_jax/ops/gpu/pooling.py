"""Pooling over views: 16-bit inputs and outputs, float32 sums."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import pooling
from nerfool_jax.ops.gpu.precision import rematerialize
from nerfool_jax.ops.unrolled import max_over_views, sum_unrolled


@pooling.compute_moments.register("gpu")
@rematerialize
def compute_moments(x: Array, weights: Array) -> tuple[Array, Array]:
    """The barrier keeps XLA from storing a float32 copy of `x` as well."""
    x = jax.lax.optimization_barrier(x)
    views = [
        (weight[..., None], value.astype(jnp.float32))
        for weight, value in zip(weights, x, strict=True)
    ]
    mean = sum_unrolled(weight * value for weight, value in views)
    variance = sum_unrolled(weight * (value - mean) ** 2 for weight, value in views)
    return jax.lax.optimization_barrier((mean.astype(x.dtype), variance.astype(x.dtype)))


@pooling.softmax_pool.register("gpu")
@jax.custom_vjp
def softmax_pool(logits: Array, values: Array, mask: Array) -> Array:
    scores = _compute_scores(logits, mask)
    return ((scores * values).sum(axis=0) / scores.sum(axis=0)).astype(values.dtype)


def _compute_scores(logits: Array, mask: Array) -> Array:
    """The maximum is unrolled: XLA takes minutes to tile two dependent reductions."""
    logits = jnp.where(mask[..., None], logits, jnp.finfo(logits.dtype).min)
    return jnp.exp(logits.astype(jnp.float32) - max_over_views(logits))


def _softmax_pool_forward(*inputs: Array) -> tuple[Array, Any]:
    pooled = softmax_pool(*inputs)
    return pooled, (*inputs, pooled)


def _softmax_pool_backward(residuals: Any, dpooled: Array) -> tuple[Array, Array, None]:
    logits, values, mask, pooled = residuals
    scores = _compute_scores(logits, mask)
    dvalues = scores * (dpooled / scores.sum(axis=0)).astype(dpooled.dtype)
    dlogits = dvalues * (values - pooled) * mask[..., None]
    if logits.shape != values.shape:
        dlogits = dlogits.sum(axis=-1, keepdims=True)
    return dlogits.astype(logits.dtype), dvalues.astype(values.dtype), None


softmax_pool.defvjp(_softmax_pool_forward, _softmax_pool_backward)
