"""The definition of evaluating a radiance field at the samples of rays."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float

from nerfool_jax.ops.dispatch import Op, get_ops_name

MIN_TRANSMITTANCE = 1e-4  # What lies behind it changes an 8-bit color by under 0.03 levels.

Depths = Float[Array, "rays samples"]
FieldValues = tuple[Float[Array, "rays samples"], Float[Array, "rays samples 3"]]
Field = Callable[[Any, Depths], FieldValues]

# Set where only colors and depths are read, and nothing is differentiated.
allow_early_termination = jax.make_user_context(False)


@Op
def march_rays(query_field: Field, rays: Any, depths: Depths) -> FieldValues:
    """Returns `query_field(rays, depths)`: each sample's optical thickness and color.

    Samples must be independent. Under `allow_early_termination(True)`, the thickness may be zero
    for those that lie behind a transmittance of `MIN_TRANSMITTANCE`.
    """
    return query_field(rays, depths)


def is_marching_chunked() -> bool:
    """Whether `march_rays` forms its own chunks, which are fuller the more rays it is given."""
    return allow_early_termination.value and get_ops_name() in march_rays.implementations
