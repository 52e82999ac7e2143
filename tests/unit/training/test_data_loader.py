from dataclasses import replace
from unittest.mock import Mock

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerfool_jax as nj
from nerfool_jax.builders.dataset import make_data_loader
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.training.data_loader import Collection, DataLoader
from nerfool_jax.training.example_sampler import ExampleSampler
from tests.helpers import toy_trainable_model, writers
from tests.helpers.commands import make_flags
from tests.helpers.synthetic import PLANE_DEPTH, write_planar_scene

SAMPLER = ExampleSampler(crop_size=(24, 30), ray_count=20, source_count=3, source_norm=2, flip=True)


def build_data_loader(*settings):
    config = nj.load_config(toy_trainable_model.__file__, make_flags(*settings))
    return make_data_loader(config, load_inputs(config))


@given(st.integers(0, 2**32 - 1))
@pytest.mark.slow
def test_sample_example_crop_and_flip_preserve_ray_colors(planar_scene, seed):
    example = SAMPLER.sample_example(planar_scene, np.random.default_rng(seed))
    assert example.source_images.shape == (3, 24, 30, 3) and example.colors.shape == (20, 3)
    corners = np.float32([[0, 0], [29, 23]])
    views = [(example.target_camera, example.pixels, example.colors)]
    views += [
        (example.source_cameras[i], corners, example.source_images[i, [0, 23], [0, 29]])
        for i in range(3)
    ]
    for camera, pixels, colors in views:
        (view,) = np.flatnonzero((planar_scene.cameras.position == camera.position).all(axis=1))
        points = camera.rays(pixels).points(np.full((len(pixels), 1), PLANE_DEPTH))[:, 0]
        x, y = np.round(planar_scene.cameras[view].project(points)[0]).astype(int).T
        np.testing.assert_array_equal(colors, planar_scene.images_uint8[view][y, x])


@pytest.mark.slow
def test_example_sampler_matches_pool_and_flip_probabilities(planar_scene):
    rng = np.random.default_rng(0)
    view_sets = [SAMPLER.sample_views(planar_scene, rng) for _ in range(2000)]
    nearest_fraction = np.mean(
        [tuple(sources) == planar_scene.nearest_sources(t, 3) for t, *sources in view_sets]
    )
    assert nearest_fraction == pytest.approx(0.2 + 0.45 / 20 + 0.35 / 35, abs=0.03)
    assert 2 < sum(target in sources for target, *sources in view_sets) < 25
    assert (
        70
        < sum(
            SAMPLER.sample_example(planar_scene, rng).target_camera.focal[0] < 0 for _ in range(200)
        )
        < 130
    )


@pytest.mark.parametrize("data", ["()", "(('generated/1',1,16),)"])
@pytest.mark.slow
def test_data_loader_excludes_test_and_validation_views(data):
    data_loader = build_data_loader("scene.targets=(2,)", f"train.data={data}")
    positions, sampled_views = nj.load_scene("generated/1", 16).cameras.position, set()
    for example in map(data_loader.load_example, range(200)):
        for position in (example.target_camera.position, *example.source_cameras.position):
            sampled_views |= {*np.flatnonzero((positions == position).all(axis=1)).tolist()}
    assert sampled_views == set(range(20)) - {2, 7, 13}


def test_data_loader_samples_by_weight_and_opens_scenes_lazily(planar_scene):
    opened_names = []

    def make_collection(name, weight, scene_count):
        return Collection(weight, scene_count, lambda _: opened_names.append(name) or planar_scene)

    data_loader = DataLoader(
        [make_collection("small", 3, 1), make_collection("huge", 1, 10**9)], SAMPLER, seed=0
    )
    for index in range(400):
        data_loader.load_example(index)
    assert len(opened_names) == 400 and opened_names.count("small") == pytest.approx(300, abs=30)


def test_data_loader_host_shards_match_global_batch_after_resume(planar_scene):
    data_loader = DataLoader([Collection(1, 1, lambda _: planar_scene)], SAMPLER, seed=1)
    global_batches = data_loader.iterate_batches(0, 4, range(4))
    next(global_batches)
    host_batches = [
        next(data_loader.iterate_batches(4, 4, indices)) for indices in (range(2), range(2, 4))
    ]
    concatenated = jax.tree.map(lambda *leaves: np.concatenate(leaves), *host_batches)
    chex.assert_trees_all_equal(concatenated, next(global_batches))
    assert (
        replace(data_loader, seed=2).load_example(0).pixels != data_loader.load_example(0).pixels
    ).any()


@pytest.mark.slow
def test_data_loader_crops_mixed_resolutions_to_one_shape(tmp_path):
    write_planar_scene(tmp_path / "portrait", (60, 44))
    data_loader = build_data_loader(f"train.data=(({str(tmp_path)!r},1,1),('generated/2-4',1,12))")
    assert {data_loader.load_example(n).source_images.shape for n in range(20)} == {(4, 32, 40, 3)}


@pytest.mark.slow
def test_data_loader_skips_short_clip_with_one_warning(tmp_path):
    synthetic_capture = writers.generate_capture()
    for name in ("spaces", "scanned", "colmap"):
        writers.WRITERS[name](tmp_path / "mixed" / f"{name} scene", synthetic_capture)
    writers.write_realestate(tmp_path / "frames" / "long", synthetic_capture)
    writers.write_realestate(
        tmp_path / "frames" / "short", synthetic_capture.select_views(slice(4))
    )
    data = tuple((str(tmp_path / name), 1, 1) for name in ("mixed", "frames"))
    config = nj.load_config(toy_trainable_model.__file__, make_flags(f"train.data={data}"))
    listener = Mock()
    data_loader = make_data_loader(config, load_inputs(config), listener)
    assert {data_loader.load_example(n).source_images.shape for n in range(40)} == {(4, 32, 40, 3)}
    ((note,),) = (call.args for call in listener.note.call_args_list)
    assert "short has only 3 training views" in note
