"""`wrap_torch_model`. These tests skip without the extra `[torch]`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj

torch = pytest.importorskip("torch", reason="requires the extra [torch]")
pytestmark = pytest.mark.slow


def mix_views(module, images, cameras, target):
    return module.tanh(
        images[0] * images[1] + cameras.camera_to_world[0, :3, 3] * target.focal[0] / 99
    )


def load_convolution(weights):
    torch.manual_seed(int(weights or 0))
    layer = torch.nn.Conv2d(3, 3, 3, padding=1)
    return nj.wrap_torch_model(
        lambda images, *_: layer(images[0].permute(2, 0, 1)).permute(1, 2, 0)
    )


@pytest.fixture
def config(planar_scene_directory, tmp_path):
    scene = {"path": planar_scene_directory, "factor": 1, "targets": [0]}
    model = {"weights": "0", "loader": load_convolution}
    settings = {"scene": scene, "model": model, "attack.steps": 3, "output_dir": tmp_path / "out"}
    return nj.load_config("demo", settings)


def test_gradient_reaches_source_images_and_cameras(planar_scene):
    sources, camera = planar_scene.views([1, 2]), planar_scene.camera(8)
    model = nj.wrap_torch_model(lambda *inputs: mix_views(torch, *inputs))
    actual = jax.jit(jax.grad(lambda x: (nj.render_view(model, x, camera).rgb ** 2).sum()))(sources)
    expected = jax.grad(lambda x: (mix_views(jnp, x.images, x.cameras, camera) ** 2).sum())(sources)
    assert expected.cameras.camera_to_world.any()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), actual, expected
    )


@pytest.mark.parametrize("surface", ["images", "features"])
def test_ensemble_attack_resumes_only_with_the_same_weights(config, surface):
    config = config.replace({"attack.ensemble": ["1"], "attack.surface": surface})
    metrics = nj.run_job("attack", config).metrics
    assert metrics["mean"]["attacked"] != metrics["mean"]["clean"]
    assert nj.run_job("attack", config).metrics == metrics
    for settings in ({"model.weights": "2"}, {"attack.ensemble": ["2"]}):
        with pytest.raises(nj.UserError, match="different run"):
            nj.run_job("attack", config.replace(settings))


def test_audit_runs_every_attack(config):
    (model,) = nj.run_audit(config.replace({"audit.epsilons": (), "audit.steps": 0})).findings[
        "models"
    ]
    assert {"adam", "search"} <= model["attacks"].keys()


@pytest.mark.parametrize(
    ("render", "settings", "expected_message"),
    [
        (lambda images, *_: images[0].detach(), {}, "no gradient"),
        (lambda images, *_: images[0].permute(2, 0, 1), {}, r"rgb must be \(36, 48, 3\)"),
        (lambda images, *_: images[0], {"attack.depth_weight": 1}, "renders only colors"),
        (lambda images, *_: images[0], {"attack.loss": "features"}, "needs an encoder"),
        (lambda images, *_: images[0], {"attack.threat": "pose"}, "source cameras"),
    ],
)
def test_unusable_model_is_rejected(config, render, settings, expected_message):
    config = config.replace(settings | {"model.loader": lambda _: nj.wrap_torch_model(render)})
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_job("attack", config)


def test_training_is_rejected(config):
    with pytest.raises(nj.UserError, match="nothing to train"):
        nj.run_training(config)
