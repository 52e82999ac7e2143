"""Builds the victim, the scorer and the evaluator from a config."""

from functools import partial

from nerfool_jax.builders.attack import can_reuse_clean_render, make_attack_arguments
from nerfool_jax.builders.attack_assets import AttackAssets
from nerfool_jax.builders.defense import make_defense
from nerfool_jax.config import Config
from nerfool_jax.evaluation.evaluator import AttackSpec, Evaluator
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.evaluation.scoring import Scorer
from nerfool_jax.evaluation.victim import Victim
from nerfool_jax.runs.records import RENDER_KINDS
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.runtime.timing import Stopwatch
from nerfool_jax.scenes.scene import Scene


def make_evaluator(
    config: Config,
    inputs: Inputs,
    assets: AttackAssets | None,
    stopwatch: Stopwatch,
    listener: Listener,
) -> Evaluator:
    """Returns the evaluator of an attack, or without `assets` that of clean renders only."""
    attack, kind_count = None, 1
    if assets:
        attack = AttackSpec(
            partial(make_attack_arguments, config, inputs, assets),
            config.seed,
            is_shared=config.attack.scope != "view" and not config.attack.load,
            reuses_clean_render=can_reuse_clean_render(config),
        )
        kind_count = 4 if config.attack.components else 2
    victim_factory, scorer = partial(make_victim, config, inputs), make_scorer(config, inputs.scene)
    kinds = RENDER_KINDS[:kind_count]
    return Evaluator(inputs, victim_factory, attack, kinds, scorer, stopwatch, listener)


def make_victim(config: Config, inputs: Inputs, source_indices: tuple[int, ...]) -> Victim:
    """Returns the model with those source views, behind the config's defense."""
    sources, defense = inputs.scene.views(source_indices), make_defense(config.defense)
    surface, stride = config.attack.surface, config.stride
    return Victim(inputs.model, source_indices, sources, defense, surface, stride, config.seed)


def make_scorer(config: Config, scene: Scene) -> Scorer:
    """Returns the scorer of the config's metrics, whose weights it downloads if necessary."""
    return Scorer(scene, config.metrics, config.stride, config.crop)
