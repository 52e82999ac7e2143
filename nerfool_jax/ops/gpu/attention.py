"""cuDNN's fused attention, which never writes the (samples, samples) matrices."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from nerfool_jax.ops import layers
from nerfool_jax.ops.gpu.precision import align_axis, cast_activations
from nerfool_jax.ops.layers import Heads
from nerfool_jax.runtime.profile import MIN_COMPUTE_CAPABILITY, get_compute_capability

MAX_HEAD_WIDTH = 128  # cuDNN's limit before Hopper.
MAX_RAY_COUNT = 2**16 - 1  # CUDA's limit on a grid's second and third dimensions.


@layers.attention.register("gpu")
def attention(
    query: Heads,
    key: Heads,
    value: Heads,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Heads:
    query, key, value = map(cast_activations, (query, key, value))
    ray_count, sample_count, _, head_width = query.shape
    # JAX refuses to differentiate cuDNN's attention over an odd number of samples.
    is_supported = head_width <= MAX_HEAD_WIDTH and ray_count <= MAX_RAY_COUNT
    is_supported &= sample_count % 2 == 0
    # cuDNN's dropout takes only a static seed, which would repeat one mask in every step.
    if dropout_rate or not is_supported:
        return _attend_unfused(query, key, value, head_width**-0.5, dropout_rate, dropout_key)
    # Zero channels change no logit, and cuDNN needs a multiple of 8.
    query, key, value = (align_axis(x, -1) for x in (query, key, value))
    return attend_fused(query, key, value, head_width**-0.5)[..., :head_width]


def attend_fused(query: Heads, key: Heads, value: Heads, scale: float) -> Heads:
    """Calls cuDNN, or emulates it on a device without it."""
    if get_compute_capability(jax.local_devices()[0]) < MIN_COMPUTE_CAPABILITY:
        return _attend_unfused(query, key, value, scale)
    return jax.nn.dot_product_attention(query, key, value, scale=scale, implementation="cudnn")


def _attend_unfused(
    query: Heads,
    key: Heads,
    value: Heads,
    scale: float,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Heads:
    logits = jnp.einsum("rqhc,rkhc->rhqk", query, key, precision="default")
    weights = jax.nn.softmax(logits.astype(jnp.float32) * scale)
    if dropout_rate:
        assert dropout_key is not None
        is_kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, weights.shape)
        weights = jnp.where(is_kept, weights / (1 - dropout_rate), 0)
    return jnp.einsum("rhqk,rkhc->rqhc", weights.astype(value.dtype), value, precision="default")
