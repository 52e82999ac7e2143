"""The LLFF format: cameras, depth range, split, source selection and invalid files."""

import itertools
import shutil

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from tests.helpers.synthetic import write_planar_scene


@pytest.fixture
def scene_directory(planar_scene_directory, tmp_path):
    return shutil.copytree(planar_scene_directory, tmp_path / "wall")


def test_llff_cameras_are_consistent_with_images(stereo_model, planar_scene):
    sources = planar_scene.views(planar_scene.nearest_sources(8))
    render, ground_truth = (
        nj.render_view(stereo_model, sources, planar_scene.camera(8)),
        planar_scene.image(8),
    )
    interior = np.s_[10:-10, 12:-12]
    assert nj.psnr(render.rgb[interior], ground_truth[interior]) > 28
    assert nj.psnr(sources.images.mean(axis=0)[interior], ground_truth[interior]) < 20


def test_llff_depth_range_and_default_split(planar_scene, planar_scene_directory):
    rows = np.load(planar_scene_directory / "poses_bounds.npy")
    near, far = rows[:, 15].min(), rows[:, 16].max()
    np.testing.assert_allclose(
        planar_scene.camera(3).depth_range, [1.2, 1.6 * far / (0.75 * near)], rtol=1e-6
    )
    assert planar_scene.test_views == (0, 8)


def test_nearest_sources_ranks_by_requested_norm(planar_scene, planar_scene_directory):
    positions = {
        # The L1 norm is not rotation invariant, so it needs the recentered positions.
        1: np.asarray(planar_scene.cameras.position),
        2: np.load(planar_scene_directory / "poses_bounds.npy")[:, 3:15:5],
    }
    rankings = {1: [], 2: []}
    for norm, target in itertools.product(rankings, range(10)):
        distances = (np.abs(positions[norm] - positions[norm][target]) ** norm).sum(axis=1)
        expected = [view for view in distances.argsort() if view not in (0, 8, target)][:7]
        assert list(planar_scene.nearest_sources(target, 7, norm)) == expected
        rankings[norm].append(expected)
    assert rankings[1] != rankings[2], "the scene must distinguish the two norms"
    assert [list(planar_scene.nearest_sources(target, 7)) for target in range(10)] == rankings[2]


@pytest.mark.parametrize(("norm", "expected"), [(1, {1, 2}), (2, {3, 4})])
def test_source_norm_selects_nearest_and_central_sources(norm, expected):
    # From the origin, views 1 and 2 are at distance 3. Views 3 and 4 are at 4 (L1) or 2.83 (L2).
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[:, :2, 3] = [(0, 0), (3, 0), (-3, 0), (2, 2), (-2, -2)]
    scene = nj.Scene.from_arrays(np.zeros((5, 32, 32, 3), np.uint8), poses, 32, (1, 9))
    assert set(scene.nearest_sources(0, 2, norm)) == expected
    assert set(scene.central_sources(2, norm)) == expected


def test_load_scene_applies_splits_and_view_margins(planar_scene, planar_scene_directory):
    splits = [("wall", 10, (2,), (4, 5, 6)), ("wall", 11, (3,), (4,)), ("other", 10, (3,), (4,))]
    scene = nj.load_scene(planar_scene_directory, 1, splits=splits, view_margins=(0.8, 1.2))
    assert scene.test_views == (2,) and set(scene.nearest_sources(2, 3)) == {4, 5, 6}
    np.testing.assert_allclose(
        scene.cameras.depth_range, planar_scene.bounds * [0.8, 1.2], rtol=1e-6
    )


def test_llff_downsamples_without_modifying_scene_directory(tmp_path):
    directory = write_planar_scene(tmp_path / "scene", size=(65, 96), factor=2)
    (directory / "images_4").mkdir()  # Incomplete, as after a failed `mogrify`.
    shutil.copy(directory / "images_2" / "005.png", directory / "images_4")
    before = sorted(directory.rglob("*"))
    scene = nj.load_scene(directory, factor=4)
    expected = Image.open(directory / "images_2" / "000.png").resize(
        (48, 33), Image.Resampling.LANCZOS
    )
    np.testing.assert_array_equal(scene.images_uint8[0], expected)
    np.testing.assert_allclose(scene.camera(0).focal, 48)
    np.testing.assert_allclose(nj.load_scene(directory, size=(52, 48)).camera(0).focal, [48, 76.8])
    assert sorted(directory.rglob("*")) == before


def test_llff_uses_complete_downscaled_directory(tmp_path):
    directory = write_planar_scene(tmp_path / "scene", size=(64, 96))
    (directory / "images_2").mkdir()
    for view in range(10):
        downscaled = Image.open(directory / "images" / f"{view:03d}.png").reduce(2)
        downscaled.save(directory / "images_2" / f"image{view}.png")
    expected = iio.imread(directory / "images_2" / "image7.png")
    np.testing.assert_array_equal(nj.load_scene(directory, factor=2).images_uint8[7], expected)


def test_llff_handles_hidden_files_and_image_modes(scene_directory, planar_scene):
    images = scene_directory / "images"
    for hidden_name in (".DS_Store", "._000.png", "Thumbs.db"):
        (images / hidden_name).write_bytes(b"\0junk")
    Image.open(images / "001.png").convert("RGBA").save(images / "001.png")
    (images / "002.png").rename(images / "002.PNG")
    gray = planar_scene.images_uint8[3][..., 0]
    iio.imwrite(images / "003.png", gray.astype(np.uint16) * 257)
    scene = nj.load_scene(scene_directory, factor=1)
    for view in (0, 1, 2, 9):
        np.testing.assert_array_equal(scene.image(view), planar_scene.image(view))
    np.testing.assert_array_equal(scene.images_uint8[3], np.stack([gray] * 3, axis=-1))


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (3, np.inf, "non-finite"),
        (0, 5.0, "not a rotation"),
        (15, -1.0, "bounds"),
        (14, 0.0, "focal"),
    ],
)
def test_llff_rejects_invalid_poses(scene_directory, column, value, cause):
    rows = np.load(scene_directory / "poses_bounds.npy")
    rows[4, column] = value
    np.save(scene_directory / "poses_bounds.npy", rows)
    with pytest.raises(nj.UserError, match=f"view 4 has .*{cause}"):
        nj.load_scene(scene_directory, factor=1)


def test_llff_rejects_pickled_or_truncated_poses_file(scene_directory):
    file = scene_directory / "poses_bounds.npy"
    original = file.read_bytes()
    np.save(file, np.array([{}], object))
    for data in (file.read_bytes(), original[:300], b""):
        file.write_bytes(data)
        with pytest.raises(nj.UserError, match="truncated or not a NumPy array"):
            nj.load_scene(scene_directory, factor=1)


def test_llff_error_names_corrupt_or_rotated_image(scene_directory):
    images = scene_directory / "images"
    (images / "002.png").write_bytes((images / "002.png").read_bytes()[:200])
    iio.imwrite(images / "003.png", np.zeros((48, 36, 3), np.uint8))
    scene = nj.load_scene(scene_directory, factor=1)
    with pytest.raises(nj.UserError, match=r"002\.png cannot be read"):
        scene.image(2)
    with pytest.raises(nj.UserError, match=r"003\.png is 36x48"):
        scene.image(3)
    shutil.copy(images / "003.png", images / "000.png")
    with pytest.raises(nj.UserError, match="rotated or cropped"):
        nj.load_scene(scene_directory, factor=1)
