"""Adapts trained parameters to a different number of samples per ray."""

from typing import Any

import jax


def rescale_density(layer: dict[str, Any], trained_count: int, sample_count: int) -> dict[str, Any]:
    """Rescales the dense `layer` that predicts optical thickness for a new sample spacing.

    The networks learn the product of density and interval length, so the layer is scaled by the
    ratio of the interval lengths with `sample_count` and with `trained_count` samples per ray.
    """
    scale = (trained_count - 1) / (sample_count - 1)
    return jax.tree.map(lambda parameter: parameter * scale, layer)
