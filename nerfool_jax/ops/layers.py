"""Definitions of dense layers, activations, norms and attention."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax.ops.dispatch import Op
from nerfool_jax.runtime.sharding import AxisName, get_axis_size, sum_over_devices

INSTANCE_NORM_EPSILON = 1e-5  # PyTorch's default.
OCTAVE_COUNT = 10

Activation = Callable[[Array], Array]  # Elementwise, and with no parameters.
Heads = Float[Array, "rays samples heads head_width"]
FeatureMaps = Float[Array, "batch _height _width _channels"]


@Op
def dense(
    inputs: Sequence[Array],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None = None,
    *,
    scale: Array | None = None,
    split_indices: Sequence[int] = (),
) -> list[Array]:
    """Returns `(scale * concatenate(inputs)) @ kernel + bias`, split along its last axis.

    Args:
        inputs: Arrays whose leading axes broadcast, such as per-sample and per-view features.
        kernel: The weights, with rows in the order of `inputs`.
        bias: Added to every output vector.
        scale: One factor per input vector.
        split_indices: As in `jnp.split`.
    """
    batch_shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in inputs))
    x = jnp.concatenate([jnp.broadcast_to(x, (*batch_shape, x.shape[-1])) for x in inputs], axis=-1)
    y = (x if scale is None else x * scale[..., None]) @ kernel
    return jnp.split(y if bias is None else y + bias, split_indices, axis=-1)


@Op
def elu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.nn.elu(x)


@Op
def fourier_features(x: Float[Array, "*n 3"], *, interleaved: bool) -> Float[Array, "*n 63"]:
    """Returns x, then sin and cos of 2^k x: octave by octave if `interleaved`, else sines first."""
    angles = x[..., None, :] * 2.0 ** np.arange(OCTAVE_COUNT, dtype=np.float32)[:, None]
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-2 if interleaved else -3)
    return jnp.concatenate([x, waves.reshape(*x.shape[:-1], -1)], axis=-1)


@Op
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Standardizes the last axis, then applies `scale` and `bias`."""
    variance = x.var(axis=-1, keepdims=True)  # The default, E[x^2] - E[x]^2, cancels.
    return jax.nn.standardize(x, variance=variance, epsilon=epsilon) * scale + bias


@Op
def instance_norm(
    x: FeatureMaps,
    scale: Array,
    bias: Array,
    activation: Activation = jax.nn.identity,
    axis_name: AxisName = None,
) -> FeatureMaps:
    """Standardizes each channel of each map, then applies `scale`, `bias` and `activation`.

    The rows of `x` may be sharded over `axis_name`.
    """
    centered = x - compute_spatial_mean(x, axis_name)
    variance = compute_spatial_mean(centered**2, axis_name)
    return activation(centered * jax.lax.rsqrt(variance + INSTANCE_NORM_EPSILON) * scale + bias)


def compute_spatial_mean(x: FeatureMaps, axis_name: AxisName) -> Float[Array, "batch 1 1 channels"]:
    local_mean = x.mean(axis=(1, 2), keepdims=True)
    return sum_over_devices(local_mean, axis_name) / get_axis_size(axis_name)


@Op
def attention(
    query: Heads,
    key: Heads,
    value: Heads,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Heads:
    """Scaled dot-product attention along each ray, with dropout on its weights."""
    return nn.dot_product_attention(
        query,
        key,
        value,
        broadcast_dropout=False,
        dropout_rng=dropout_key,
        dropout_rate=dropout_rate,
    )
