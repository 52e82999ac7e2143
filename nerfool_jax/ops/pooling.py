"""Definitions of reductions over the source views, which are the leading axis."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nerfool_jax.ops.dispatch import Op

MASKED_LOGIT = -1e9  # Finite, so that views count equally where all of them are masked.

PerView = Float[Array, "views *samples _channels"]
Pooled = Float[Array, "*samples _channels"]


@Op
def broadcast_over_views(x: Array, view_count: int) -> Array:
    return jnp.broadcast_to(x, (view_count, *x.shape))


@Op
def sum_over_views(x: Array) -> Array:
    return x.sum(axis=0)


@Op
def max_over_views(x: Array) -> Array:
    return x.max(axis=0)


@Op
def compute_moments(x: PerView, weights: Float[Array, "views *samples"]) -> tuple[Pooled, Pooled]:
    """Returns the weighted mean and variance of `x`. `weights` are already normalized."""
    mean = (weights[..., None] * x).sum(axis=0)
    return mean, (weights[..., None] * (x - mean) ** 2).sum(axis=0)


@Op
def softmax_pool(logits: PerView, values: PerView, mask: Bool[Array, "views *samples"]) -> Pooled:
    """Returns the mean of `values` weighted by the softmax of `logits` over the views in `mask`.

    `logits` has one channel, or one for each channel of `values`.
    """
    weights = jax.nn.softmax(jnp.where(mask[..., None], logits, MASKED_LOGIT), axis=0)
    return (weights * values).sum(axis=0)
