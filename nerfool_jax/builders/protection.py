"""Builds the attack and the scorer of `protect` from a config."""

from dataclasses import fields, replace

import numpy as np

from nerfool_jax.builders.attack import make_recipe
from nerfool_jax.builders.attack_assets import AttackAssets
from nerfool_jax.builders.defense import make_defense
from nerfool_jax.builders.inputs import open_model
from nerfool_jax.config import AttackConfig, Config
from nerfool_jax.config.ineffective import GRADIENT_FIELDS, reject_ineffective_fields
from nerfool_jax.defenses.jpeg import JPEG
from nerfool_jax.defenses.transformations import Chain
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.protection.optimization import CaptureAttack, PerViewRecipe
from nerfool_jax.protection.schedule import Schedule
from nerfool_jax.protection.scoring import ProtectionScorer
from nerfool_jax.rendering.api import check_sources
from nerfool_jax.scenes.image_io import MIN_SIDE, format_size
from nerfool_jax.scenes.preprocessing import resample_scene

ATTACK_FIELDS = {"epsilon", "steps", "rays", "margin", "ensemble", "adaptive", *GRADIENT_FIELDS}
MAX_DEFAULT_TARGET_COUNT = 3
# The perturbation's resolution over the largest victim's, so that resizing barely attenuates it.
OVERSAMPLING = 2


def check_protection_config(config: Config) -> None:
    """Rejects the settings that `protect` would ignore, and budgets that protect nothing."""
    attack, reason = config.attack, "the protect command has its own attack, in the L-infinity norm"
    names = [
        f"attack.{field.name}"
        for field in fields(AttackConfig)
        if field.name not in ATTACK_FIELDS and getattr(attack, field.name) != field.default
    ]
    names += ["scene.sources"] * bool(config.scene.sources)
    reject_ineffective_fields(dict.fromkeys(names, reason))
    if not (attack.epsilon and attack.steps):
        raise UserError("protect needs attack.epsilon and attack.steps above 0.")
    if shared := set(config.protect.transfer) & {config.model.weights, *attack.ensemble}:
        raise UserError(f"protect.transfer lists {min(shared)}, which is optimized for. Remove it.")


def select_scored_views(config: Config, inputs: Inputs) -> Inputs:
    """Returns `inputs` with `scene.targets`, or else with a few evenly spaced test views."""
    if not inputs.scene.stored:
        raise UserError(f"scene.path: {config.scene.path} has no image files to protect.")
    if config.scene.targets:
        return inputs
    positions = np.linspace(0, len(inputs.sources) - 1, MAX_DEFAULT_TARGET_COUNT).round()
    pairs = enumerate(inputs.sources.items())
    return replace(inputs, sources=dict(pair for index, pair in pairs if index in positions))


def make_capture_attack(config: Config, inputs: Inputs, assets: AttackAssets) -> CaptureAttack:
    """Returns the attack on every view of `inputs.scene`."""
    attack, scene, (low, high) = config.attack, inputs.scene, config.protect.scales
    assert scene.stored
    working, largest = np.array(scene.cameras.size), scene.stored.largest_size
    height, width = np.minimum(working * high * OVERSAMPLING, largest).round().astype(int).tolist()
    window_height, window_width = (working * low).round().astype(int).tolist()
    window_size = window_height, window_width
    if min(window_size) < MIN_SIDE or np.greater(window_size, largest).any():
        raise UserError(
            f"protect.scales starts at {format_size(window_size)}, but the sides must be from "
            f"{MIN_SIDE} pixels to the images' {format_size(largest)}. Change it or scene.size."
        )
    models, source_count = (inputs.model, *assets.ensemble), config.scene.num_sources
    schedule = Schedule(scene, source_count, config.scene.source_norm, config.seed)
    recipe = PerViewRecipe(**vars(make_recipe(attack))).replace(steps=attack.steps * source_count)
    return CaptureAttack(
        scene=resample_scene(scene, (height, width)),
        window_size=window_size,
        models=models,
        schedule=schedule,
        settings=config.protect,
        epsilon=float(attack.epsilon),
        objective=assets.color_objective,
        recipe=recipe,
        margin=attack.margin,
        defense=make_defense(config.defense) if attack.adaptive else None,
        epoch_count=attack.steps,
    )


def make_protection_scorer(
    config: Config, inputs: Inputs, assets: AttackAssets
) -> ProtectionScorer:
    """Returns the scorer of the ensemble and of `protect.transfer`, which it loads and checks."""
    name = config.model.weights or type(inputs.model.network).__name__
    models = {name: inputs.model} | dict(zip(config.attack.ensemble, assets.ensemble, strict=True))
    for weights in config.protect.transfer:
        models[weights] = open_model(
            replace(config.model, weights=weights, options=()), config.seed
        )
        check_sources(models[weights], inputs.scene.views(next(iter(inputs.sources.values()))))
    quality = config.protect.jpeg
    steps = tuple(filter(None, [JPEG(quality) if quality else None, make_defense(config.defense)]))
    defense = Chain(steps) if steps else None
    return ProtectionScorer(config, inputs.scene, inputs.sources, models, defense)
