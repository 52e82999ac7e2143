"""Builds the victim's input transformations from a config."""

from nerfool_jax.config import DefenseConfig
from nerfool_jax.defenses.jpeg import JPEG
from nerfool_jax.defenses.resizing import Resize
from nerfool_jax.defenses.transformations import BitDepth, Blur, Chain, Defense, Noise, wrap_defense
from nerfool_jax.defenses.wavelet import Wavelet


def make_defense(config: DefenseConfig) -> Defense | None:
    """Returns the enabled defenses in the order in which they apply, or None."""
    candidates = (
        (config.noise > 0, Noise(float(config.noise))),
        (config.blur > 0, Blur(config.blur)),
        (config.resize < 1, Resize(config.resize)),
        (config.wavelet > 0, Wavelet(float(config.wavelet))),
        (config.bits < 8, BitDepth(config.bits)),
        (config.jpeg > 0, JPEG(config.jpeg)),
        (config.custom is not None, wrap_defense(config.custom)),
    )
    defenses = tuple(defense for is_enabled, defense in candidates if is_enabled)
    return Chain(defenses) if defenses else None
