"""Image models in the API and in every command, with the model of examples/nnx_model.py."""

import json
from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from examples import nnx_model
from nerfool_jax.attacks.problem import Problem, Step
from nerfool_jax.commands.video import run_video

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def view(planar_scene):
    return nnx_model.load(), planar_scene.views([1, 2, 3]), planar_scene.camera(8)


@pytest.fixture
def config(planar_scene_directory, tmp_path):
    scene = {"path": planar_scene_directory, "factor": 1, "targets": [0]}
    settings = {"scene": scene, "attack.steps": 6, "output_dir": tmp_path / "out"}
    return nj.load_config(nnx_model.__file__, settings)


def test_render_view_interpolates_the_whole_image(view):
    image = nj.render_view(*view)
    samples = nj.render_view(*view, np.float32([[3, 5], [3.5, 5], [-9, 99]]))
    expected = [image.rgb[5, 3], image.rgb[5, 3:5].mean(axis=0), image.rgb[-1, 0]]
    np.testing.assert_allclose(samples.rgb, expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(nj.render_view)(*view).depth, image.depth, rtol=1e-4)


@pytest.mark.parametrize("objective", [nj.ColorError(), nj.SSIMError()], ids=["mse", "ssim"])
def test_step_gradient_matches_jax_grad_within_the_margin(view, objective):
    model, sources, camera = view
    threat, clean = nj.LInfinity(8), nj.render_view(*view).rgb
    perturbation, target = threat.start(KEY, sources), nj.OneView(camera, margin=0.25)
    problem = Problem((model,), sources, threat, objective, target, (nj.encode(model, sources),))

    def compute_loss(perturbation):
        rgb = nj.render_view(model, threat.apply(perturbation, sources)[0], camera).rgb
        rgb = clean.at[9:-9, 12:-12].set(rgb[9:-9, 12:-12])
        is_ssim = isinstance(objective, nj.SSIMError)
        return 1 - nj.ssim(rgb, clean) if is_ssim else ((rgb - clean) ** 2).mean()

    compute = jax.jit(lambda x: Step.sample(None, problem, KEY, 0).compute_loss_and_gradient(x, 1))
    expected = jax.jit(jax.value_and_grad(compute_loss))(perturbation)
    scale = np.abs(expected[1]).max()
    chex.assert_trees_all_close(compute(perturbation), expected, rtol=1e-2, atol=1e-3 * scale)


def test_ensemble_of_an_image_and_a_ray_model_damages_both(view, stereo_model):
    model, sources, camera = view
    attack = partial(nj.run_attack, *view, KEY, ensemble=[stereo_model])
    noisy, attacked = (attack(recipe=nj.Recipe(steps=steps)).sources for steps in (0, 8))
    for victim in (model, stereo_model):
        clean, *renders = (
            nj.render_view(victim, x, camera).rgb for x in (sources, noisy, attacked)
        )
        assert nj.psnr(renders[1], clean) < nj.psnr(renders[0], clean) - 3


@pytest.mark.parametrize(
    "settings",
    [
        {"attack.scope": "universal", "attack.threat": "l2", "defense.blur": 0.5},
        {"attack.scope": "central", "attack.threat": "pose", "attack.depth_weight": 1},
    ],
    ids=["universal", "central"],
)
def test_video_command_attacks_an_image_model(config, settings):
    file = run_video(config.replace(settings | {"video.frames": 2}))
    losses = json.loads(file.with_name("sources.json").read_text())["losses"]
    assert file.stat().st_size and np.mean(losses[-3:]) > 1.5 * losses[0]


@pytest.mark.extended
def test_audit_ranks_gradient_attacks_above_noise(config):
    attacks = nj.run_audit(config.replace({"audit.epsilons": (), "audit.steps": 16})).findings[
        "models"
    ][0]["attacks"]
    assert attacks["adam"][0]["mean"]["psnr"] < attacks["noise"][0]["mean"]["psnr"]


def test_adversarial_training_updates_an_image_model(config):
    train = {"steps": 2, "adversarial_steps": 1, "validate_every": 0}
    trained = nnx_model.load(nj.run_training(config.replace({"train": train})).folder / "weights")
    changes = jax.tree.map(jnp.subtract, trained.params, nnx_model.load().params)
    assert changes["log_sharpness"] and changes["encoder"]["kernel"].all()


def test_render_image_of_wrong_shape_is_rejected(view):
    @dataclass(frozen=True)
    class ChannelsFirst:
        def encode(self, params, sources):
            return ()

        def render_image(self, params, encoding, camera, key):
            return jnp.zeros((3, *camera.size)), jnp.zeros(camera.size)

    with pytest.raises(nj.UserError, match=r"must return rgb of shape \(36, 48, 3\)"):
        nj.render_view(nj.Model(ChannelsFirst(), {}), *view[1:])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"attack.scope": "universal", "attack.poses": 2}, "one pose per step"),
        ({"attack.components": True}, "gives no density"),
    ],
)
def test_settings_for_ray_models_are_rejected(config, settings, expected_message):
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_job("attack", config.replace(settings))
