"""The samples of `protect`'s expectation: views, models and the victim's preprocessing."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.protection.schedule import Schedule, choose_model
from nerfool_jax.protection.victim_preprocessing import PreprocessedLInfinity, Preprocessing


def test_schedule_covers_isolated_views_and_mostly_takes_the_nearest(planar_scene):
    poses = np.array(planar_scene.cameras.camera_to_world)
    poses[4, 0, 3] = 100
    scene = replace(planar_scene, cameras=planar_scene.cameras.replace(camera_to_world=poses))
    schedule, rng = Schedule(scene, 3, 2, seed=0), np.random.default_rng(0)
    selections, nearest_count = [schedule.select(step, rng) for step in range(120)], 0
    assert {view for s in selections[:10] for view in s.sources} == set(range(10))
    assert {s.target for s in selections[10:20]} == set(range(10))
    for target, sources in selections:
        distances = np.linalg.norm(poses[:, :3, 3] - poses[target, :3, 3], axis=1)
        assert (np.diff(distances[[target, *sources]]) > 0).all()
        nearest_count += sources == tuple(distances.argsort()[1:4])
    assert nearest_count / 120 == pytest.approx(0.85**3, abs=0.1)


def test_choose_model_favors_the_least_damaged_and_omits_none():
    rng = np.random.default_rng(0)
    draws = [choose_model(2, [0, 0, 1], [0.03, 0.03, 0.01], rng) for _ in range(400)]
    assert np.mean(draws) == pytest.approx(0.75, abs=0.06)
    assert choose_model(2, [1] + [0] * 100, [9.0] + [0.01] * 100, rng) == 1


def test_preprocessing_matches_pillow_and_keeps_rays_on_their_colors(planar_scene):
    views, rng, sizes = planar_scene.views([1]), np.random.default_rng(0), set()
    filters = Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
    for _ in range(8):
        preprocessing = Preprocessing.sample(rng, (36, 48), (18, 24), 1.8, 0)
        window, (top, left) = preprocessing.resample(views), preprocessing.corner.astype(int)
        sizes.add(size := tuple(np.round(preprocessing.scale * (36, 48)).astype(int)))
        resized = Image.fromarray(planar_scene.images_uint8[1]).resize(
            size[::-1], filters[preprocessing.filter_index]
        )
        expected = np.asarray(resized)[top : top + 18, left : left + 24]
        np.testing.assert_allclose(255 * window.images[0], expected, atol=2)
        # The resized image's top-left corner is the original's.
        ray = window.cameras[0].rays(np.float32([-left - 0.5, -top - 0.5])).directions
        expected_ray = views.cameras[0].rays(np.float32([-0.5, -0.5])).directions
        np.testing.assert_allclose(ray, expected_ray, atol=1e-6)
    assert len(sizes) > 4


@pytest.mark.slow
def test_threat_compresses_the_window_and_hides_transparent_pixels(planar_scene):
    views = planar_scene.views([1])
    preprocessing = Preprocessing.sample(np.random.default_rng(0), (36, 48), (32, 32), 1, 30)
    threat = PreprocessedLInfinity(8, preprocessing=preprocessing, opacity=np.zeros((1, 36, 48, 1)))
    actual, _ = threat.apply(views.images * 0 + 0.5, views)
    assert 20 < nj.psnr(actual.images[0], preprocessing.resample(views).images[0]) < 35
