"""Builds the threat model from a config."""

from collections.abc import Callable

import numpy as np

from nerfool_jax.attacks.threat_models import L2, LInfinity, Masked, Poses, Threat
from nerfool_jax.config import AttackConfig

THREAT_MODELS: dict[str, Callable[[AttackConfig], Threat]] = {
    "linf": lambda attack: LInfinity(attack.epsilon, attack.surface),
    "l2": lambda attack: L2(attack.epsilon, attack.surface),
    "pose": lambda attack: Poses(attack.rotation, attack.translation),
}


def make_threat(
    attack: AttackConfig, view_count: int = 0, pixel_mask: np.ndarray | None = None
) -> Threat:
    """Returns the threat model. Given `view_count`, it obeys `attack.views` and `pixel_mask`."""
    threat = (attack.custom_threat or THREAT_MODELS[attack.threat])(attack)
    if not view_count or (not attack.views and pixel_mask is None):
        return threat
    view_mask = np.arange(view_count) < (attack.views or view_count)
    return Masked(
        threat, view_mask if pixel_mask is None else view_mask[:, None, None] & pixel_mask
    )
