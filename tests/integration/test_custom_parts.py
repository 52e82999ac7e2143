"""Custom models and objectives, from a config file through each command."""

import json
import sys

import imageio.v3 as iio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerfool_jax as nj
from examples import own_loss, own_model, own_parts
from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.custom_objective import CustomObjective
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.cli.main import main
from nerfool_jax.config import replace_fields
from nerfool_jax.runs.fingerprint import compute_fingerprint
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags, run_expecting_error


@pytest.fixture
def config(planar_scene_directory, tmp_path):
    """The objective of examples/own_loss.py on the model of examples/own_model.py."""
    scene_settings = (
        f"scene.path={planar_scene_directory}",
        "scene.factor=1",
        "scene.targets=0",
        "attack.steps=8",
    )
    loaded = nj.load_config(
        own_loss.__file__, make_flags(*scene_settings, f"output_dir={tmp_path}/out")
    )
    return replace_fields(loaded, {"model.loader": own_model.load, "model.weights": ""})


@pytest.mark.slow
def test_custom_objective_is_maximized_and_checked_on_resume(config):
    config = replace_fields(config, {"attack.epsilon": 32})
    directory = nj.run_job("attack", config).folder
    clean, attacked = (
        np.load(directory / f"views/000/{n}.npz")["rgb"] for n in ("clean", "attacked")
    )
    assert attacked.std(axis=-1).mean() < 0.7 * clean.std(axis=-1).mean()
    assert json.loads((directory / "config.json").read_text())["attack"]["objective"] == "grey"
    with pytest.raises(nj.UserError, match=r"different run \(attack.objective"):
        nj.run_job("attack", replace_fields(config, {"attack.objective": nj.DepthError()}))


def test_custom_objective_fingerprint_depends_only_on_computation(config):
    inputs = load_inputs(config)

    def get_fingerprint(objective):
        custom_config = replace_fields(config, {"attack.objective": objective})
        contents = load_attack_assets(custom_config, inputs).get_contents()
        return json.dumps(compute_fingerprint(custom_config, inputs, contents))

    def make_scaled_objective(table):
        return lambda attacked, *_: attacked.depth * jnp.asarray(table).max()

    def renamed_objective(first, second, third):
        return first.depth * jnp.asarray(table).max()

    table = np.arange(9999.0)
    assert (
        get_fingerprint(make_scaled_objective(table))
        == get_fingerprint(renamed_objective)
        == get_fingerprint(jax.tree_util.Partial(renamed_objective))
    )
    objectives = [
        None,
        make_scaled_objective(table),
        make_scaled_objective(np.where(table == 5000, 1e6, table)),
        nj.ColorError(),
        nj.WeightedSum(((1.0, nj.ColorError()), (1.0, renamed_objective))),
        nj.WeightedSum(((1.0, nj.ColorError()), (2.0, renamed_objective))),
        lambda attacked, clean, _: attacked.depth * clean.rays.origins[:, 0],
        lambda attacked, clean, _: attacked.depth * clean.rays.directions[:, 0],
    ]
    assert len(set(map(get_fingerprint, objectives))) == len(objectives)


def test_custom_objective_program_keeps_name_hashed_by_stored_fingerprints(
    planar_scene, stereo_model
):
    """Stored runs hash the lowered text, so with another name they would not resume."""
    sources = planar_scene.views([1, 2])
    objective = CustomObjective.trace(lambda attacked, *_: attacked.depth, stereo_model, sources)
    assert objective.program.startswith("module @jit_gain ")


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"attack.objective": lambda attacked, *_: attacked.rgb.mean()}, "one number per ray"),
        ({"attack.objective": lambda attacked, clean: attacked.depth}, "2 positional arguments"),
        ({"attack.objective": lambda attacked, *_: -attacked.thickness}, "NoneType"),
        ({"attack.objective": "grey"}, "must be a function"),
        ({"attack.goal": "goal.png"}, "give one"),
        ({"attack.load": "earlier"}, "has no effect"),
        ({"attack.color_weight": 0, "attack.depth_weight": 1}, "its weight"),
    ],
)
def test_invalid_custom_objective_fails_before_writing_output(
    settings, expected_message, config, tmp_path
):
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_job("attack", replace_fields(config, settings))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_custom_model_trains_and_reloads(planar_scene_directory, tmp_path):
    scene_settings = (
        f"scene.path={planar_scene_directory}",
        "scene.factor=1",
        f"output_dir={tmp_path}",
    )
    train_settings = (
        "train.steps=2",
        "train.rays=16",
        "train.learning_rate=1",
        "train.validate_every=0",
    )
    main(["train", "--config", CUSTOM_MODEL_CONFIG, *make_flags(*scene_settings, *train_settings)])
    assert own_model.load(tmp_path / "weights").params != own_model.load().params


def test_config_file_imports_sibling_modules(tmp_path):
    (tmp_path / "my_losses.py").write_text("def get_depth(attacked, *_): return attacked.depth")
    (tmp_path / "custom.py").write_text(
        "from my_losses import get_depth\n"
        "from nerfool_jax.config import start_from\n"
        "def get_config():\n"
        "    config = start_from('demo')\n"
        "    config.attack.objective = get_depth\n"
        "    return config"
    )
    before = list(sys.path)
    assert nj.load_config(str(tmp_path / "custom.py")).attack.objective.__name__ == "get_depth"
    assert sys.path == before and "my_losses" not in sys.modules


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--config.attack.objective=grey", "set it in a config file"),
        ("--epsilon=4", "Did you mean --config.attack.epsilon?"),
        ("--output-dir", "Did you mean --config.output_dir?"),
        ("--attack.steps=4", "Did you mean --config.attack.steps?"),
    ],
)
def test_invalid_flag_error_suggests_remedy(flag, expected_message, capsys):
    assert expected_message in run_expecting_error(capsys, "attack", "--config", "demo", flag)


@pytest.fixture
def parts_config(config):
    """The parts of examples/own_parts.py, on the same model."""
    parts = nj.load_config(own_parts.__file__)
    attack = {name: getattr(parts.attack, name) for name in ("custom_threat", "custom_optimizer")}
    attack |= {"objective": None}
    return config.replace({"attack": attack, "defense.custom": parts.defense.custom})


@pytest.mark.slow
def test_custom_threat_optimizer_and_defense_reach_the_attack(parts_config, planar_scene):
    constant_step = optax.stateless(lambda updates, _: jnp.full_like(updates, -1.0))
    config = parts_config.replace({"attack.custom_optimizer": lambda _: constant_step})
    result = nj.run_job("attack", config)
    indices = result.metrics["views"][0]["sources"]
    saved = iio.imread(result.folder / f"views/000/sources/{indices[0]:03d}.png")
    np.testing.assert_array_equal(saved, planar_scene.images_uint8[indices[0]].clip(8) - 8)
    clean = np.load(result.folder / "views/000/clean.npz")["rgb"]
    assert clean.max() < 0.953 < planar_scene.image(0).max()


def test_render_fingerprint_covers_the_seed_of_a_custom_defense(parts_config):
    assert "seed" in compute_fingerprint(parts_config, load_inputs(parts_config), None)


@pytest.mark.slow
def test_custom_part_fingerprints_cover_their_constants(parts_config):
    def get_fingerprint(settings):
        config = parts_config.replace(settings)
        return json.dumps(compute_fingerprint(config, load_inputs(config), {}))

    def make_variants(value):
        return [
            {"attack.custom_threat": lambda _: nj.LInfinity(value)},
            {"attack.custom_optimizer": lambda _: optax.sgd(value)},
            {"defense.custom": lambda images, _: images / value},
        ]

    first, same, other = ([*map(get_fingerprint, make_variants(x))] for x in (2.0, 2.0, 3.0))
    assert first == same and len({*first, *other}) == 6


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"attack.custom_threat": lambda _: nj.JPEG(90)}, "custom_threat failed.*no attribute"),
        ({"attack.custom_optimizer": lambda _: 0.1}, "must return an Optax optimizer"),
        ({"defense.custom": lambda images, _: images[:, 1:]}, "defense.custom failed"),
        ({"attack.custom_threat": lambda _: nj.LInfinity(8, "features")}, "contradict surface"),
        (
            {"attack.custom_threat": None, "attack.threat": "pose", "attack.loss": "features"},
            "reads no pose",
        ),
        ({"attack.optimizer": "sign"}, "give one of the two"),
        ({"attack.objective": nj.PatchLoss(lambda x, *_: x.rgb, 2)}, "one number per patch"),
    ],
)
def test_invalid_custom_part_fails_before_writing_output(
    settings, expected_message, parts_config, tmp_path
):
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_job("attack", parts_config.replace(settings))
    assert not list(tmp_path.iterdir())
