"""Target samplers, objectives, depth priors, ensembles and optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation, Slerp

import nerfool_jax as nj
from nerfool_jax.attacks.problem import Problem, Step
from nerfool_jax.geometry.trajectories import (
    average_cameras,
    generate_orbit_trajectory,
    interpolate_cameras,
)
from tests.helpers import toy_density_model

KEY = jax.random.key(0)
SHORT_RECIPE = nj.Recipe(steps=12, rays=256)


@pytest.fixture(scope="module")
def sources(planar_scene):
    return planar_scene.views([1, 2, 3, 4])


def make_cameras(planar_scene, rotations, positions):
    """Returns cameras with the scene's intrinsics and the given poses."""
    poses = np.tile(np.eye(4, dtype=np.float32), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations.as_matrix(), positions
    return planar_scene.cameras[: len(poses)].replace(camera_to_world=poses)


@given(st.sampled_from([0, 1e-4, 0.5, 3.1]), st.floats(0, 1), st.integers(0, 999))
def test_interpolate_cameras_matches_scipy_slerp_and_linear_translation(
    planar_scene, angle, fraction, seed
):
    rng = np.random.default_rng(seed)
    first, axis = Rotation.random(rng=rng), Rotation.random(rng=rng).apply([1, 0, 0])
    rotations = Rotation.concatenate([first, Rotation.from_rotvec(angle * axis) * first])
    cameras = make_cameras(planar_scene, rotations, [[0, 0, 0], [1, 2, 4]])
    pose = jax.jit(interpolate_cameras)(cameras[0], cameras[1], fraction).camera_to_world
    np.testing.assert_allclose(
        pose[:3, :3], Slerp([0, 1], rotations)(fraction).as_matrix(), atol=1e-5
    )
    np.testing.assert_allclose(pose[:3, 3], fraction * np.array([1, 2, 4]), atol=1e-6)


def test_average_cameras_and_orbit_trajectory_of_symmetric_rig(planar_scene):
    rotations = Rotation.from_euler("z", [[170], [-170], [175], [-175]], degrees=True)
    cameras = make_cameras(planar_scene, rotations, [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
    np.testing.assert_allclose(
        average_cameras(cameras).camera_to_world, np.diag([-1, -1, 1, 1]), atol=1e-6
    )
    path = generate_orbit_trajectory(cameras, 24).position
    step_lengths = np.linalg.norm(path - np.roll(path, 1, axis=0), axis=-1)
    assert (
        step_lengths.min() > 0.1
        and step_lengths.max() < 0.3
        and np.abs(path).sum(axis=-1).max() <= 1
    )


@pytest.mark.parametrize(("poses", "distinct_count"), [(1, 1), (3, 3), (0, 50)])
def test_between_views_samples_new_interpolated_poses_per_key(planar_scene, poses, distinct_count):
    target = nj.BetweenViews(
        make_cameras(planar_scene, Rotation.identity(2), [[0, 0, 0], [1, 0, 0]]), poses
    )
    sample = jax.jit(nj.BetweenViews.sample, static_argnums=2)
    first, second = (sample(target, jax.random.key(n), 50).rays.origins for n in (0, 1))
    assert len(np.unique(first[:, 0])) == distinct_count and (first[:, 0] != second[:, 0]).all()
    assert first[:, 0].min() > 0 and first[:, 0].max() < 1 and not first[:, 1:].any()


def test_one_view_excludes_margin_pixels(planar_scene):
    camera = planar_scene.camera(8)
    rays = nj.OneView(camera, margin=0.25).sample(KEY, 2000).rays
    pixels = np.round(camera.project(rays.origins + rays.directions)[0]).astype(int)
    assert {*map(tuple, pixels.tolist())} == {(x, y) for x in range(12, 36) for y in range(9, 27)}


def make_outputs(rays, depth, rgb=0.0):
    return nj.RayOutputs(jnp.full((len(depth), 3), rgb), depth, depth >= 0, rays=rays)


def test_depth_error_is_scale_invariant(planar_scene):
    rays, losses = planar_scene.camera(8).rays(jnp.zeros((1, 2))), []
    for unit in (1.0, 1000.0):
        scaled = rays.replace(depth_range=unit * jnp.array([[2.0, 8.0]]))
        losses += nj.DepthError()(
            *(make_outputs(scaled, unit * jnp.array([d])) for d in (5, 3))
        ).tolist()
    assert losses == pytest.approx([4 / 16] * 2)


@pytest.mark.slow
def test_depth_maps_sample_matching_camera_and_fall_back_on_missing_depth(planar_scene):
    maps = np.random.default_rng(0).uniform(2, 4, (2, 18, 24)).astype(np.float32)
    maps[:, 9, 12] = 0
    cameras = jax.device_put(planar_scene.cameras[np.array([3, 3])])
    cameras = cameras.replace(camera_to_world=cameras.camera_to_world.at[0, 0, 3].add(0.01))
    rays = cameras[1].rays(jnp.array([[0.0, 0.0], [47, 35], [11, 20]]))
    depth = nj.DepthMaps(cameras, jnp.asarray(maps)).sample_depth_along(
        rays, jnp.array([0.0, 3, 3])
    )
    np.testing.assert_allclose(depth, maps[1, [0, 17, 10], [0, 23, 5]], rtol=1e-5)
    hole_rays = cameras[1].rays(jnp.array([[24.5, 18.5]]))
    assert (
        nj.DepthMaps(cameras, jnp.asarray(maps)).sample_depth_along(hole_rays, jnp.array([2.5]))
        == 2.5
    )


def test_depth_maps_are_aligned_to_rendered_depth(planar_scene, stereo_model, sources):
    clean, cameras = nj.encode(stereo_model, sources), jax.device_put(planar_scene.cameras[8:9])
    depth = np.array(nj.render_view(stereo_model, clean, cameras[0]).depth)
    depth_mm = np.where(depth > np.median(depth), 1000 * depth, np.nan)
    scaled = nj.DepthMaps.scaled_to(stereo_model, clean, cameras, [depth_mm]).depths[0]
    np.testing.assert_allclose(scaled, np.nan_to_num(depth_mm / 1000), rtol=1e-3)
    estimated = nj.DepthMaps.estimated(stereo_model, clean, cameras, lambda image: 7 / depth - 3)
    np.testing.assert_allclose(estimated.depths[0], depth, rtol=1e-3)


def test_targeted_objective_reprojects_mask_to_other_views(planar_scene):
    target_camera, other = planar_scene.camera(1), planar_scene.camera(2)
    mask = np.zeros((36, 48), np.float32)
    mask[10:14, 20:24] = 1
    inside, outside = target_camera.rays(jnp.array([[21.5, 11.5], [30, 25]])).get_surface_points(
        jnp.full(2, 3.0)
    )
    points = jnp.stack([inside, outside])
    rays, depth = other.rays(other.project(points)[0]), other.world_to_camera(points)[:, 2]
    objective, clean = (
        nj.Targeted(target_camera, np.ones((36, 48, 3)), mask),
        make_outputs(rays, depth, 0.25),
    )
    unchanged, white = (objective(make_outputs(rays, depth, rgb), clean) for rgb in (0.25, 1.0))
    assert unchanged[0] < 0 == unchanged[1] and white[1] < 0 == white[0]


@pytest.mark.slow
def test_ensemble_loss_and_gradient_are_means_over_members(planar_scene, stereo_model, sources):
    models = stereo_model, toy_density_model.load()
    parts = nj.LInfinity(), nj.ColorError(), nj.OneView(planar_scene.camera(8))

    @jax.jit
    def compute_gradient(problem):
        step, start = Step.sample(None, problem, KEY, 16), parts[0].start(KEY, sources)
        return step.compute_loss(start), *step.compute_loss_and_gradient(start, 0.0)

    def make_problem(*members):
        encodings = tuple(nj.encode(member, sources) for member in members)
        return Problem(members, sources, *parts, encodings)

    first, second = (compute_gradient(make_problem(model)) for model in models)
    ensemble = compute_gradient(make_problem(*models))
    assert ensemble[0] == pytest.approx(float(ensemble[1]), rel=1e-4)
    for actual, first_term, second_term in zip(ensemble, first, second, strict=True):
        expected = (first_term + second_term) / 2
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(actual).max())


@pytest.mark.slow
def test_smoothing_blurs_color_gradient_but_not_encoder_gradient(
    planar_scene, stereo_model, sources
):
    camera, zero_perturbation = planar_scene.camera(8), 0 * sources.images
    rays = camera.rays(camera.pixels()[::9, 20])
    batch = nj.RayBatch(rays, make_outputs(rays, jnp.ones(4)))

    def compute_image_gradient(surface, smoothing):
        threat, recipe = nj.LInfinity(8.0, surface), nj.Recipe(smoothing=smoothing)
        problem = Problem((stereo_model,), sources, threat, nj.ColorError(0.0), batch)
        compute_gradient = jax.jit(
            lambda p: recipe.compute_direction(Step(None, p, batch, KEY), zero_perturbation, 0.0)
        )
        return np.asarray(compute_gradient(problem)[1])

    encoder_gradient = compute_image_gradient("features", 0.0)
    total_gradient = compute_image_gradient("images", 0.0)
    expected = gaussian_filter(total_gradient - encoder_gradient, 1.5, radius=5, axes=(1, 2))
    assert np.abs(encoder_gradient).max() > 0.1 * np.abs(expected).max() > 0
    actual = compute_image_gradient("images", 1.5) - encoder_gradient
    np.testing.assert_allclose(actual, expected, atol=1e-2 * np.abs(expected).max())


@pytest.mark.slow
def test_optimizers_rank_adam_over_fgsm_and_noise_last(planar_scene, stereo_model, sources):
    camera = planar_scene.camera(8)
    clean, mse = nj.render_view(stereo_model, sources, camera).rgb, {}
    recipes = {
        "adam": SHORT_RECIPE,
        "fgsm": nj.Recipe.fgsm().replace(rays=256),
        "noise": nj.Recipe.noise().replace(rays=256),
        "search": nj.RandomSearch(steps=150, rays=256),
    }
    for name, recipe in recipes.items():
        result = nj.run_attack(stereo_model, sources, camera, KEY, recipe=recipe)
        mse[name] = (
            (nj.render_view(stereo_model, result.encoding, camera).rgb - clean) ** 2
        ).mean()
        size = np.abs(255 * result.perturbation)
        assert size.max() < 8.001 and (name != "noise" or (size > 7.9).mean() > 0.9)
    assert mse["adam"] > mse["fgsm"] and min(mse["fgsm"], mse["search"]) > mse["noise"]


@jax.tree_util.Partial
def brighten(attacked, clean, progress):
    return attacked.rgb.mean(axis=-1)


@pytest.mark.slow
def test_restarts_keep_highest_loss_with_and_without_jit(planar_scene, stereo_model, sources):
    batch = nj.OneView(planar_scene.camera(8)).sample(KEY, 16)

    def compute_brightness(restarts):
        recipe = nj.Recipe(steps=0, rays=16, restarts=restarts)
        result = nj.run_attack(stereo_model, sources, batch, KEY, objective=brighten, recipe=recipe)
        return stereo_model.render_rays(result.encoding, batch.rays).rgb.mean()

    values = [float(compute_brightness(restarts)) for restarts in range(1, 9)]
    assert values == sorted(values) and values[-1] > values[0]
    assert jax.jit(compute_brightness, static_argnums=0)(2) == pytest.approx(values[1], abs=1e-5)


def test_mix_combines_density_and_color_from_different_encodings(planar_scene, sources):
    model, camera = toy_density_model.load(), planar_scene.camera(8)
    clean = nj.encode(model, sources)
    other = nj.encode(model, sources.replace(images=sources.images[::-1]))
    mixed = nj.render_view(*nj.mix(model, density=other, color=clean), camera)
    # This model's density reads only the features, and its colors only the images.
    expected = nj.render_view(model, nj.Encoding(other.features, sources), camera)
    np.testing.assert_allclose(mixed.rgb, expected.rgb, atol=1e-5)
    np.testing.assert_allclose(mixed.depth, expected.depth, atol=1e-5)
