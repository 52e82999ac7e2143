"""The PGD loop: its gradient, budget, compilation and behavior under JAX transformations."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerfool_jax as nj
from examples.own_model import Stereo
from nerfool_jax.attacks import pgd
from nerfool_jax.attacks.api import lower_attack
from nerfool_jax.attacks.problem import Problem, Step
from nerfool_jax.runtime.compilation import compile_in_background
from nerfool_jax.runtime.sharding import RAY_AXES, make_mesh, map_replicated, replicate

KEY = jax.random.key(0)
SHORT_RECIPE = nj.Recipe(steps=6, rays=64)


@dataclass(frozen=True)
class ViewShardedStereo(Stereo):
    encodes_views_separately: ClassVar[bool] = True


@pytest.fixture(scope="module")
def sources(planar_scene):
    return planar_scene.views(planar_scene.nearest_sources(8))


@given(
    st.just(0) | st.floats(1, 40),
    st.sampled_from(["images", "features"]),
    st.booleans(),
    st.integers(0, 99),
)
def test_linf_quantized_images_stay_within_epsilon_and_range(
    planar_scene, epsilon, surface, is_quantized, seed
):
    rng, threat = np.random.default_rng(seed), nj.LInfinity(epsilon, surface)
    levels = rng.choice([0, 1, 3, 100, 254, 255], (1, 8, 8, 3)).astype(np.float32)
    if not is_quantized and epsilon >= 1:  # A user's float images need not be 8-bit values.
        levels = (levels + rng.uniform(-0.5, 0.5, levels.shape)).clip(0, 255).astype(np.float32)
    sources = nj.Views(jnp.asarray(levels / np.float32(255)), planar_scene.cameras)
    perturbation = threat.project(jnp.asarray(rng.normal(0, 0.2, levels.shape)), sources)
    saved = np.asarray(threat.quantize(threat.finish(perturbation, sources), sources))
    assert (saved == saved.round()).all() and saved.min() >= 0 and saved.max() <= 255
    assert np.abs(saved - levels).max() <= epsilon + 1e-3


def test_linf_fractional_epsilon_is_not_rounded_up(sources):
    threat = nj.LInfinity(7.9999, "features")
    levels = threat.quantize(threat.project(jnp.ones_like(sources.images), sources), sources)
    assert np.abs(levels - np.round(sources.images * 255)).max() == 7


@pytest.mark.parametrize(("device_count", "ray_count"), [(1, 37), (2, 37), (2, 1)])
@pytest.mark.parametrize("surface", ["images", "features"])
@pytest.mark.slow
def test_chunked_sharded_gradient_matches_jax_grad(
    stereo_model, planar_scene, sources, device_count, ray_count, surface
):
    if device_count > jax.local_device_count():
        pytest.skip("requires two devices")
    threat, target = nj.LInfinity(8.0, surface), nj.OneView(planar_scene.camera(8))
    clean, rays, delta = (
        nj.encode(stereo_model, sources),
        target.sample(KEY, ray_count).rays,
        threat.start(KEY, sources),
    )

    def compute_reference_loss(delta):
        perturbed = sources.replace(images=sources.images + delta)
        encoding = nj.Encoding(
            stereo_model.encode(perturbed).features, perturbed if surface == "images" else sources
        )
        outputs = stereo_model.render_rays(encoding, rays)
        return (
            (outputs.rgb - stereo_model.render_rays(clean, rays).rgb) ** 2 * outputs.valid[:, None]
        ).mean()

    mesh = make_mesh(device_count)
    problem = Problem((stereo_model,), sources, threat, nj.ColorError(0.0), target, (clean,))

    def compute_gradient(problem, delta, batch):
        return Step(RAY_AXES, problem, batch, KEY).compute_loss_and_gradient(delta, 0.0)

    value, gradient = jax.jit(map_replicated(compute_gradient, mesh))(
        *replicate((problem, delta, nj.RayBatch(rays)), mesh)
    )
    expected_value, expected = jax.jit(jax.value_and_grad(compute_reference_loss))(delta)
    assert value == pytest.approx(float(expected_value), rel=1e-3)
    np.testing.assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())


def test_sign_pgd_update_depends_only_on_gradient_sign():
    optimizer = nj.Recipe.sign_pgd(steps=3, step_size=0.5).optimizer(0.1)
    state = optimizer.init(jnp.zeros(4))
    for gradient in np.random.default_rng(0).normal(0, [1e-9, 1e-3, 1e3, 0], (3, 4)):
        update, state = optimizer.update(-jnp.asarray(gradient), state)
        np.testing.assert_allclose(update, 0.05 * np.sign(gradient), rtol=1e-3)


def test_one_view_samples_every_pixel(planar_scene):
    camera = planar_scene.camera(8)
    rays = nj.OneView(camera).sample(KEY, 36 * 48 * 4).rays
    pixels = np.round(camera.project(rays.origins + rays.directions)[0]).astype(int)
    assert {*map(tuple, pixels.tolist())} == {(x, y) for x in range(48) for y in range(36)}


def test_run_attack_beats_random_start_and_encodes_quantized_images(
    stereo_model, planar_scene, sources
):
    camera, scores = planar_scene.camera(8), []
    for steps in (0, 20):
        result = nj.run_attack(stereo_model, sources, camera, KEY, recipe=nj.Recipe(steps=steps))
        render = nj.render_view(stereo_model, result.encoding, camera)
        quantized_sources = sources.replace(images=jnp.round(result.sources.images * 255) / 255)
        np.testing.assert_allclose(
            nj.render_view(stereo_model, quantized_sources, camera).rgb, render.rgb, atol=1e-4
        )
        scores.append(nj.psnr(render.rgb, nj.render_view(stereo_model, sources, camera).rgb))
    assert scores[1] < scores[0] - 6


def test_features_surface_leaves_sampled_colors_clean(stereo_model, planar_scene, sources):
    threat = nj.LInfinity(8.0, "features")
    result = nj.run_attack(
        stereo_model, sources, planar_scene.camera(8), KEY, threat=threat, recipe=SHORT_RECIPE
    )
    np.testing.assert_array_equal(result.encoding.sources.images, sources.images)
    np.testing.assert_array_equal(
        result.encoding.features, nj.encode(stereo_model, result.sources).features
    )


def test_run_attack_does_not_recompile_for_new_values_or_views(stereo_model, planar_scene, sources):
    @chex.assert_max_traces(n=2)  # One step evaluates the objective at `progress` and at 1.
    def compute_brightness(attacked, clean, progress):
        return attacked.rgb.mean(axis=-1)

    chex.clear_trace_counter()
    attack = partial(nj.run_attack, key=KEY, objective=jax.tree_util.Partial(compute_brightness))
    attack(stereo_model, sources, planar_scene.camera(8), recipe=SHORT_RECIPE)
    program_count = pgd._run_steps_on_mesh.jitted._cache_size()
    model = stereo_model.replace(params={"sharpness": jnp.float32(5)})
    other_sources = planar_scene.views([1, 2, 3, 4])
    recipe = replace(SHORT_RECIPE, steps=9, step_size=2, beta1=0.1)
    attack(model, other_sources, planar_scene.camera(0), threat=nj.LInfinity(16), recipe=recipe)
    assert pgd._run_steps_on_mesh.jitted._cache_size() == program_count


@pytest.mark.slow
def test_attack_compiled_in_background_does_not_compile_again(
    stereo_model, planar_scene, sources, caplog
):
    model, recipe = (
        stereo_model.replace(network=Stereo(samples=5)),
        replace(SHORT_RECIPE, step_size=2),
    )
    arguments = model, nj.encode(model, sources), planar_scene.camera(8)
    options = {"threat": nj.LInfinity(4), "recipe": recipe}
    with compile_in_background(lower_attack(*arguments, **options)):
        pass
    with jax.log_compiles():
        jax.jit(jnp.cosh)(np.zeros(13))
        nj.run_attack(*arguments, KEY, **options)
    compiled = " ".join(message for message in caplog.messages if "XLA compilation" in message)
    assert "cosh" in compiled
    for program in (pgd._run_steps_on_mesh.jitted, pgd._initialize_state):
        assert program.__name__ not in compiled


@pytest.mark.slow
def test_run_attack_matches_under_jit_vmap_and_view_sharding(stereo_model, planar_scene, sources):
    def compute_losses(model, camera):
        return nj.run_attack(model, sources, camera, KEY, recipe=SHORT_RECIPE).losses

    direct = compute_losses(stereo_model, planar_scene.camera(8))
    mapped = jax.jit(jax.vmap(compute_losses, (None, 0)))(
        stereo_model, planar_scene.cameras[np.array([0, 8])]
    )
    np.testing.assert_allclose(mapped[1], direct, rtol=0.02)
    sharded = compute_losses(
        stereo_model.replace(network=ViewShardedStereo()), planar_scene.camera(8)
    )
    np.testing.assert_allclose(sharded, direct, rtol=0.02)


def test_render_view_under_jit_accepts_closed_over_model_and_sources(
    stereo_model, planar_scene, sources
):
    model, camera = stereo_model.replace(network=ViewShardedStereo()), planar_scene.camera(8)
    render = partial(nj.render_view, model, sources, camera, np.float32([[9, 9], [30, 20]]))
    np.testing.assert_allclose(jax.jit(render)().rgb, render().rgb, atol=1e-4)


@pytest.mark.slow
def test_run_attack_perturbation_is_constant_under_grad(stereo_model, planar_scene, sources):
    camera = planar_scene.camera(8)
    attack = partial(
        nj.run_attack,
        sources=sources,
        target=camera,
        key=KEY,
        recipe=replace(SHORT_RECIPE, steps=1),
    )

    def compute_mse(model, perturbed):
        return ((nj.render_view(model, perturbed, camera).rgb - planar_scene.image(8)) ** 2).mean()

    actual = jax.grad(lambda model: compute_mse(model, attack(model).sources))(stereo_model)
    expected = jax.grad(compute_mse)(stereo_model, attack(stereo_model).sources)
    np.testing.assert_allclose(actual.params["sharpness"], expected.params["sharpness"], rtol=0.02)


@pytest.mark.slow
def test_non_finite_loss_raises_or_yields_nan_under_jit(stereo_model, planar_scene, sources):
    nan_model = stereo_model.replace(params={"sharpness": jnp.float32(np.nan)})
    attack = partial(
        nj.run_attack, sources=sources, target=planar_scene.camera(8), key=KEY, recipe=SHORT_RECIPE
    )
    with pytest.raises(nj.UserError, match="not finite at step 1"):
        attack(nan_model)
    assert np.isnan(jax.jit(attack)(nan_model).sources.images).all()


@pytest.mark.parametrize(("progress", "weight"), [(0, 0.5), (0.25, 0.25), (0.5, 0), (0.9, 0)])
def test_transparency_term_rewards_low_optical_depth_in_first_half(progress, weight):
    clean = nj.RayOutputs(jnp.zeros((2, 3)), jnp.ones(2), jnp.ones(2, bool), jnp.array([9.0, 1.0]))
    thick, thin = nj.ColorError(transparency=0.5)(clean, clean, progress)
    assert thin - thick == pytest.approx(weight * np.log(10 / 2))


def test_objective_gradient_follows_progress(stereo_model, planar_scene, sources):
    @jax.tree_util.Partial
    def brighten_late(attacked, clean, progress):
        return (progress > 0.6) * attacked.rgb.mean(axis=-1)

    target = nj.OneView(planar_scene.camera(8)).sample(KEY, 64)
    losses = nj.run_attack(
        stereo_model, sources, target, KEY, objective=brighten_late, recipe=SHORT_RECIPE
    ).losses
    np.testing.assert_allclose(losses[:5], losses[0], rtol=1e-5)  # Step 4 is the first past 0.6.
    assert 0 < losses[4] < losses[5]


@pytest.mark.parametrize(
    ("configured_rays", "size", "rays"),
    [(0, (378, 504), 512), (0, (756, 1008), 1016), (7, (756, 1008), 7)],
)
def test_ray_count_grows_with_image_size_unless_set(configured_rays, size, rays):
    assert nj.Recipe(rays=configured_rays).get_ray_count(size) == rays


@pytest.mark.slow
def test_clean_render_replaces_the_clean_pass(stereo_model, planar_scene, sources):
    camera, objective = (
        planar_scene.camera(8),
        nj.WeightedSum(((1.0, nj.ColorError()), (1.0, nj.DepthError()))),
    )
    attack = partial(
        nj.run_attack, stereo_model, sources, key=KEY, objective=objective, recipe=SHORT_RECIPE
    )
    clean_render = nj.render_view(stereo_model, sources, camera)
    expected, actual, inverted = (
        attack(nj.OneView(camera, 0.1, render)).losses
        for render in (None, clean_render, clean_render.replace(rgb=1 - clean_render.rgb))
    )
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    assert inverted[0] > 2 * expected[0]


def test_clean_render_of_another_size_is_rejected(planar_scene):
    strided = nj.Rendering(np.zeros((18, 24, 3)), np.zeros((18, 24)))
    with pytest.raises(nj.UserError, match=r"shape \(18, 24\), but camera.size is \(36, 48\)"):
        nj.OneView(planar_scene.camera(8), clean_render=strided).sample(KEY, 4)
