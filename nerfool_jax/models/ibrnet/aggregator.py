"""IBRNet's ray network: aggregates the source views into a density and a color per sample.

Wang et al., "IBRNet: Learning Multi-View Image-Based Rendering", CVPR 2021.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Rays
from nerfool_jax.geometry.volume_rendering import composite
from nerfool_jax.models.epipolar import Observations
from nerfool_jax.models.ibrnet.ray_transformer import RayTransformer
from nerfool_jax.models.layers.dense import Dense
from nerfool_jax.models.layers.fusion import apply_block
from nerfool_jax.models.protocol import RayOutputs, Samples
from nerfool_jax.ops import elu

PerViewScalars = Float[Array, "views rays samples"]
PerViewFeatures = Float[Array, "views rays samples _width"]


class Aggregator(nn.Module):
    """Maps observations to ray outputs and compositing weights. See `IBRNet` for the fields."""

    anti_alias: bool
    stored_positions: bool
    background: int

    @nn.compact
    def __call__(
        self, observations: Observations, rays: Rays, depths: Float[Array, "rays samples"]
    ) -> tuple[RayOutputs, Float[Array, "rays samples"]]:
        weights = _normalize_over_views(
            self._compute_pooling_weights(observations.versine) * observations.seen
        )
        geometry, colors = apply_block(
            self,
            _aggregate_views,
            observations.rgb,
            observations.features,
            weights[..., None],
            observations.seen[..., None],
            *observations.direction_features,
        )
        valid_view_count = ops.sum_over_views(observations.seen.astype(jnp.int32))
        thickness, colors = (
            self._predict_density(geometry, valid_view_count),
            colors.astype(jnp.float32),
        )
        rgb, depth, sample_weights = composite(thickness, colors, depths)
        if self.background:
            rgb += self.background * (1 - sample_weights.sum(axis=1, keepdims=True))
        valid = (valid_view_count > 1).sum(axis=1) > 8
        samples = Samples(depths, sample_weights, colors)
        return RayOutputs(rgb, depth, valid, thickness.sum(axis=1), samples=samples), sample_weights

    def _compute_pooling_weights(self, versine: PerViewScalars) -> PerViewScalars:
        if not self.anti_alias:
            return jnp.ones_like(versine)
        sharpness = self.param("sharpness", nn.initializers.constant(0.2), ())
        # exp(|s| (cos - 1)) minus its minimum over all views, including masked ones. Each exp
        # is close to 1, so without expm1, cancellation would leave two or three digits.
        weights = jnp.expm1(-jnp.abs(sharpness) * versine)
        return weights + ops.max_over_views(-weights)

    def _predict_density(self, geometry: Array, valid_view_count: Array) -> Array:
        transformer = RayTransformer(self.stored_positions, name="transformer")
        hidden = elu(Dense(16, name="density0")(transformer(geometry, valid_view_count > 1)))
        density = nn.relu(Dense(1, name="density1")(hidden)[..., 0].astype(jnp.float32))
        return density * (valid_view_count > 0)


def _aggregate_views(
    rgb: PerViewFeatures, features: PerViewFeatures, weights: Array, seen: Array, *direction: Array
) -> list[Array]:
    """Returns each sample's geometry features and its color."""
    weights, seen = weights[..., 0], seen[..., 0]
    x = _compute_consistency_features(rgb, features, weights, direction)
    x, visibility = _estimate_visibility(x, weights, seen)
    hidden = elu(Dense(16, name="blend0")(x, visibility[..., None], *direction))
    logits = Dense(1, name="blend2")(elu(Dense(8, name="blend1")(hidden)))
    return [_compute_geometry_features(x, visibility), ops.softmax_pool(logits, rgb, seen)]


def _compute_consistency_features(
    rgb: PerViewFeatures, features: PerViewFeatures, weights: PerViewScalars, direction: Any
) -> PerViewFeatures:
    """Combines per-view features with their mean and variance, which is low on a surface."""
    hidden = elu(Dense(16, name="direction0")(*direction))
    shifts = Dense(3 + features.shape[-1], (3,), name="direction1")(hidden)
    view_features = [
        ops.apply_fusion_barrier(ops.cast_activations(x + elu(shift)))
        for x, shift in zip((rgb, features), shifts, strict=True)
    ]
    means, variances = zip(*(ops.compute_moments(x, weights) for x in view_features), strict=True)
    hidden = elu(Dense(64, name="compare0")(*means, *variances, *view_features))
    return elu(Dense(32, name="compare1")(hidden))


def _estimate_visibility(
    x: PerViewFeatures, weights: PerViewScalars, mask: Array
) -> tuple[PerViewFeatures, PerViewScalars]:
    hidden = elu(Dense(32, name="refine0")(x, scale=weights))
    update, logit = Dense(33, (32,), name="refine1")(hidden)
    x = ops.apply_fusion_barrier(x + elu(update))
    initial_visibility = _compute_visibility(elu(logit), mask)
    hidden = elu(Dense(32, name="visibility0")(x, scale=initial_visibility))
    return x, _compute_visibility(Dense(1, name="visibility1")(hidden), mask)


def _compute_geometry_features(x: PerViewFeatures, visibility: PerViewScalars) -> Array:
    weights = _normalize_over_views(visibility)
    mean_weight = ops.sum_over_views(weights)[..., None] / len(weights)
    hidden = elu(Dense(64, name="geometry0")(*ops.compute_moments(x, weights), mean_weight))
    return elu(Dense(16, name="geometry1")(hidden))


def _compute_visibility(logit: Float[Array, "views rays samples 1"], mask: Array) -> PerViewScalars:
    return ops.apply_fusion_barrier(nn.sigmoid(logit[..., 0].astype(jnp.float32)) * mask)


def _normalize_over_views(weights: PerViewScalars) -> PerViewScalars:
    return ops.apply_fusion_barrier(weights / (ops.sum_over_views(weights) + 1e-8))
