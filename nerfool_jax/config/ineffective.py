"""Finds the fields that have no effect given the other fields. Setting one is an error."""

from typing import Any

from nerfool_jax.errors import UserError

ADAM_DECAY_FIELDS = ("beta1", "beta2")
STEP_FIELDS = ("step_size", "relative_step", "final_step", "adam_epsilon", *ADAM_DECAY_FIELDS)
GRADIENT_FIELDS = (*STEP_FIELDS, "smoothing", "transparency", "jitter")
# The only attack fields that are read when `attack.load` is set.
LOAD_FIELDS = ("load", "surface", "components")
THREAT_FIELDS = ("epsilon", "surface", "threat", "rotation", "translation", "custom_threat")
COMMAND_SECTIONS = ("train", "audit", "video", "protect")


def find_ineffective_fields(config: Any) -> dict[str, str]:
    """Returns {dotted name: reason}. `config` is a `Config`, or a `ConfigDict` of all fields."""
    scene, model, attack, defense = config.scene, config.model, config.attack, config.defense
    optimizer = attack.optimizer
    is_defended = defense.noise or defense.blur or defense.bits != 8 or defense.jpeg
    is_defended = is_defended or defense.resize != 1 or defense.wavelet or defense.custom
    fields: dict[str, str] = {}

    def add_fields(condition: Any, section: str, names: Any, reason: str) -> None:
        if condition:
            fields.update({f"{section}.{name}": reason for name in names})

    add_fields(model.weights or model.loader, "model", ("network",),
        "the architecture comes from model.weights or model.loader")  # fmt: skip
    add_fields(model.loader, "model", ("options",), "the architecture comes from model.loader")
    add_fields(not model.weights, "model", ("trained_samples",), "model.weights is empty")
    add_fields(scene.depth_range and not config.train.data, "scene", ("view_margins",),
        "scene.depth_range sets the depths")  # fmt: skip
    add_fields(not config.train.adversarial_steps, "train", ("adversarial_step_size",),
        "train.adversarial_steps is 0")  # fmt: skip
    attack_rules = [
        (attack.threat == "pose", ("epsilon", "surface", "smoothing"),
         'attack.threat="pose" changes no pixel'),
        (attack.threat != "pose", ("rotation", "translation"), 'attack.threat is not "pose"'),
        (attack.surface == "features", ("smoothing",), 'attack.surface is "features"'),
        (optimizer == "sign", ADAM_DECAY_FIELDS, 'attack.optimizer="sign" has no momentum'),
        (optimizer in ("search", "dct"), GRADIENT_FIELDS,
         f'attack.optimizer="{optimizer}" takes no gradient'),
        (optimizer == "fgsm", ("steps", *STEP_FIELDS, "smoothing"),
         'attack.optimizer="fgsm" takes one fixed step'),
        (optimizer == "noise", ("steps", *GRADIENT_FIELDS),
         'attack.optimizer="noise" takes no step'),
        (optimizer == "noise" and attack.restarts == 1, ("rays", "margin", "poses"),
         'attack.optimizer="noise" renders no ray without attack.restarts'),
        (attack.objective, ("transparency",), "attack.objective replaces that term"),
        (attack.loss == "features", ("transparency",), 'attack.loss is "features"'),
        (attack.loss == "features" and not attack.depth_weight,
         ("rays", "margin", "poses", "jitter", "smoothing"), 'attack.loss is "features"'),
        (not attack.color_weight, ("transparency", "goal", "loss"), "attack.color_weight is 0"),
        (attack.depth_prior != "monocular", ("depth_model",),
         'attack.depth_prior is not "monocular"'),
        (not is_defended, ("adaptive",), "no defense is set"),
        (attack.load, _list_fields(attack) - set(LOAD_FIELDS),
         "attack.load is scored as it was saved"),
    ]  # fmt: skip
    for condition, names, reason in attack_rules:
        add_fields(condition, "attack", names, reason)
    return fields


def find_unread_fields(config: Any, command: str) -> dict[str, str]:
    """Returns {dotted name: reason} for the fields that `command` never reads.

    One config file may serve several commands, so this applies to flags only. `render` accepts
    attack flags, because it computes the clean baseline of that attack.
    """
    fields = {
        f"{section}.{name}": f"only the {section} command reads it"
        for section in COMMAND_SECTIONS
        if section != command
        for name in _list_fields(getattr(config, section))
    }
    if command not in ("attack", "render", "video", "sweep"):
        fields["attack.export"] = "only the attack command reads it"
    if command == "audit":
        reason = "the audit command sets it for each attack"
        fields |= dict.fromkeys(
            ("attack.optimizer", "attack.adaptive", "attack.ground_truth"), reason
        )
    if command == "train" and not config.train.validate_every:
        used_fields = THREAT_FIELDS if config.train.adversarial_steps else ()
        reason = "only validation reads it, and train.validate_every is 0"
        fields |= {f"attack.{n}": reason for n in _list_fields(config.attack) - set(used_fields)}
    return fields


def reject_ineffective_fields(fields: dict[str, str]) -> None:
    """Raises a `UserError` for the first of {dotted name: reason}, if there is one."""
    if fields:
        name = min(fields)
        raise UserError(f"{name} is set but has no effect: {fields[name]}. Remove it.")


def _list_fields(section: Any) -> set[str]:
    return set(section.keys() if hasattr(section, "keys") else vars(section))
