"""The `:paper` and `:quick` config variants, against the paper, its code and each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from examples import own_model
from nerfool_jax.builders.attack import make_recipe, make_threat
from nerfool_jax.builders.inputs import load_inputs, open_scene
from nerfool_jax.config import replace_fields
from tests.helpers.commands import make_flags
from tests.helpers.markers import mark_extended
from tests.helpers.synthetic import write_case, write_planar_scene

pytestmark = pytest.mark.usefixtures("optimized_code")

MODELS = ["ibrnet", "gnt", "mvsnerf"]


def run_equation_5(gradients):
    """NeRFool's Eq. 5 from zero, with section 4.1's settings and PyTorch's default Adam."""
    perturbation, first_moment, second_moment = 0, 0, 0
    for step, gradient in enumerate(gradients[:500], start=1):
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        scale = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
        update = 1e-3 * first_moment / (1 - 0.9**step) / scale
        perturbation = np.clip(perturbation + update, -8 / 255, 8 / 255)
    return perturbation


@pytest.mark.parametrize("model", MODELS)
def test_paper_variant_matches_equation_5_and_perturbs_only_encoder_inputs(planar_scene, model):
    attack = nj.load_config(f"llff_{model}:paper").attack
    threat, recipe = make_threat(attack), make_recipe(attack)
    sources = nj.Views(jnp.full((1, 2, 2, 3), 0.5), planar_scene.cameras[:1])
    gradients = np.random.default_rng(0).normal(0, 1e-7, (1000, 1, 2, 2, 3)).astype(np.float32)
    optimizer = recipe.optimizer(threat.radius)

    def take_step(carry, gradient):
        update, state = optimizer.update(-gradient, carry[1])
        return (threat.project(carry[0] + update, sources), state), None

    start = jnp.zeros_like(sources.images)
    carry = start, optimizer.init(start)
    (actual, _), _ = jax.lax.scan(take_step, carry, gradients[: recipe.steps])
    np.testing.assert_allclose(actual, run_equation_5(gradients), atol=1e-5)
    encoder_inputs, color_inputs = threat.apply(actual, sources)
    np.testing.assert_array_equal(encoder_inputs.images, sources.images + actual)
    np.testing.assert_array_equal(color_inputs.images, sources.images)


@pytest.mark.parametrize(
    ("name", "source_count", "render_size"),
    [
        ("llff_ibrnet:paper", 4, (36, 48)),
        ("llff_gnt:paper", 4, (18, 24)),  # GNT's evaluation renders every second pixel.
        ("llff_gnt", 4, (36, 48)),
    ],
)
@pytest.mark.slow
def test_paper_variant_renders_at_reference_resolution(tmp_path, name, source_count, render_size):
    """The references evaluate every 8th LLFF view, at a quarter of the capture's resolution."""
    scene = write_planar_scene(tmp_path / "scene", size=(4 * 36, 4 * 48))
    settings = {"scene.path": str(scene), "output_dir": str(tmp_path / "run"), "metrics": ("psnr",)}
    settings |= {"model.loader": own_model.load, "model.weights": ""}
    result = nj.run_job("render", replace_fields(nj.load_config(name), settings))
    counts = {view["index"]: len(view["sources"]) for view in result.metrics["views"]}
    assert counts == {0: source_count, 8: source_count}
    assert np.load(result.folder / "views" / "008" / "clean.npz")["depth"].shape == render_size


@pytest.mark.parametrize(("model", "frame_count"), [("ibrnet", 30), ("gnt", 200)])
@pytest.mark.slow
def test_blender_paper_variant_splits_test_frames_like_reference(tmp_path, model, frame_count):
    """The reference's `testskip` is 8, and its other test frames are the source candidates."""
    directory = write_planar_scene(tmp_path / "lego", size=(32, 32), views=300)
    scene = open_scene(
        nj.load_config(f"blender_{model}:paper", make_flags(f"scene.path={directory}")).scene
    )
    frames = np.arange(frame_count)
    assert list(scene.test_views) == list(frames[::8])
    assert list(scene.known_views()) == list(frames[frames % 8 > 0])


@pytest.mark.slow
def test_deepvoxels_paper_variant_matches_reference_config(tmp_path):
    """The reference's eval_deepvoxels.txt has `testskip = 10` and `white_bkgd = True`."""
    scene = write_planar_scene(tmp_path / "vase", views=40)
    weights = write_case("ibrnet", tmp_path).model.weights
    overrides = make_flags(f"scene.path={scene}", f"model.weights={weights}")
    inputs = load_inputs(nj.load_config("deepvoxels_ibrnet:paper", overrides))
    assert list(inputs.sources) == list(range(30))[::10]
    assert inputs.model.network.background == 1 != nj.load_model(weights).network.background


@pytest.mark.slow
@pytest.mark.parametrize("model", mark_extended(MODELS, *MODELS[1:]))
def test_quick_variant_nears_default_damage_in_a_third_of_the_steps(
    planar_scene, stereo_model, model
):
    sources, camera = planar_scene.views(planar_scene.nearest_sources(8)), planar_scene.camera(8)
    clean = nj.render_view(stereo_model, sources, camera).rgb

    def measure_attack(variant):
        """Returns the step count, and the attacked render's PSNR against the clean one."""
        recipe = make_recipe(nj.load_config(f"llff_{model}{variant}").attack)
        result = nj.run_attack(stereo_model, sources, camera, jax.random.key(0), recipe=recipe)
        attacked = nj.render_view(stereo_model, result.encoding, camera).rgb
        return len(result.losses), float(nj.psnr(attacked, clean))

    (quick_steps, quick_psnr), (default_steps, default_psnr) = map(measure_attack, (":quick", ""))
    assert 3 * quick_steps < default_steps
    assert quick_psnr < default_psnr + 1
