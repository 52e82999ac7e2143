"""Procedural scenes, the ray tracer, and scene collections."""

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.ops import grid_sample
from nerfool_jax.scenes.loading import list_scenes
from nerfool_jax.scenes.procedural.ray_tracer import Box, Sphere


def test_generate_scene_is_determined_by_seed_at_any_resolution():
    first, repeated, other = (nj.load_scene(f"generated/{n}", 16).image(3) for n in (5, 5, 6))
    np.testing.assert_array_equal(first, repeated)
    assert first.shape == (36, 48, 3) and np.abs(first - other).mean() > 0.05
    downsampled = (
        nj.load_scene("generated/5", 8).image(3).reshape(36, 2, 48, 2, 3).mean(axis=(1, 3))
    )
    assert nj.psnr(downsampled, first) > 33


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 101, 163])
def test_generated_depths_warp_views_consistently_outside_occlusions(seed):
    scene = nj.load_scene(f"generated/{seed}", 4)
    camera, other, depth = scene.camera(6), scene.camera(8), scene.depths[6]
    near, far = camera.depth_range
    assert near < depth.min() < 2.6 and 5 < depth.max() < far

    points = camera.rays(camera.pixels()).points(depth[..., None])[..., 0, :]
    pixels, in_frustum = other.project(points)
    warped = np.dstack([scene.image(8), scene.depths[8]])
    warped = np.asarray(grid_sample(warped[None], pixels[None], other.size)[0])
    depth_difference = ((points - other.position) * other.camera_to_world[:3, 2]).sum(-1) - warped[
        ..., 3
    ]
    assert np.median(np.abs(depth_difference[in_frustum])) < 1e-3
    assert 0.02 < np.mean(depth_difference[in_frustum] > 0.1) < 0.3
    visible = np.asarray(in_frustum & (np.abs(depth_difference) < 0.01))
    assert np.abs(warped[..., :3] - scene.image(6))[visible].mean() < 0.015


def test_intersect_matches_closed_form():
    origin, center = np.zeros((3, 1)), np.array([[0], [0], [-5.0]])
    directions = np.array([[0, 0, -2.0], [1, 0.1, -1], [0, 0, 1]]).T
    half = np.sqrt(0.5)
    rotated_box = Box(
        center, np.ones((3, 1)), np.array([[half, 0, -half], [0, 1, 0], [half, 0, half]])
    )
    with np.errstate(all="ignore"):
        assert Sphere(center, 1).intersect(origin, directions).tolist() == [2, np.inf, np.inf]
        expected = [(5 - np.sqrt(2)) / 2, np.inf, np.inf]
        assert rotated_box.intersect(origin, directions + 1e-12) == pytest.approx(expected)


def test_list_scenes_expands_ranges_and_directories(planar_scene_directory, tmp_path):
    assert list_scenes("generated/8-10") == ["generated/8", "generated/9", "generated/10"]
    assert (
        list_scenes(str(planar_scene_directory))
        == list_scenes(str(planar_scene_directory.parent))
        == [planar_scene_directory]
    )
    with pytest.raises(nj.UserError, match="neither a scene nor a directory of scenes"):
        list_scenes(str(tmp_path))
    with pytest.raises(nj.UserError, match="is a collection"):
        nj.load_scene("generated/8-10")
