"""Multi-head self-attention among the samples of a ray."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.dense import DenseParameters

HEAD_COUNT = 4


class RayAttention(nn.Module):
    """Self-attention over the sample axis, with `HEAD_COUNT` heads."""

    output_bias: bool
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rays samples width"],
        query_mask: Bool[Array, "rays samples"] | None = None,
    ) -> tuple[Float[Array, "rays samples width"], Float[Array, "rays samples"]]:
        """Returns the update, and the first query's attention weights, averaged over the heads.

        Where `query_mask` is False, the query is zero, so that sample averages all the values.
        """
        width = x.shape[-1]

        def project(x: Array, name: str, use_bias: bool = False) -> Array:
            return ops.dense([x], *DenseParameters(width, width, use_bias, name=name)())[0]

        query, key, value = (
            project(x, name).reshape(*x.shape[:2], HEAD_COUNT, -1)
            for name in ("query", "key", "value")
        )
        if query_mask is not None:
            query *= query_mask[..., None, None]
        dropout_key = self.make_rng("dropout") if self.dropout else None
        attended = ops.attention(query, key, value, self.dropout, dropout_key).reshape(x.shape)

        # Fused attention returns no weights, so this one row is computed separately.
        logits = (query[:, :1].astype(jnp.float32) * key).sum(axis=-1) / query.shape[-1] ** 0.5
        first_weights = nn.softmax(logits, axis=1).mean(axis=-1)
        return project(attended, "output", self.output_bias), first_weights
