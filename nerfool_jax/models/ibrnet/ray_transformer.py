"""IBRNet's ray transformer, which lets each sample's density depend on the rest of its ray."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.attention import RayAttention
from nerfool_jax.models.layers.normalization import LayerNorm


class RayTransformer(nn.Module):
    """One self-attention layer over a ray's samples, with sinusoidal positional encoding."""

    stored_positions: bool  # Whether the position table is a (frozen) parameter.

    @nn.compact
    def __call__(
        self, x: Float[Array, "rays samples width"], query_mask: Bool[Array, "rays samples"]
    ) -> Float[Array, "rays samples width"]:
        table = compute_position_table(*x.shape[1:])[None]
        if self.stored_positions:
            table = jax.lax.stop_gradient(self.param("positions", lambda _: table))
        x = ops.cast_activations(x + table)
        x += RayAttention(output_bias=False, name="attention")(x, query_mask)[0]
        return LayerNorm(name="norm")(x)


def compute_position_table(samples: int, width: int) -> Float[Array, "samples width"]:
    """Returns interleaved sines and cosines of the sample index (not of the depth)."""
    angles = np.arange(samples)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    table = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    return jnp.asarray(table.reshape(samples, width), jnp.float32)


def stretch_position_table(table: Float[Array, "samples width"], count: int) -> np.ndarray:
    """Resamples `table` to `count` rows that span the same range of phases."""
    values = np.asarray(table, float)
    wrapped = np.arctan2(values[:, ::2], values[:, 1::2])
    # Unwrap the phases: they increase monotonically, by less than 2 pi per row.
    steps = (np.diff(wrapped, axis=0) + 1e-3) % (2 * np.pi) - 1e-3
    angles = wrapped[0] + np.cumsum(np.pad(steps, ((1, 0), (0, 0))), axis=0)
    rows, indices = np.linspace(0, len(values) - 1, count), np.arange(len(values))
    angles = np.stack([np.interp(rows, indices, column) for column in angles.T], axis=-1)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(count, -1).astype(np.float32)
