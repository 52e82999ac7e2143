"""Pooling over views as unrolled sums. A reduction along the leading axis is slow on a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.ops import pooling
from nerfool_jax.ops.cpu.barrier import apply_fusion_barrier
from nerfool_jax.ops.cpu.layers import exp_nonpositive
from nerfool_jax.ops.unrolled import max_over_views, sum_over_views, sum_unrolled


@pooling.compute_moments.register("cpu")
def compute_moments(x: Array, weights: Array) -> tuple[Array, Array]:
    views = list(zip(jnp.unstack(weights[..., None]), jnp.unstack(x), strict=True))
    mean = apply_fusion_barrier(sum_unrolled(weight * value for weight, value in views))
    return mean, sum_unrolled(weight * (value - mean) ** 2 for weight, value in views)


@pooling.softmax_pool.register("cpu")
def softmax_pool(logits: Array, values: Array, mask: Array) -> Array:
    logits = jnp.where(mask[..., None], logits, pooling.MASKED_LOGIT)
    max_logit = apply_fusion_barrier(max_over_views(jax.lax.stop_gradient(logits)))
    scores = exp_nonpositive(logits - max_logit)
    if scores.shape != values.shape:
        scores = apply_fusion_barrier(scores)
    products = map(jnp.multiply, jnp.unstack(scores), jnp.unstack(values), strict=True)
    return sum_unrolled(products) / sum_over_views(scores)
