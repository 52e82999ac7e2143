"""Constraints that involve several config fields."""

from typing import Any

from nerfool_jax.config.rules import check_quantized_budget
from nerfool_jax.errors import UserError


def check_consistency(config: Any) -> None:
    """Raises a `UserError` if the individually valid fields of a `Config` conflict."""
    model, attack = config.model, config.attack
    if not (model.weights or model.network or model.loader):
        raise UserError("model.weights must be given.")
    if attack.load and config.scene.sources:
        raise UserError("attack.load uses the saved source views. Remove scene.sources.")
    _check_attack_section(attack)
    if attack.surface == "images" and attack.threat != "pose":
        check_quantized_budget("attack.epsilon", attack.epsilon, attack.threat)
        for epsilon in config.audit.epsilons:
            check_quantized_budget("One of audit.epsilons", epsilon, attack.threat)
    if config.train.adversarial_steps and not (attack.epsilon or attack.threat == "pose"):
        raise UserError(
            "train.adversarial_steps is above 0, but attack.epsilon=0 perturbs nothing."
        )


def _check_attack_section(attack: Any) -> None:
    """Rejects the combinations in which a setting would be silently ignored."""
    default = type(attack)()
    conflicts = {
        "attack.color_weight and attack.depth_weight are both 0": not (
            attack.color_weight or attack.depth_weight
        ),
        "attack.depth_prior needs an attack.depth_weight above 0": (
            attack.depth_prior != "render" and not attack.depth_weight
        ),
        'attack.depth_maps and attack.depth_prior="maps" need each other': (
            bool(attack.depth_maps) != (attack.depth_prior == "maps")
        ),
        'attack.rotation and attack.translation need attack.threat="pose"': (
            attack.threat != "pose"
            and (attack.rotation, attack.translation) != (default.rotation, default.translation)
        ),
        'attack.poses needs attack.scope="universal"': attack.poses and attack.scope != "universal",
        "attack.load is scored as it was saved. Remove attack.views, mask, patch and goal": (
            attack.load and (attack.views or attack.mask or attack.patch or attack.goal)
        ),
        "attack.load is scored as it was saved, so attack.objective has no effect": (
            attack.load and attack.objective
        ),
        "attack.goal and attack.objective both replace the color loss; give one of the two": (
            attack.goal and attack.objective
        ),
        "attack.loss selects the color loss, which attack.goal or attack.objective replaces": (
            attack.loss != "mse" and (attack.goal or attack.objective)
        ),
        "attack.custom_threat replaces attack.threat; give one of the two": (
            attack.custom_threat and attack.threat != default.threat
        ),
        "attack.custom_optimizer replaces attack.optimizer; give one of the two": (
            attack.custom_optimizer and attack.optimizer != default.optimizer
        ),
        "attack.objective needs an attack.color_weight above 0, which is its weight": (
            attack.objective and not attack.color_weight
        ),
        'attack.export needs attack.surface="images" and attack.threat="linf", without a mask': (
            attack.export
            and (
                (attack.surface, attack.threat) != ("images", "linf")
                or attack.custom_threat
                or attack.mask
                or attack.patch
            )
        ),
        'attack.ground_truth needs attack.scope="view", and a loss on colors alone': (
            attack.ground_truth
            and (
                attack.scope != "view"
                or attack.loss == "features"
                or any((attack.goal, attack.objective, attack.depth_weight))
            )
        ),
        "attack.goal_mask needs an attack.goal": attack.goal_mask and not attack.goal,
        "attack.mask and attack.patch select pixels, which a pose attack does not change": (
            attack.threat == "pose" and (attack.mask or attack.patch)
        ),
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise UserError(f"{message}.")
