"""The settings of a run. Importing this does not import JAX, so `--help` and errors are fast."""

from nerfool_jax.config.presets import (
    BLENDER_SCENES,
    PAPER_ATTACK,
    defaults,
    list_shipped_configs,
    start_from,
)
from nerfool_jax.config.rules import Split
from nerfool_jax.config.schema import (
    AttackConfig,
    Config,
    DefenseConfig,
    ModelConfig,
    ProtectConfig,
    SceneConfig,
    TrainConfig,
    iterate_fields,
)
from nerfool_jax.config.traversal import replace_fields

__all__ = [
    "BLENDER_SCENES",
    "PAPER_ATTACK",
    "AttackConfig",
    "Config",
    "DefenseConfig",
    "ModelConfig",
    "ProtectConfig",
    "SceneConfig",
    "Split",
    "TrainConfig",
    "defaults",
    "iterate_fields",
    "list_shipped_configs",
    "replace_fields",
    "start_from",
]
