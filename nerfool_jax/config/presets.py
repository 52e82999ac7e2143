"""Base settings for config files: the defaults, their variants, and the shipped configs."""

import dataclasses
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from nerfool_jax.config.schema import AttackConfig, Config, TrainConfig
from nerfool_jax.errors import UserError

PACKAGE = Path(__file__).parents[1]
# The shipped configs are inside the installed package, and next to the package in a checkout.
CONFIG_DIRECTORY = (
    PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
)
BLENDER_SCENES = ("chair", "drums", "ficus", "hotdog", "lego", "materials", "mic", "ship")

# The attack of the paper's section 4.1, with the reference's 512 rays and PyTorch's Adam.
PAPER_ATTACK = AttackConfig(
    surface="features",
    steps=500,
    rays=512,
    step_size=1e-3,
    relative_step=False,
    final_step=1.0,
    beta1=0.9,
    beta2=0.999,
    adam_epsilon=1e-8,
    transparency=0.0,
)
# More steps, with a step size that starts at the diameter of the epsilon ball and decays further.
STRONG_ATTACK = AttackConfig(steps=500, step_size=2.0, final_step=0.03, beta2=0.9)
# For large images, where the encoder dominates a step: few steps with a low-variance gradient.
QUICK_ATTACK = AttackConfig(steps=18, rays=3072, step_size=2.0, beta1=0.8, smoothing=2.0)
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "paper": {"attack": PAPER_ATTACK},
    "quick": {"attack": QUICK_ATTACK},
    "strong": {"attack": STRONG_ATTACK},
    "adversarial": {"train": TrainConfig(adversarial_steps=1)},
}


class Preset(ConfigDict):
    """A `ConfigDict` whose `base` holds its initial values, to detect what a config file sets."""

    base: ConfigDict

    def __init__(self, settings: dict[str, Any] | None = None, *args: Any, **kwargs: Any):
        super().__init__(settings, *args, **kwargs)
        object.__setattr__(self, "base", ConfigDict(self.to_dict()))


def defaults(variant: str = "") -> ConfigDict:
    """Returns the default of every field.

    Args:
        variant: "paper", "quick" or "strong" for that attack preset, "adversarial" for adversarial
            training, or "" for none.
    """
    if variant not in VARIANTS:
        choices = ", ".join(f":{name}" for name in VARIANTS if name)
        raise UserError(f"--config: there is no variant :{variant}. Use {choices}, or none.")
    settings: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Config)}
    del settings["origin"]
    return Preset({
        name: vars(value) if dataclasses.is_dataclass(value) else value
        for name, value in (settings | VARIANTS[variant]).items()
    })  # fmt: skip


def start_from(name: str, variant: str = "", **arguments: Any) -> ConfigDict:
    """Returns the settings of the shipped config `name`, as a base for another config.

    `variant` and `arguments` are passed to its `get_config`.
    """
    get_config = runpy.run_path(str(list_shipped_configs()[name]))["get_config"]
    return Preset(get_config(variant, **arguments).to_dict())


def list_shipped_configs() -> dict[str, Path]:
    """Returns {config name: file}, sorted by name."""
    return {file.stem: file for file in sorted(CONFIG_DIRECTORY.glob("*.py"))}
