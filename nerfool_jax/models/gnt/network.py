"""GNT's implementation of the model protocol."""

from dataclasses import dataclass, field

from nerfool_jax.models.coarse_fine import CoarseFineNetwork
from nerfool_jax.models.field_ranges import LAYER_COUNT, NON_NEGATIVE, UNIT_INTERVAL
from nerfool_jax.models.gnt.transformer import Transformer


@dataclass(frozen=True)
class GNT(CoarseFineNetwork):
    """Generalizable NeRF Transformer. See `CoarseFineNetwork` for the inherited fields.

    Attributes:
        depth: The number of layers, each with one view transformer and one ray transformer.
        width: The token width.
        dropout: The dropout rate, applied in training only.
    """

    fine_features: int = field(default=0, metadata=NON_NEGATIVE)
    samples: int = 192
    depth: int = field(default=8, metadata=LAYER_COUNT)
    width: int = 64
    dropout: float = field(default=0.1, metadata=UNIT_INTERVAL)

    @property
    def ray_cost(self) -> float:
        """The memory cost of one ray, relative to IBRNet's."""
        return 4 * (self.samples / GNT.samples) * (self.width / GNT.width)

    def make_ray_network(self, training: bool) -> Transformer:
        """Returns the transformer, with dropout if `training`."""
        return Transformer(self.depth, self.width, self.dropout if training else 0.0)
