"""The attacks of an audit, as changes to its config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nerfool_jax.attacks.problem import get_default_ray_count
from nerfool_jax.config import AttackConfig, Config, DefenseConfig
from nerfool_jax.config.ineffective import STEP_FIELDS
from nerfool_jax.config.presets import STRONG_ATTACK
from nerfool_jax.config.schema import MAX_RAYS
from nerfool_jax.evaluation.inputs import Inputs

RAY_FACTOR = 4  # Of the long worst-case attack. A robust model needs a gradient with less noise.
# PSNR is a function of the squared error alone.
SCORED_LOSS_FIELDS = (
    "loss", "objective", "color_weight", "depth_weight", "depth_prior", "depth_maps", "ensemble",
)  # fmt: skip

Settings = dict[str, Any]  # By dotted field name.


def list_audit_attacks(config: Config, inputs: Inputs) -> Iterator[tuple[str, Settings]]:
    """Yields each attack's name and settings, once for each of its budgets."""
    attack = config.attack
    adam = {"optimizer": "adam", "adaptive": True, "custom_optimizer": None, "ground_truth": False}
    attacks: dict[str, Settings] = {
        "adam": {},
        # The transparency term can weaken an attack on a model whose rays stay opaque.
        "sign": {"optimizer": "sign", "transparency": 0.0},
        **{name: {"optimizer": name} for name in ("fgsm", "noise", "search", "dct")},
    }
    if attack.custom_optimizer:
        attacks["custom"] = {"custom_optimizer": attack.custom_optimizer}
    if config.defense != DefenseConfig():
        attacks["oblivious"] = {"adaptive": False}
    if attack.scope == "view":  # A shared perturbation has no single ground truth.
        attacks["ground_truth"] = {name: getattr(AttackConfig, name) for name in SCORED_LOSS_FIELDS}
        attacks["ground_truth"] |= {"ground_truth": True, "margin": config.crop}

    long_attacks: dict[str, Settings] = {"doubled": {"steps": 2 * attack.steps}}
    schedule = {name: getattr(STRONG_ATTACK, name) for name in STEP_FIELDS}
    schedule["steps"] = config.audit.steps
    if config.audit.steps:
        long_attacks["apgd"] = schedule | {"optimizer": "apgd"}
    if config.audit.steps and "ground_truth" in attacks:
        ray_count = attack.rays or get_default_ray_count(inputs.scene.cameras.size)
        rays = {"rays": 0 if inputs.model.renders_images else min(RAY_FACTOR * ray_count, MAX_RAYS)}
        long_attacks["ground_truth_long"] = attacks["ground_truth"] | schedule | rays

    budgets = sorted({*config.audit.epsilons, attack.epsilon} - {0})
    for epsilon, group in [*((e, attacks) for e in budgets), (attack.epsilon, long_attacks)]:
        for name, changes in group.items():
            fields = adam | changes | {"epsilon": float(epsilon)}
            yield name, {f"attack.{field}": value for field, value in fields.items()}


def make_transfer_settings(config: Config, run_directory: Path) -> Settings:
    """Returns the settings that score the perturbations in `run_directory`."""
    attack = AttackConfig(surface=config.attack.surface, load=str(run_directory))
    return {"attack": attack, "scene.sources": ()}
