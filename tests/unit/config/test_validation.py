"""Arguments that would weaken an attack are rejected, in configs and in the Python API."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.errors import handle_user_errors
from nerfool_jax.cli.main import main
from tests.helpers import toy_density_model
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags, run_expecting_error


@pytest.mark.parametrize(
    ("command", "settings", "remedy"),
    [
        ("attack", "attack.epsilon=0.031", "give 8."),
        ("attack", "attack.epsilon=0.0627 attack.threat=l2", "give 16."),
        ("attack", "attack.epsilon=8/255", "give 8."),
        ("audit", "audit.epsilons=(0,0.031)", "give 8."),
        ("train", "train.adversarial_steps=1 attack.epsilon=0.031", "give 8."),
        ("train", "train.adversarial_steps=1 attack.epsilon=0", "perturbs nothing"),
    ],
)
def test_config_rejects_budget_that_quantizes_to_zero(command, settings, remedy, capsys, tmp_path):
    arguments = make_flags(*settings.split(), f"output_dir={tmp_path}")
    assert remedy in run_expecting_error(
        capsys, command, "--config", toy_density_model.__file__, *arguments
    )


def test_config_accepts_small_budget_that_changes_pixels():
    for setting in ("attack.surface=features", "attack.threat=l2"):
        assert (
            nj.load_config("demo", make_flags("attack.epsilon=0.5", setting)).attack.epsilon == 0.5
        )


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: nj.LInfinity(8 / 255), "give 8"),
        (lambda: nj.LInfinity(jnp.array([8, 8 / 255])), "give 8"),
        (lambda: nj.LInfinity().replace(epsilon=0.5), "changes no pixel"),
        (lambda: nj.LInfinity("8/255"), "give 8"),
        (lambda: nj.L2(8 / 255), "give 8"),
        (lambda: nj.LInfinity(8, "image"), "surface must be 'images' or 'features'"),
        (lambda: nj.LInfinity(-1), "epsilon must be from 0 to 255"),
        (lambda: nj.Poses(rotation=float("nan")), "rotation must be"),
        (lambda: nj.Masked(nj.LInfinity(), np.zeros(4, bool)), "selects no view"),
        (lambda: nj.Masked(nj.LInfinity(), np.array([0, 2])), "must hold booleans"),
        (lambda: nj.Recipe(steps=2.5), "steps must be of type int"),
        (lambda: nj.Recipe(step_size=-1), "step_size must be at least 0"),
        (lambda: nj.Recipe(restarts=0), "restarts must be"),
        (lambda: nj.Recipe(transform=optax.adam), "Optax gradient transformation"),
        (lambda: nj.Recipe(transform=optax.sgd(1), beta1=0.5), "beta1 is set but has no effect"),
        (lambda: nj.RandomSearch(step_size=3), "has no effect"),
        (lambda: nj.ColorError(-1), "transparency must be"),
        (lambda: nj.WeightedSum(((0, nj.ColorError()),)), "weight other than 0"),
        (lambda: nj.Targeted(None, np.full((4, 4, 3), 255)), "from 0 to 1"),
        (lambda: nj.OneView(None, margin=0.6), "margin must be"),
        (lambda: nj.JPEG(0.75), "quality must be of type int"),
        (lambda: nj.BitDepth(0), "bits must be"),
        (lambda: nj.Blur(-1), "sigma must be"),
        (lambda: nj.run_job("atack", None), "'attack' or 'render'"),
    ],
)
def test_api_rejects_invalid_argument(construct, message):
    with pytest.raises(nj.UserError, match=message):
        construct()


def test_validated_node_unflattens_with_placeholder_leaves():
    axes = jax.tree.map(lambda _: 0, nj.Recipe())
    assert axes.restarts == 0
    radii = jax.vmap(lambda threat: threat.radius)(nj.LInfinity(jnp.array([2.0, 4.0])))
    np.testing.assert_allclose(radii * 255, [2, 4], rtol=1e-6)


class AdamRecipe(nj.Recipe):
    def optimizer(self, radius):
        return optax.adam(0.01)


@pytest.mark.parametrize(
    "make_recipe",
    [
        AdamRecipe,
        lambda **fields: nj.Recipe(**fields, transform=optax.lion(0.01)),
        lambda **fields: nj.Recipe(**fields, transform=optax.lbfgs()),
    ],
    ids=["subclass", "needs_params", "line_search"],
)
@pytest.mark.slow
def test_recipe_maximizes_with_an_optax_minimizer(planar_scene, make_recipe):
    camera, sources = planar_scene.camera(8), planar_scene.views(planar_scene.nearest_sources(8))
    rays = nj.RayBatch(camera.rays(camera.pixels()[::4, ::4].reshape(-1, 2)))
    recipe, key = make_recipe(steps=12, rays=64), jax.random.key(0)
    objective = nj.ColorError(transparency=0)
    losses = nj.run_attack(
        toy_density_model.load(), sources, rays, key, recipe=recipe, objective=objective
    ).losses
    assert losses[-1] > 2 * losses[0]


@pytest.mark.slow
def test_jitter_randomizes_the_attacked_pass_only_if_set(planar_scene):
    camera, sources = planar_scene.camera(8), planar_scene.views(planar_scene.nearest_sources(8))

    def compute_losses(jitter):  # Without a perturbation, only jitter leaves the clean render.
        components = {
            "threat": nj.LInfinity(0),
            "recipe": nj.Recipe(steps=2, rays=32, jitter=jitter),
        }
        return nj.run_attack(
            toy_density_model.load(), sources, camera, jax.random.key(0), **components
        ).losses

    assert compute_losses(False).max() < 1e-10 < 1e-5 < compute_losses(True).min()


def test_paper_variants_match_the_reference_configs():
    ibrnet, gnt = (nj.load_config(f"llff_{name}:paper").attack for name in ("ibrnet", "gnt"))
    assert (ibrnet.rays, gnt.rays, ibrnet.jitter, gnt.jitter) == (512, 800, True, True)


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("attack", "model.network=gnt"),
        ("attack", "attack.epsilon=8 attack.threat=pose"),
        ("attack", "attack.surface=features attack.threat=pose"),
        ("attack", "attack.steps=10 attack.optimizer=fgsm"),
        ("attack", "attack.steps=10 attack.optimizer=noise"),
        ("attack", "attack.beta1=0.5 attack.optimizer=sign"),
        ("attack", "attack.step_size=2 attack.optimizer=search"),
        ("attack", "attack.smoothing=2 attack.surface=features"),
        ("attack", "attack.depth_model=custom"),
        ("attack", "attack.adaptive=False"),
        ("attack", "attack.epsilon=4 attack.load=saved"),
        ("attack", "scene.view_margins=(0.8,1.2) scene.depth_range=(1,2)"),
        ("attack", "audit.weights=a,b"),
        ("audit", "attack.optimizer=sign"),
        ("train", "train.adversarial_step_size=0.5"),
        ("train", "attack.steps=10 train.adversarial_steps=1 train.validate_every=0"),
    ],
)
def test_flag_without_effect_is_rejected(command, settings, capsys, monkeypatch):
    monkeypatch.setattr(
        "nerfool_jax.cli.main._configure_backend", lambda: pytest.fail("The flag was accepted.")
    )
    message = run_expecting_error(
        capsys, command, "--config", "demo", *make_flags(*settings.split())
    )
    assert f"{settings.partition('=')[0]} is set but has no effect" in message


def test_transparency_without_a_density_is_rejected(planar_scene_directory, tmp_path, capsys):
    settings = f"scene.path={planar_scene_directory}", "scene.factor=1", f"output_dir={tmp_path}"
    arguments = make_flags(*settings, "attack.transparency=0.2")
    assert "has no density" in run_expecting_error(
        capsys, "attack", "--config", CUSTOM_MODEL_CONFIG, *arguments
    )


def test_config_file_is_rejected_only_for_ineffective_settings_it_sets(tmp_path):
    def load_config(*lines, overrides=()):
        header = "from nerfool_jax.config import start_from\ndef get_config():"
        body = "c = start_from('llff_mvsnerf', 'paper')", *lines, "return c"
        (tmp_path / "custom.py").write_text("\n    ".join([header, *body]))
        return nj.load_config(str(tmp_path / "custom.py"), make_flags(*overrides))

    assert load_config("c.attack.optimizer = 'fgsm'").attack.steps == 500
    assert load_config("c.attack.steps = 9", overrides=["attack.optimizer=fgsm"]).attack.steps == 9
    with pytest.raises(nj.UserError, match=r"attack\.steps is set but"):
        load_config("c.attack.steps = 9", "c.attack.optimizer = 'fgsm'")
    with pytest.raises(nj.UserError, match=r"scene\.factor is set but"):
        load_config("c.scene.factor = 8")
    with pytest.raises(nj.UserError, match="give 8"):
        load_config("c.attack.epsilon = '8/255'")


def test_last_tuple_flag_wins_and_names_need_no_quotes():
    arguments = make_flags("scene.targets=(0,8)", "scene.targets=3", "metrics=psnr,lpips")
    config = nj.load_config("demo", [*arguments, "--config.attack.ensemble", "a.pth, b.pth"])
    assert (config.scene.targets, config.metrics) == ((3,), ("psnr", "lpips"))
    assert config.attack.ensemble == ("a.pth", "b.pth")


def test_home_directory_is_expanded_in_path_flags(tmp_path, monkeypatch, planar_scene_directory):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(
        "def get_config(): return {'scene': {'path': 'p'}, 'model': {'weights': 'w'}}"
    )
    assert nj.load_config("~/custom.py").scene.path == "p"
    main(["reproduce", "--plan", "--tables=2", "--data=~", "--configs=~"])
    main(["inspect", str(planar_scene_directory), "--picture=~/cameras.png"])
    assert (tmp_path / "cameras.png").exists()


def test_out_of_memory_remedy_depends_on_command(capsys):
    with pytest.raises(SystemExit), handle_user_errors("train"):
        raise RuntimeError("RESOURCE_EXHAUSTED")
    message = capsys.readouterr().err
    assert "train.batch" in message and "scene.factor" not in message


def test_dict_overrides_and_replace_equal_flags(tmp_path):
    flags = ["attack.epsilon=16", "scene.factor=8", "scene.targets=1,2", f"output_dir={tmp_path}"]
    expected = nj.load_config("llff_mvsnerf", [f"--config.{flag}" for flag in flags])
    scene = {"factor": 8, "targets": [1, 2]}
    settings = {"attack.epsilon": 16, "scene": scene, "output_dir": tmp_path}
    assert nj.load_config("llff_mvsnerf", settings) == expected
    assert nj.load_config("llff_mvsnerf").replace(settings) == expected


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"epsilon": 4}, "Did you mean attack.epsilon"),
        ({"attack.steps": "many"}, "attack.steps must be of type int"),
        ({"attack.loss": "features", "attack.transparency": 1}, "has no effect"),
    ],
)
def test_invalid_dict_override_is_rejected(settings, expected_message):
    with pytest.raises(nj.UserError, match=expected_message):
        nj.load_config("demo", settings)
