"""MVSNeRF's radiance field MLP."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.dense import Dense, DenseParameters, fold_weights
from nerfool_jax.models.layers.fusion import apply_block

SKIP_LAYER = 5  # The layer with a skip connection from the positional encoding.


class RadianceMLP(nn.Module):
    """Maps volume positions in [0, 1], features and view directions to thickness and color."""

    depth: int
    width: int

    @nn.compact
    def __call__(
        self,
        normalized_positions: Float[Array, "rays samples 3"],
        volume_features: Float[Array, "rays samples 20"],
        directions: Float[Array, "rays 3"],
    ) -> tuple[Float[Array, "rays samples"], Float[Array, "rays samples 3"]]:
        position = ops.fourier_features(normalized_positions, interleaved=False)
        block = partial(_apply_layers, self.depth, self.width)
        density, logits = apply_block(self, block, position, volume_features, directions[:, None])
        return density[..., 0], nn.sigmoid(logits.astype(jnp.float32))


def _apply_layers(
    depth: int, width: int, position: Array, volume_features: Array, directions: Array
) -> list[Array]:
    """Returns the density and the color's logits."""
    x, gain = position, ops.apply_fusion_barrier(Dense(width, name="gain")(volume_features))
    for layer in range(depth):
        inputs = (position, x) if layer == SKIP_LAYER else (x,)
        x = nn.relu(Dense(width, name=f"layer{layer}")(*inputs) * gain)
    density = nn.relu(Dense(1, name="density")(x))

    # No activation separates these two layers, so they are folded into one.
    feature, feature_bias = DenseParameters(width, width, True, name="feature")()
    view, view_bias = DenseParameters(width + 3, width // 2, True, name="view")()
    from_feature, from_direction = jnp.split(view, [width])
    kernel = jnp.concatenate([fold_weights(feature, from_feature), from_direction])
    bias = fold_weights(feature_bias, from_feature) + view_bias
    hidden = nn.relu(ops.dense([x, directions], kernel, bias)[0])
    return [density, Dense(3, name="color")(hidden)]
