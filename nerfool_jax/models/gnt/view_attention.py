"""GNT's attention across source views, with a separate softmax per channel."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.dense import Dense, DenseParameters, fold_weights


class ViewAttention(nn.Module):
    """With keys k = views K, values k V, and an offset p for each view's direction:

        logits = MLP(k - x Q + p),  output = sum over views of softmax(logits) (k V + p).

    The MLP's first layer S reduces the width eightfold. Folding K, Q and p's last layer into S and
    V leaves one wide matmul per view, and neither k nor p is computed.
    """

    dropout: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rays samples width"],
        views: Float[Array, "views rays samples width"],
        seen: Bool[Array, "views rays samples"],
        direction_features: tuple[Array, Array],
    ) -> Float[Array, "rays samples width"]:
        width, hidden_width = x.shape[-1], x.shape[-1] // 8
        query, key, value = (
            DenseParameters(width, width, name=name)()[0] for name in ("query", "key", "value")
        )
        offset, offset_bias = DenseParameters(hidden_width, width, True, name="direction1")()
        score, score_bias = DenseParameters(width, hidden_width, True, name="score0")()
        kernel = jnp.block(
            [
                [fold_weights(key, value), fold_weights(key, score)],
                [offset, fold_weights(offset, score)],
            ]
        )
        bias = jnp.concatenate([offset_bias, fold_weights(offset_bias, score) + score_bias])

        direction = nn.relu(Dense(hidden_width, name="direction0")(*direction_features))
        values, hidden = ops.dense([views, direction], kernel, bias, split_indices=[width])
        (queries,) = ops.dense([x], fold_weights(query, score))
        hidden -= ops.broadcast_over_views(queries, len(views))
        logits = Dense(width, name="score1")(nn.relu(hidden))
        # Attention weights are per value, so dropout on values equals dropout on weights.
        values = nn.Dropout(self.dropout, deterministic=False)(values)
        return Dense(width, name="output")(ops.softmax_pool(logits, values, seen))
