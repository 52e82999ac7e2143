"""The variants of NSVF's, NeX's, MVSNet's and IDR's layouts."""

import itertools
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.scenes.hashing import hash_scene_directory
from nerfool_jax.scenes.loading import list_scenes, read_capture
from tests.helpers import writers
from tests.helpers.writers import WRITERS, assert_similar


@pytest.fixture
def orbit():
    """Returns 20 views with one lens, from 2.1 to 5 units away from the origin."""
    capture = writers.make_blank_capture((36, 48))
    return replace(capture, intrinsics=np.tile([50.0, 50, 25, 17], (20, 1)))


@pytest.mark.parametrize(
    "text",
    [
        "50 25 17 0.\n0. 0. 0.\n0.\n1.\n36 48\n",
        "100 50 34 0.\n0. 0. 0.\n0.\n1.\n72 96\n",
        "100 50 34 0.\n0. 0. 0.\n1.\n96 72\n",
        "50 25 17 0.\n0. 0. 0.\n0.\n1.\n800 800\n",
        "50 25 17 0\n",
        "50 0 25\n0 50 17\n0 0 1\n\n",
        "50 0 25 0 0 50 17 0 0 0 1 0 0 0 0 1",
    ],
    ids=["lines", "resized", "width_first", "unrelated_size", "one_line", "3x3", "flat_4x4"],
)
def test_nsvf_reads_each_form_of_intrinsics(text, orbit, tmp_path):
    writers.write_nsvf(tmp_path, orbit)
    (tmp_path / "intrinsics.txt").write_text(text)
    cameras = nj.load_scene(tmp_path, None).cameras
    np.testing.assert_allclose([*cameras.focal[3], *cameras.principal_point[3]], [50, 50, 25, 17])


def test_nsvf_depths_contain_box_away_from_origin(orbit, tmp_path):
    offset = np.array([10, -20, 30])
    orbit.poses[:, :3, 3] += offset
    writers.write_nsvf(tmp_path, orbit)
    limits = offset + np.array([[-0.3, -0.9, -0.5], [0.6, 0.2, 0.4]])
    np.savetxt(tmp_path / "bbox.txt", [[*limits.ravel(), 0.1]])
    corners = np.array([(*corner, 1) for corner in itertools.product(*limits.T)])
    depths = np.linalg.inv(orbit.poses)[:, 2] @ corners.T
    scene = nj.load_scene(tmp_path, 1)
    np.testing.assert_allclose(scene.bounds.T, [depths.min(axis=1), depths.max(axis=1)])
    assert (scene.cameras.depth_range * [-1, 1] > scene.bounds * [-1, 1]).all()
    directions = orbit.poses[:, :3, 3] - limits.mean(axis=0)
    cosines = directions[:8] @ directions[10] / np.linalg.norm(directions[:8], axis=1)
    assert list(scene.nearest_sources(10, 3)) == list(np.argsort(-cosines)[:3])


def test_nsvf_handles_box_around_behind_or_missing(orbit, tmp_path):
    writers.write_nsvf(tmp_path, orbit)
    (tmp_path / "bbox.txt").write_text("-9 -9 -9 9 9 9")
    assert (nj.load_scene(tmp_path, 1).cameras.depth_range > 0).all()
    for text, cause in (("90 0 0 91 1 1", "volume behind it"), ("1 1 1 0 0 0", "Write x_min")):
        (tmp_path / "bbox.txt").write_text(text)
        with pytest.raises(nj.UserError, match=cause):
            nj.load_scene(tmp_path, 1)
    (tmp_path / "bbox.txt").unlink()
    (tmp_path / "rgb").rename(tmp_path / "images")
    scene = nj.load_scene(tmp_path, 1)
    assert scene.test_views == tuple(range(8, 20)) and "estimated" in scene.notes[-1]


def test_nsvf_splits_by_prefix_and_composites_on_white(orbit, tmp_path):
    writers.write_nsvf(tmp_path, orbit, test_prefix=1)
    Image.new("RGBA", (48, 36), (0, 100, 200, 51)).save(tmp_path / "rgb" / "0_0000.png")
    scene = nj.load_scene(tmp_path, 1)
    assert (scene.source_views, scene.test_views) == (tuple(range(8)), tuple(range(8, 20)))
    assert (scene.images_uint8[0] == (204, 224, 244)).all()
    for file in list(tmp_path.glob("*/1_0011.*")):
        file.rename(file.with_stem("2_0000"))
    scene = nj.load_scene(tmp_path, 1)
    assert (scene.source_views, scene.test_views) == (tuple(range(8)), (19,))
    for file in list(tmp_path.glob("*/?_*")):
        file.rename(file.with_name(file.name.replace("_", "")))
    scene = nj.load_scene(tmp_path, 1)
    assert (scene.format, scene.test_views, len(scene.source_views)) == ("nsvf", (0, 8, 16), 17)


@pytest.mark.parametrize("name", ["nsvf", "scanned", "mvsnet", "idr"])
@pytest.mark.parametrize("scale", [0.5, 2])
def test_intrinsic_matrix_for_other_resolution_is_rejected(name, scale, orbit, tmp_path):
    WRITERS[name](tmp_path, replace(orbit, intrinsics=scale * orbit.intrinsics))
    with pytest.raises(nj.UserError, match="48x36 images, so they may have been resized"):
        nj.load_scene(tmp_path, 1)


def test_intrinsic_matrix_may_be_shifted_but_not_skewed(orbit, tmp_path):
    writers.write_nsvf(tmp_path, orbit)
    (tmp_path / "intrinsics.txt").write_text("50 0.001 5\n0 60 17\n0 0 1")
    camera = nj.load_scene(tmp_path, 1).cameras[0]
    np.testing.assert_allclose([*camera.focal, *camera.principal_point], [50, 60, 5, 17])
    (tmp_path / "intrinsics.txt").write_text("50 4 25\n0 50 17\n0 0 1")
    with pytest.raises(nj.UserError, match="skew of 4"):
        nj.load_scene(tmp_path, 1)


def test_deepvoxels_honors_world_to_camera_flag_and_notes_grid_center(orbit, tmp_path):
    directory = tmp_path / "test" / "vase"
    writers.write_deepvoxels(directory, replace(orbit, poses=np.linalg.inv(orbit.poses)))
    file = directory / "intrinsics.txt"
    file.write_text(file.read_text().replace("0. 0. 0.", "0. 0.5 0.") + "1\n")
    scene = nj.load_scene(directory, None)
    np.testing.assert_allclose(scene.cameras.camera_to_world, orbit.poses, atol=1e-5)
    assert "grid center is ignored" in scene.notes[0]


@pytest.mark.parametrize("column_count", [4, 5])
def test_llff_reads_nex_intrinsics(column_count, orbit, tmp_path):
    writers.write_llff(tmp_path, orbit)
    rows = np.load(tmp_path / "poses_bounds.npy")
    matrices = rows[:, :15].reshape(-1, 3, 5)[..., :column_count]
    np.save(tmp_path / "poses_bounds.npy", np.hstack([matrices.reshape(20, -1), rows[:, 15:]]))
    if column_count == 4:
        with pytest.raises(nj.UserError, match=r"hwf_cxcy\.npy is missing"):
            nj.load_scene(tmp_path, 1)
    np.save(tmp_path / "hwf_cxcy.npy", np.array([36, 48, 51, 53, 22, 19.5])[:, None])
    scene = nj.load_scene(tmp_path, 1)
    focal, center = np.tile([51, 53], (20, 1)), np.tile([22, 19.5], (20, 1))
    assert_similar(scene.cameras, nj.Camera(focal, center, orbit.poses, None, orbit.size))
    np.testing.assert_allclose(scene.bounds[0] / scene.unit, [1.5, 7])
    np.save(tmp_path / "hwf_cxcy.npy", np.ones(5))
    with pytest.raises(nj.UserError, match=r"not \(h, w, fx"):
        nj.load_scene(tmp_path, 1)


@pytest.mark.parametrize(
    ("depths", "far"), [("2 0.01", 3.92), ("2 0.01 100", 3), ("2 0.01 100 7", 7), ("2 6", 6)]
)
def test_mvsnet_reads_each_form_of_depth_line(depths, far, orbit, tmp_path):
    orbit.save(tmp_path / "blended_images", "{:08d}.png")
    writers.save_mvsnet_cameras(tmp_path / "cams", orbit, depths)
    scene = nj.load_scene(tmp_path, 1)
    np.testing.assert_allclose(scene.cameras.depth_range[5] / scene.unit, [2, far], rtol=1e-6)


def test_dtu_follows_mvsnerf_protocol(orbit, tmp_path, monkeypatch):
    directory, capture = (
        tmp_path / "Rectified" / "scan1_train",
        orbit.select_views(np.arange(49) % 20),
    )
    for light in (0, 3, 6):
        writers.write_dtu(directory, replace(capture, images=capture.images + light), light)
    (directory / "rect_001_3_r5000.png").unlink()
    monkeypatch.chdir(directory.parent)
    scene = nj.load_scene("scan1_train", 1)
    assert [scene.files[view].name[5:8] for view in scene.test_views] == [
        "033",
        "025",
        "024",
        "045",
    ]
    assert len(scene.source_views) == 16 and (scene.images_uint8[0] == 3).all()
    np.testing.assert_allclose(scene.cameras.position, capture.poses[1:, :3, 3] / 200, atol=1e-6)
    np.testing.assert_allclose(scene.cameras.focal, 50)
    np.testing.assert_allclose(scene.cameras.depth_range[0], [2.125, 4.525])
    assert "Skipped 1 of the 49 views" in scene.notes[0]
    assert scene.notes[1:] == ("Using only the images of lighting condition 3.",)


def test_dtu_handles_other_light_and_missing_cameras(orbit, tmp_path):
    directory = tmp_path / "Rectified" / "scan1_train"
    writers.write_dtu(directory, orbit, light=5)
    assert list_scenes(str(directory.parent)) == [directory]
    with pytest.raises(nj.UserError, match=r"such as .*Rectified/scan1_train"):
        nj.load_scene(tmp_path, 1)
    digest = hash_scene_directory(directory)
    (tmp_path / "Cameras" / "train" / "00000019_cam.txt").unlink()
    assert hash_scene_directory(directory) != digest
    skipped_note, light_note = nj.load_scene(directory, 1).notes
    assert "1 of the images (no pose)" in skipped_note and "condition 5" in light_note
    shutil.rmtree(tmp_path / "Cameras" / "train")
    with pytest.raises(nj.UserError, match="Cameras/train, which has none"):
        nj.load_scene(directory, 1)


@pytest.mark.parametrize("factor", [1, -0.3])
def test_idr_normalizes_to_unit_sphere(factor, orbit, tmp_path):
    poses = orbit.poses.copy()
    poses[:, :3, 3] = 300 * poses[:, :3, 3] + [5, -40, 600]
    writers.write_idr(
        tmp_path, replace(orbit, poses=poses), "cameras_sphere.npz", (5, -40, 600), 300, factor
    )
    scene, distances = nj.load_scene(tmp_path, 1), np.linalg.norm(orbit.poses[:, :3, 3], axis=1)
    np.testing.assert_allclose(scene.cameras.camera_to_world, orbit.poses, atol=1e-5)
    np.testing.assert_allclose(scene.cameras.principal_point[0], [24.5, 16.5], rtol=1e-6)
    np.testing.assert_allclose(scene.bounds, distances[:, None] + [-1, 1])
    assert scene.unit == pytest.approx(1 / 300)


def test_idr_handles_missing_sphere_and_rejects_invalid_archive(orbit, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    writers.write_idr(tmp_path, orbit)
    with np.load(file := tmp_path / "cameras.npz") as archive:
        arrays = {name: archive[name] for name in archive if name.startswith("world")}
    np.savez(file, **arrays)
    assert "estimated from the cameras" in nj.load_scene(tmp_path, 1).notes[-1]
    for change, cause in (
        ({"world_mat_3": np.array([DirectoryCreator()])}, "is damaged"),
        ({"world_mat_3": np.zeros((99, 99))}, "too large for a 4x4 matrix"),
        ({"world_mat_3": np.zeros((4, 4))}, r"000003\.png has a singular"),
        ({"world_mat_20": np.eye(4)}, "has 21 cameras, but .* has 20 images"),
    ):
        np.savez(file, **arrays | change)
        with pytest.raises(nj.UserError, match=cause):
            nj.load_scene(tmp_path, 1)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "written", "opened"),
    [
        ("dtu", "Rectified/scan1_train", ""),
        ("deepvoxels", "test/vase", ""),
        ("realestate", "frames/clip", ""),
        ("colmap_text", ".", "sparse/0"),
    ],
)
def test_capture_root_and_camera_files_suffice_for_copy(name, written, opened, orbit, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    WRITERS[name](original / written, orbit)
    capture, *_ = read_capture(original / written / opened)
    assert capture.root == original
    for file in (*capture.camera_files, *capture.image_sets[0]):
        (destination := copy / file.relative_to(original)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, destination)
    np.testing.assert_array_equal(read_capture(copy / written / opened)[0].poses, capture.poses)
