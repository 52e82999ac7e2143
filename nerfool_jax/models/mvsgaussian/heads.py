"""MVSGaussian's two heads: one blends the source colors, and one predicts a Gaussian per pixel."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.dense import Dense
from nerfool_jax.models.mvsgaussian.blocks import Conv, FeaturePyramid

WIDTH = 24  # Of a pixel's features: 8 from the volume, and 16 from the views.

PerView = Float[Array, "views *pixels _channels"]
PerPixel = Float[Array, "*pixels _channels"]


class ColorBlender(nn.Module):
    """Pools the source views at one sample per pixel."""

    @nn.compact
    def __call__(
        self, volume_features: PerPixel, features: PerView, rgb: PerView, directions: list[Array]
    ) -> tuple[PerPixel, PerPixel, PerPixel]:
        """Returns the sample's optical thickness, and its features and color times its alpha."""
        view_count, view_mask = len(rgb), jnp.ones(rgb.shape[:-1], bool)
        shifts = Dense(features.shape[-1] + 3, (features.shape[-1],), name="direction")(*directions)
        views = [
            ops.apply_fusion_barrier(x + nn.relu(shift))
            for x, shift in zip((features, rgb), shifts, strict=True)
        ]
        means, variances = zip(
            *(ops.compute_moments(x, view_mask / view_count) for x in views), strict=True
        )
        unbiased = [variance * view_count / (view_count - 1) for variance in variances]
        hidden = nn.relu(Dense(32, name="compare")(*views, *unbiased, *means))
        pooled = ops.softmax_pool(nn.relu(Dense(1, name="pool")(hidden)), hidden, view_mask)
        x = [volume_features, nn.relu(Dense(16, name="pooled")(pooled))]

        hidden = nn.relu(Dense(WIDTH, name="blend0")(*x, features, rgb, *directions))
        color = ops.softmax_pool(nn.relu(Dense(1, name="blend1")(hidden)), rgb, view_mask)
        thickness = nn.softplus(Dense(1, name="density")(*x).astype(jnp.float32))
        alpha = -jnp.expm1(-thickness)
        return thickness, ops.cast_activations(alpha * jnp.concatenate(x, axis=-1)), alpha * color


class GaussianHead(nn.Module):
    """Refines the pixels' features with a 2D U-Net, and decodes them."""

    @nn.compact
    def __call__(self, x: PerPixel, blended: PerPixel) -> list[PerPixel]:
        """Returns each pixel's scales, opacity and color."""
        x = Conv(WIDTH, 3, name="smooth0")(FeaturePyramid(16, name="pyramid")(x[None])[-1])[0]

        def decode(name: str, features: int, *inputs: Array) -> Array:
            hidden = nn.relu(Dense(WIDTH, name=f"{name}0")(*inputs))
            return Dense(features, name=f"{name}1")(hidden).astype(jnp.float32)

        return [
            nn.softplus(decode("scale", 3, x)),
            nn.sigmoid(decode("opacity", 1, x)),
            nn.sigmoid(decode("color", 3, x, blended)),
        ]
