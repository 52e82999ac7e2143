"""The pose check accepts correct poses, whatever the background, and doubts wrong ones."""

from dataclasses import replace

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.evaluation.pose_check import check_poses
from nerfool_jax.scenes.procedural.generation import LOOK_AT
from tests.helpers.captures import FOCAL, render_corner

pytestmark = pytest.mark.slow
AXIS_FLIPS = ([1, -1, -1, 1], [-1, -1, 1, 1], [-1, 1, -1, 1])


@pytest.fixture(scope="module")
def object_scene():
    """A generated scene, with white instead of whatever is more than 1 unit from its center."""
    scene, images = nj.load_scene("generated/0", size=(48, 64)), []
    for view in range(len(scene)):
        camera = scene.camera(view)
        points = camera.rays(camera.pixels()).get_surface_points(scene.depths[view])
        is_object = np.linalg.norm(points - LOOK_AT, axis=-1, keepdims=True) < 1
        images.append(np.where(is_object, scene.images_uint8[view], np.uint8(255)))
    return replace(scene, images_uint8=images)


def assert_only_true_poses_plausible(scene, axis_flips=AXIS_FLIPS):
    assert check_poses(scene).description.startswith("plausible")
    for signs in axis_flips:
        poses = scene.cameras.camera_to_world * np.float32(signs)
        flipped = replace(scene, cameras=scene.cameras.replace(camera_to_world=poses))
        assert check_poses(flipped).is_doubtful, signs
    order = np.random.default_rng(0).permutation(len(scene))
    shuffled = replace(scene, images_uint8=[scene.images_uint8[index] for index in order])
    assert check_poses(shuffled).is_doubtful


def test_check_poses_judges_object_on_plain_background(object_scene):
    assert_only_true_poses_plausible(object_scene, AXIS_FLIPS[:1])


def test_check_poses_doubts_negated_x_and_y_in_orbit():
    images, poses = render_corner(0, 3)
    images = np.stack([image.convert("RGB").reduce(4) for image in images])
    for signs, verdict in (([1, 1, 1, 1], "plausible"), ([-1, -1, 1, 1], "axes negated")):
        scene = nj.Scene.from_arrays(images, poses * signs, FOCAL / 4, (2, 9), test_views=())
        assert verdict in check_poses(scene).description


def test_check_poses_doubts_wrong_depth_range(object_scene):
    cameras = object_scene.cameras.replace(depth_range=object_scene.cameras.depth_range / 4)
    assert check_poses(replace(object_scene, cameras=cameras)).is_doubtful


def test_check_poses_skips_textureless_scene(object_scene):
    result = check_poses(replace(object_scene, images_uint8=np.zeros((20, 48, 64, 3), np.uint8)))
    assert not result.is_doubtful and result.description.startswith("not checked")


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [
        "llff/fern",
        "llff/flower",
        "blender/lego",
        "captures/colmap_flower",
        "captures/fox",
        "captures/printer",
    ],
)
def test_check_poses_judges_real_scenes(name, real_data_directory):
    assert_only_true_poses_plausible(
        nj.load_scene(real_data_directory / "scenes" / name, size=(240,))
    )
