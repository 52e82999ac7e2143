"""IBRNet's implementation of the model protocol."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxtyping import Array

from nerfool_jax.geometry.cameras import Rays
from nerfool_jax.models.coarse_fine import CoarseFineNetwork
from nerfool_jax.models.field_ranges import UNIT_INTERVAL
from nerfool_jax.models.ibrnet.aggregator import Aggregator
from nerfool_jax.models.ibrnet.ray_transformer import compute_position_table, stretch_position_table
from nerfool_jax.models.protocol import Encoding
from nerfool_jax.models.resampling import rescale_density


@dataclass(frozen=True)
class IBRNet(CoarseFineNetwork):
    """Image-based rendering network. See `CoarseFineNetwork` for the inherited fields.

    Attributes:
        anti_alias: Whether pooling weights each view by its angular proximity to the target ray.
        stored_positions: Whether the parameters include the positional encoding table.
        background: The background's gray level, from 0 (black) to 1 (white).
    """

    anti_alias: bool = field(default=True, metadata=UNIT_INTERVAL)
    stored_positions: bool = field(default=False, metadata=UNIT_INTERVAL)
    background: int = field(default=0, metadata=UNIT_INTERVAL)

    def make_ray_network(self, training: bool) -> Aggregator:
        """Returns the aggregator, which is the same in training and inference."""
        return Aggregator(self.anti_alias, self.stored_positions, self.background)

    def resample(self, params: Any, samples: int) -> tuple[Self, Any]:
        """Returns the network and parameters that render the same field with `samples`.

        The positional encoding depends on the sample index, so its table is resampled too.
        """
        network, params = replace(self, samples=samples, stored_positions=True), dict(params)
        for name, (_, trained_count) in self._passes.items():
            layers, (_, sample_count) = params[name], network._passes[name]
            table = layers["transformer"].get(
                "positions", compute_position_table(trained_count, 16)[None]
            )
            table = stretch_position_table(table[0], sample_count)[None]
            params[name] = layers | {
                "density1": rescale_density(layers["density1"], trained_count, sample_count),
                "transformer": layers["transformer"] | {"positions": table},
            }
        return network, params

    def sample_colors(self, params: Any, encoding: Encoding, rays: Rays, depths: Array) -> Array:
        """Returns the last pass's colors (rays, samples, 3) at `depths` (rays, samples)."""
        *_, last_pass = self._passes
        return self._render_pass(params, encoding, rays, last_pass, depths, None)[0].samples.rgb
