"""GNT's ray network: alternating view attention and ray attention, without volume rendering.

Varma T et al., "Is Attention All That NeRF Needs?", ICLR 2023.
"""

import re
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Rays
from nerfool_jax.models.epipolar import Observations
from nerfool_jax.models.gnt.view_attention import ViewAttention
from nerfool_jax.models.layers.attention import RayAttention
from nerfool_jax.models.layers.dense import Dense
from nerfool_jax.models.layers.fusion import apply_block
from nerfool_jax.models.layers.normalization import LayerNorm
from nerfool_jax.models.layers.scan import scan_blocks
from nerfool_jax.models.protocol import RayOutputs

# These prefixes are stored in checkpoints. "place" names the positional encoding's MLP.
LAYER_PARAMETER_NAME = re.compile(r"(views|place|ray)(\d+)(_\w+)")

Tokens = Float[Array, "rays samples width"]
SampleWeights = Float[Array, "rays samples"]


class Context(NamedTuple):
    """The inputs that all layers share."""

    views: Float[Array, "views rays samples width"]
    observations: Observations
    position_features: list[Array]


class Layers(nn.Module):
    """Consecutive layers. Even-indexed layers add the positional encoding."""

    indices: range
    dropout: float

    @nn.compact
    def __call__(
        self, state: tuple[Tokens, SampleWeights], context: Context
    ) -> tuple[Tokens, SampleWeights]:
        """`state` holds the tokens, and the attention weights of the latest layer."""
        x, weights = state
        observations = context.observations
        view_inputs = context.views, observations.seen[..., None], *observations.direction_features
        for index in self.indices:
            block = partial(_attend_to_views, index, self.dropout)
            position_features = () if index % 2 else context.position_features
            x, normalized = apply_block(self, block, x, *view_inputs, *position_features)
            ray_attention = RayAttention(True, self.dropout, name=f"ray{index}_attention")
            update, weights = ray_attention(normalized)
            block = partial(_add_and_feed_forward, f"ray{index}", self.dropout)
            (x,) = apply_block(self, block, x, update)
        return x, weights


def _attend_to_views(
    index: int,
    dropout: float,
    x: Tokens,
    views: Array,
    seen: Array,
    direction_difference: Array,
    cosine: Array,
    *position_features: Array,
) -> list[Tokens]:
    """Returns the tokens before layer `index`'s ray attention, and that attention's input."""
    width, normalized = x.shape[-1], LayerNorm(name=f"views{index}_norm")(x)
    view_attention = ViewAttention(dropout, name=f"views{index}_attention")
    update = view_attention(normalized, views, seen[..., 0], (direction_difference, cosine))
    (x,) = _add_and_feed_forward(f"views{index}", dropout, x, update)
    if position_features:
        hidden = Dense(width, name=f"place{index}_hidden")(x, *position_features)
        x = Dense(width, name=f"place{index}_output")(nn.relu(hidden))
    return [x, LayerNorm(name=f"ray{index}_norm")(x)]


def _add_and_feed_forward(name: str, dropout: float, x: Tokens, update: Tokens) -> list[Tokens]:
    """Adds an attention's `update` to `x`, and then the feed-forward block's."""

    def apply_dropout(x: Array) -> Array:
        return nn.Dropout(dropout, deterministic=False)(x)

    x = ops.apply_fusion_barrier(x + apply_dropout(update))
    normalized = LayerNorm(name=f"{name}_hidden_norm")(x)
    hidden = nn.relu(Dense(4 * x.shape[-1], name=f"{name}_hidden")(normalized))
    update = Dense(x.shape[-1], name=f"{name}_output")(apply_dropout(hidden))
    return [ops.apply_fusion_barrier(x + apply_dropout(update))]


class Transformer(nn.Module):
    """Maps observations to ray outputs and per-sample attention weights."""

    depth: int
    width: int
    dropout: float

    @nn.compact
    def __call__(
        self, observations: Observations, rays: Rays, depths: Float[Array, "rays samples"]
    ) -> tuple[RayOutputs, SampleWeights]:
        hidden = nn.relu(Dense(self.width, name="embed0")(observations.rgb, observations.features))
        views = ops.apply_fusion_barrier(Dense(self.width, name="embed1")(hidden))
        # World coordinates, so a scene must be scaled and centered as in training.
        directions = rays.directions / jnp.linalg.norm(rays.directions, axis=-1, keepdims=True)
        position_features = [
            ops.cast_activations(ops.fourier_features(vectors, interleaved=True))
            for vectors in (rays.points(depths), directions[:, None])
        ]
        state = ops.max_over_views(views), jnp.zeros_like(depths)
        x, weights = self._apply_layers(state, Context(views, observations, position_features))

        pooled = LayerNorm(epsilon=1e-5, name="norm")(x).mean(axis=1)
        rgb = Dense(3, name="color")(pooled)
        # GNT predicts no density, so the last layer's attention provides the sample weights.
        return RayOutputs(rgb, (weights * depths).sum(axis=1), jnp.ones(len(rgb), bool)), weights

    def _apply_layers(
        self, state: tuple[Tokens, SampleWeights], context: Context
    ) -> tuple[Tokens, SampleWeights]:
        """Scans over pairs of layers, since even and odd layers differ."""
        pair_count = 0 if self.is_initializing() else self.depth // 2
        if pair_count:
            state = scan_blocks(
                Layers(range(2), self.dropout, parent=None),
                [self._get_pair_params(pair_index) for pair_index in range(pair_count)],
                state,
                context,
                dropout_key=self.make_rng("dropout") if self.dropout else None,
            )
        remaining_layers = Layers(range(2 * pair_count, self.depth), self.dropout)
        nn.share_scope(self, remaining_layers)
        return remaining_layers(state, context)

    def _get_pair_params(self, pair_index: int) -> dict[str, Any]:
        """Returns the parameters of layer pair `pair_index`, renamed to layers 0 and 1."""
        return {
            f"{match[1]}{int(match[2]) % 2}{match[3]}": params
            for name, params in self.variables["params"].items()
            if (match := LAYER_PARAMETER_NAME.fullmatch(name)) and int(match[2]) // 2 == pair_index
        }
