"""Config fields reach the attack components that they configure."""

import dataclasses

import nerfool_jax as nj
from nerfool_jax.builders.attack import make_recipe, make_threat
from nerfool_jax.config import AttackConfig


def test_make_recipe_passes_every_field_that_the_config_shares():
    settings = {
        "steps": 3, "rays": 5, "step_size": 0.25, "relative_step": False, "final_step": 0.5,
        "beta1": 0.1, "beta2": 0.2, "adam_epsilon": 1e-3, "restarts": 2, "smoothing": 1.5,
        "jitter": True,
    }  # fmt: skip
    shared_names = {field.name for field in dataclasses.fields(nj.Recipe)} & set(vars(AttackConfig))
    assert settings.keys() == shared_names
    assert make_recipe(AttackConfig(**settings)) == nj.Recipe(**settings)


def test_make_threat_passes_the_budget_of_each_threat_model():
    pixel_settings = {"epsilon": 3.0, "surface": "features"}
    assert make_threat(AttackConfig(**pixel_settings)) == nj.LInfinity(**pixel_settings)
    assert make_threat(AttackConfig(threat="l2", **pixel_settings)) == nj.L2(**pixel_settings)
    pose_config = AttackConfig(threat="pose", rotation=2.0, translation=0.5)
    assert make_threat(pose_config) == nj.Poses(rotation=2.0, translation=0.5)
