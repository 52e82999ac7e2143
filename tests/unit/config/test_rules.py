"""Per-field validation of config values."""

import numpy as np
import pytest

from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError

CONFIG = Config.from_dict({"scene": {"path": "scene"}, "model": {"weights": "weights"}})


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("attack.steps", True, "of type int"),
        ("attack.steps", -1, "from 0 to 1,000,000"),
        ("attack.step_size", float("inf"), "at least 0"),
        ("attack.epsilon", float("nan"), "from 0 to 255"),
        ("attack.beta1", 1.0, "at least 0 and below 1"),
        ("attack.patch", (0.5, 0, 0.5, 1), "(top, left, bottom, right)"),
        ("attack.objective", "name", "a function"),
        ("audit.epsilons", (np.float32(8),), "numbers from 0 to 255"),
        ("metrics", (), "one or more of"),
        ("model.samples", 15, "from 16 to 1,024, or -1"),
        ("scene.depth_range", (2, 1), "two increasing positive numbers"),
        ("scene.size", (64, 64, 3), "(height, width)"),
        ("scene.splits", (("fern", 2, (0,), (2,)),), "like (('fern'"),
        ("scene.targets", (1, 1), "distinct view indices"),
        ("scene.targets", ("1",), "distinct view indices"),
        ("train.data", (("scenes", 0, 1),), "like (('path'"),
        ("video.format", "avi", "'gif' or 'mp4'"),
    ],
)
def test_config_error_names_field_value_and_allowed_values(name, value, allowed):
    with pytest.raises(UserError) as error_info:
        replace_fields(CONFIG, {name: value})
    assert str(error_info.value).startswith(f"{name} must be {allowed}")
    assert str(error_info.value).endswith(f", not {value!r}.")


def test_config_validation_does_not_convert_values():
    config = replace_fields(CONFIG, {"attack.epsilon": 8, "train.data": (["scenes", 1, 4],)})
    assert repr((config.attack.epsilon, config.train.data)) == "(8, (['scenes', 1, 4],))"
