"""Builds the arguments of `run_attack` from a config."""

from typing import Any

import jax

from nerfool_jax.attacks.auto_pgd import AutoPGD
from nerfool_jax.attacks.black_box import DCTSearch, RandomSearch
from nerfool_jax.attacks.depth_priors import DepthMaps
from nerfool_jax.attacks.objectives import DepthError, Objective, Targeted, WeightedSum
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.target_samplers import BetweenViews, OneView
from nerfool_jax.builders.attack_assets import AttackAssets
from nerfool_jax.builders.defense import make_defense
from nerfool_jax.builders.threat import make_threat
from nerfool_jax.config import AttackConfig, Config
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.evaluation.victim import Victim
from nerfool_jax.geometry.trajectories import average_cameras
from nerfool_jax.models.protocol import Rendering

MONOCULAR_POSE_COUNT = 6  # At which a universal attack runs the monocular depth model.


def make_attack_arguments(
    config: Config, inputs: Inputs, assets: AttackAssets, view_index: int, victim: Victim
) -> dict[str, Any]:
    """Returns `run_attack`'s `target` and keyword arguments, to attack that target view.

    If all views share one perturbation, the result does not depend on `view_index`.
    """
    attack, scene = config.attack, inputs.scene
    target: BetweenViews | OneView
    if attack.scope == "universal":
        cameras = scene.cameras[scene.known_views(exclude=tuple(inputs.sources))]
        target = BetweenViews(jax.device_put(cameras), attack.poses, attack.margin)
    elif attack.scope == "central":
        target = OneView(average_cameras(victim.sources.cameras), attack.margin)
    else:
        target = OneView(scene.camera(view_index), attack.margin)
        if attack.ground_truth:
            image = jax.device_put(scene.image(view_index))
            target = target.replace(clean_render=Rendering(image, 0 * image[..., 0]))

    color_loss: Objective = assets.color_objective
    if assets.custom_objective:
        color_loss = assets.custom_objective.objective
    if assets.goal is not None:
        camera = scene.camera(view_index if attack.scope == "view" else victim.source_indices[0])
        color_loss = Targeted(camera, assets.goal, assets.goal_mask, attack.transparency)
    terms = [(float(attack.color_weight), color_loss)]
    if attack.depth_weight:
        prior = _make_depth_prior(assets, victim, target, config.seed)
        terms.append((float(attack.depth_weight), DepthError(prior)))

    return {
        "target": target,
        "threat": make_threat(attack, len(victim.source_indices), assets.mask),
        "objective": WeightedSum(tuple(terms)),
        "recipe": assets.custom_recipe or make_recipe(attack),
        "ensemble": assets.ensemble,
        "defense": make_defense(config.defense) if attack.adaptive else None,
    }


def make_recipe(attack: AttackConfig) -> Recipe:
    """Returns the optimizer that `attack.optimizer` names."""
    if search := {"search": RandomSearch, "dct": DCTSearch}.get(attack.optimizer):
        return search(attack.steps, attack.rays, restarts=attack.restarts)
    if attack.optimizer in ("fgsm", "noise"):
        baseline = Recipe.fgsm() if attack.optimizer == "fgsm" else Recipe.noise()
        return baseline.replace(rays=attack.rays, restarts=attack.restarts, jitter=attack.jitter)
    has_momentum = attack.optimizer != "sign"
    return (AutoPGD if attack.optimizer == "apgd" else Recipe)(
        steps=attack.steps,
        rays=attack.rays,
        step_size=attack.step_size,
        relative_step=attack.relative_step,
        final_step=attack.final_step,
        beta1=attack.beta1 if has_momentum else 0.0,
        beta2=attack.beta2 if has_momentum else 0.0,
        adam_epsilon=attack.adam_epsilon,
        restarts=attack.restarts,
        smoothing=attack.smoothing,
        jitter=attack.jitter,
    )


def can_reuse_clean_render(config: Config) -> bool:
    """Returns whether the view's clean render holds all that a clean pass per step would compute.

    It must cover every pixel and be undefended. It has no outputs of other ensemble members, and
    only the color and depth that the built-in objectives read.
    """
    attack = config.attack
    is_complete = attack.scope == "view" and config.stride == 1 and not make_defense(config.defense)
    return is_complete and not (attack.ensemble or attack.objective or attack.ground_truth)


def _make_depth_prior(
    assets: AttackAssets, victim: Victim, target: BetweenViews | OneView, seed: int
) -> DepthMaps | None:
    if assets.depth_maps:
        maps = [assets.depth_maps[index] for index in victim.source_indices]
        cameras = victim.sources.cameras
        return DepthMaps.scaled_to(victim.model, victim.undefended_encoding, cameras, maps)
    if not assets.depth_estimator:
        return None
    if isinstance(target, BetweenViews):
        keys = jax.random.split(jax.random.key(seed), MONOCULAR_POSE_COUNT)
        cameras = jax.vmap(target.sample_camera)(keys)
    else:
        cameras = jax.tree.map(lambda leaf: leaf[None], target.camera)
    return DepthMaps.estimated(
        victim.model, victim.undefended_encoding, cameras, assets.depth_estimator
    )
