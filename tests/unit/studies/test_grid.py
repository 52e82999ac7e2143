"""Parsing and validation of a sweep's grid."""

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.studies.grid import expand_grid, load_grid
from tests.helpers.commands import make_flags, run_expecting_error


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("attack.epsilon=2, 4", [2.0, 4.0]),
        ("attack.jitter=true,False", [True, False]),
        ("scene.size=(48, 64),[96,128],()", [(48, 64), (96, 128), ()]),
        ("scene.targets=7,(7,8)", [(7,), (7, 8)]),
        ("attack.ensemble=a/b,('c,d','e)'),()", [("a/b",), ("c,d", "e)"), ()]),
        ("scene.path=bob's (1,'a,b', \"c'd,e\",x=y", ["bob's (1", "a,b", "c'd,e", "x=y"]),
        ('attack.mask="",mask.png', ["", "mask.png"]),
    ],
)
def test_load_grid_parses_values_by_field_type(flag, expected):
    _, grid = load_grid("demo", [], [flag])
    assert repr(grid) == repr({flag.partition("=")[0]: expected})


def test_load_grid_keeps_existing_path_with_comma_whole(tmp_path):
    (path := tmp_path / "a,b").mkdir()
    _, grid = load_grid("demo", [], [f"scene.path={path}", "scene.path=c"])
    assert grid == {"scene.path": [str(path), "c"]}


def test_load_grid_accepts_flags_that_need_a_swept_field():
    flags = make_flags("attack.adaptive=False", "attack.depth_prior=monocular")
    config, grid = load_grid("demo", flags, ["defense.jpeg=0,75", "attack.depth_weight=1,2"])
    configs = [point.config for point in expand_grid(config, grid)]
    actual = [(config.defense.jpeg, config.attack.depth_weight) for config in configs]
    assert actual == [(0, 1), (0, 2), (75, 1), (75, 2)]


def test_expand_grid_gives_python_values_the_types_of_flags():
    grid = {"attack.epsilon": [4], "seed": np.arange(1), "scene.factor": [np.float32(2)]}
    (point,) = expand_grid(nj.load_config("demo", {"scene.size": (48, 64)}), grid)
    assert repr(point.values) == repr({"attack.epsilon": 4.0, "seed": 0, "scene.factor": 2.0})
    assert point.config.scene.size == ()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grid=seed", "not FIELD=A,B"),
        ("--grid=epsilon=1,2", "Did you mean attack.epsilon"),
        ("--grid=seed=0,1,", "empty value"),
        ("--grid=attack.mask=a,,b", "empty value"),
        ("--grid=seed=0,x", "seed"),
        ("--grid=attack.epsilon=8,8.0", "twice"),
        ("--grid=attack.epsilon=8,300", "At attack.epsilon=300"),
        ("--grid=attack.epsilon=4,8/255", "for 8/255, give 8"),
        ("--grid=scene.size=(48,64),(1,2", "scene.size"),
        ("--grid=seed=0,1 --config.seed=2", "both --grid and"),
        ("--grid=scene.factor=4,8 --config.scene.size=(48,64)", "precedence"),
        ("--grid=attack.steps=1,2 --config.attack.optimizer=fgsm", "no effect"),
        ("--grid=seed=0,1 --config.attack.adaptive=False", "no effect"),
        ("--grid=train.steps=1,2", "only the train command"),
        ("--grid=output_dir=a,b", "cannot be swept"),
        ("--grid=attack.objective=a,b", "is a function"),
        ("--grid=seed=0 --shard=3/2", "I/N"),
        ("--grid=seed=0 --shard=0/0", "I/N"),
        ("--grid=attack.epsilon=4,8 --x-field=stride", "Choose from attack.epsilon"),
    ],
)
def test_sweep_rejects_invalid_grid_before_writing_output(flags, cause, tmp_path, capsys):
    arguments = "sweep", "--config=demo", f"--output-dir={tmp_path}/out", *flags.split()
    assert cause in run_expecting_error(capsys, *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({}, "empty"),
        ({"seed": []}, "no value"),
        ({"scene.path": "fern"}, "list of values"),
        ({"seed": range(10**9)}, "10,000 points"),
        ({"seed": range(101), "attack.steps": range(100)}, "10,000 points"),
    ],
)
def test_expand_grid_rejects_invalid_python_grid(grid, cause):
    with pytest.raises(nj.UserError, match=cause):
        expand_grid(nj.load_config("demo"), grid)
