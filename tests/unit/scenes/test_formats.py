"""Round trips of each scene format, and parity with the reference data loaders."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.geometry.poses import to_homogeneous
from nerfool_jax.scenes.formats import FORMATS, colmap
from nerfool_jax.scenes.intrinsics import Distortion
from tests.helpers import writers
from tests.helpers.commands import run_expecting_error
from tests.helpers.synthetic import FIXTURES
from tests.helpers.writers import WRITERS, assert_similar


def make_expected_cameras(synthetic_capture, shift=0.5):
    return nj.Camera(
        synthetic_capture.intrinsics[:, :2],
        synthetic_capture.intrinsics[:, 2:] - shift,
        synthetic_capture.poses,
        None,
        synthetic_capture.size,
    )


@pytest.mark.parametrize("name", FORMATS)
def test_format_round_trip(name, synthetic_capture, tmp_path):
    directory = tmp_path / ("test" if name == "deepvoxels" else "frames") / "my scene"
    WRITERS[name](directory, synthetic_capture)
    before = sorted(tmp_path.rglob("*"))
    scene = nj.load_scene(directory, factor=1)
    assert (scene.format, scene.name) == (name, "my scene")
    # The other formats follow the reference loaders, which omit the half-pixel shift.
    is_shifted = name not in ("llff", "nsvf", "mvsnet", "dtu", *writers.LOADER_CASES)
    assert_similar(scene.cameras, make_expected_cameras(synthetic_capture, 0.5 * is_shifted))
    np.testing.assert_array_equal(np.array(scene.images_uint8), synthetic_capture.images)
    test_views = {"blender": (0, 8), "deepvoxels": (0, 10), "nsvf": tuple(range(8, 20))}
    test_views = test_views.get(name, (0, 8, 16))
    assert scene.test_views == test_views and not {*test_views} & {*scene.source_views}
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parity
@pytest.mark.parametrize("name", writers.LOADER_CASES)
def test_format_matches_reference_loader(name, tmp_path):
    scene = nj.load_scene(writers.write_loader_case(tmp_path, name), factor=1)
    stored = np.load(FIXTURES / "loaders.npz")

    def find_matching_view(camera):
        intrinsics, pose = camera[2:].reshape(2, 4, 4)
        view = int(np.abs(scene.cameras.camera_to_world - pose).max(axis=(1, 2)).argmin())
        actual = scene.cameras[view]
        assert actual.size == tuple(camera[:2])
        np.testing.assert_allclose(actual.camera_to_world, pose, atol=1e-5)
        np.testing.assert_allclose(actual.focal, np.diag(intrinsics)[:2], rtol=1e-5)
        np.testing.assert_allclose(actual.principal_point, intrinsics[:2, 2], rtol=1e-5)
        return view

    for i, camera in enumerate(stored[f"{name}/camera"]):
        target, sources = (
            find_matching_view(camera),
            {*map(find_matching_view, stored[f"{name}/src_cameras"][i])},
        )
        depths = stored[f"{name}/depth_range"][i]
        np.testing.assert_allclose(scene.cameras.depth_range[target], depths, rtol=1e-5)
        if name in ("blender", "deepvoxels"):
            assert (target, sources) == (scene.test_views[i], {*scene.nearest_sources(target, 3)})


def test_format_detection_follows_priority_unless_overridden(synthetic_capture, tmp_path):
    for name in ("colmap_text", "transforms", "llff"):
        WRITERS[name](tmp_path, synthetic_capture)
        assert nj.load_scene(tmp_path, 1).format == name
    assert nj.load_scene(tmp_path, 1, format="colmap_text").format == "colmap_text"
    assert len(nj.load_scene(tmp_path / "sparse" / "0", 1)) == 20
    with pytest.raises(nj.UserError, match="contains llff and transforms and colmap_text"):
        nj.load_scene(tmp_path, 1, format="spaces")


@pytest.mark.parametrize("name", ["colmap", "transforms"])
def test_depth_bounds_use_points_or_fall_back_to_cameras(name, synthetic_capture, tmp_path):
    WRITERS[name](tmp_path, synthetic_capture)
    depths = (
        synthetic_capture.points - synthetic_capture.poses[7, :3, 3]
    ) @ synthetic_capture.poses[7, :3, 2]
    scene = nj.load_scene(tmp_path, 1)
    near, far = scene.cameras.depth_range[7] / scene.unit
    assert depths.min() / 6 < near < depths.min() and depths.max() < far
    if name == "transforms":
        assert "estimated from the cameras" in scene.notes[-1]
        writers.save_points(tmp_path / "points.ply", synthetic_capture.points)
        writers.write_transforms(tmp_path, synthetic_capture, ply_file_path="points.ply")
        scene = nj.load_scene(tmp_path, 1)
    np.testing.assert_allclose(
        scene.bounds[7] / scene.unit, [depths.min(), depths.max()], rtol=0.03
    )
    assert "from the sparse points" in scene.notes[-1]
    scene = nj.load_scene(tmp_path, 1, depth_range=(2, 9))
    assert scene.format_depth_range() == "2 to 9" and not scene.notes


def test_depth_bounds_enclose_orbited_object(tmp_path):
    synthetic_capture = writers.make_blank_capture((32, 32))
    writers.write_transforms(tmp_path, synthetic_capture)
    scene, distance = (
        nj.load_scene(tmp_path, 1),
        np.linalg.norm(synthetic_capture.poses[:, :3, 3], axis=1),
    )
    ratios = scene.cameras.depth_range / scene.unit / distance[:, None]
    np.testing.assert_allclose(ratios, np.tile([0.32, 9.6], (20, 1)), rtol=1e-4)


def test_depth_bounds_are_independent_of_frame_rate(tmp_path):
    def estimate_near_bound(views):
        poses = np.tile(np.eye(4), (views, 1, 1))
        poses[:, 0, 3] = np.linspace(0, 1, views)
        images, intrinsics = (
            np.zeros((views, 32, 32, 3), np.uint8),
            np.tile([32, 32, 16, 16], (views, 1)),
        )
        writers.write_transforms(
            tmp_path, writers.SyntheticCapture(images, poses, intrinsics, None)
        )
        scene = nj.load_scene(tmp_path, 1)
        return scene.bounds.min() / scene.unit

    assert estimate_near_bound(120) == pytest.approx(estimate_near_bound(1000), rel=0.2)


def test_depth_bounds_are_estimated_for_rescaled_blender_export(synthetic_capture, tmp_path):
    poses = synthetic_capture.poses.copy()
    poses[:, :3, 3] *= 10
    writers.write_blender(tmp_path, replace(synthetic_capture, poses=poses))
    assert "estimated" in nj.load_scene(tmp_path, 1).notes[-1]


def test_rank_sources_accounts_for_viewing_direction(synthetic_capture, tmp_path):
    poses = synthetic_capture.poses.copy()
    poses[1] = poses[0]
    poses[1, :3, :3] = poses[0, :3, :3] @ Rotation.from_euler("y", 90, degrees=True).as_matrix()
    writers.write_colmap_text(tmp_path, replace(synthetic_capture, poses=poses))
    assert nj.load_scene(tmp_path, 1).rank_sources(0)[-1] == 1


def test_transforms_split_is_preserved(synthetic_capture, tmp_path):
    split_keys = {"test_filenames": ["./images/003.png"], "train_filenames": ["images/004.png"]}
    writers.write_transforms(tmp_path, synthetic_capture, **split_keys)
    scene = nj.load_scene(tmp_path, 1)
    assert (scene.test_views, scene.source_views) == ((3,), (4,))
    document = json.loads((tmp_path / "transforms.json").read_text())
    for split, frames in (("test", document["frames"][:3]), ("train", document["frames"][3:])):
        (tmp_path / f"transforms_{split}.json").write_text(
            json.dumps(document | {"frames": frames})
        )
    scene = nj.load_scene(tmp_path, 1)
    assert scene.test_views == (0, 1, 2) and "estimated" in scene.notes[-1]  # Not the fixed (2, 6).


@given(st.booleans(), st.lists(st.floats(-0.1, 0.1), min_size=4, max_size=4))
def test_distortion_matches_colmap(fisheye, coefficients):
    model = "OPENCV_FISHEYE" if fisheye else "OPENCV"
    camera = colmap.import_pycolmap().Camera(
        model=model, width=9, height=9, params=[1, 1, 0, 0, *coefficients]
    )
    actual = (
        Distortion(coefficients, fisheye=True)
        if fisheye
        else Distortion(coefficients[:2], coefficients[2:])
    )
    coordinates = np.random.default_rng(0).uniform(-0.8, 0.8, (9, 2))
    np.testing.assert_allclose(
        actual(coordinates), camera.img_from_cam(np.insert(coordinates, 2, 1, axis=1))
    )


@pytest.mark.parametrize("k1", [-0.2, 0.3])
@pytest.mark.parametrize("name", ["transforms", "colmap_text"])
def test_undistortion_matches_analytic_ray_colors(name, k1, synthetic_capture, tmp_path):
    def compute_color(coordinates):
        return 128 + 100 * np.sin(coordinates @ [[7, 0, 4], [0, 8, -4]])

    intrinsics, distortion = [140, 150, 55, 52], (k1, 0.02, 0.01, -0.01)
    lens = colmap.import_pycolmap().Camera(
        model="OPENCV", width=128, height=96, params=[*intrinsics, *distortion]
    )
    image = compute_color(lens.cam_from_img(np.indices((96, 128))[::-1].reshape(2, -1).T + 0.5))
    images = np.tile(image.round().astype(np.uint8).reshape(96, 128, 3), (20, 1, 1, 1))
    synthetic_capture = replace(
        synthetic_capture, images=images, intrinsics=np.tile(intrinsics, (20, 1))
    )
    if name == "transforms":
        writers.write_transforms(
            tmp_path,
            synthetic_capture,
            **dict(zip(("k1", "k2", "p1", "p2"), distortion, strict=True)),
        )
    else:
        writers.write_colmap_text(
            tmp_path, synthetic_capture, model="OPENCV", distortion=distortion
        )
    scene = nj.load_scene(tmp_path, factor=2)
    camera = scene.camera(3)
    expected = compute_color(np.array((camera.pixels() - camera.principal_point) / camera.focal))
    error = np.abs(scene.images_uint8[3] - expected)
    assert error[2:-2, 2:-2].max() < 2 and error.max() < 8  # A 0.25-pixel shift is 3 levels.


def test_preprocessing_crops_views_to_common_size(synthetic_capture, tmp_path):
    writers.write_transforms(tmp_path, synthetic_capture)
    document = json.loads((tmp_path / "transforms.json").read_text())
    cropped_frame, upscaled_frame = document["frames"][-2], document["frames"][-3]
    Image.fromarray(synthetic_capture.images[1, 4:-4]).save(tmp_path / cropped_frame["file_path"])
    cropped_frame |= {"h": 40, "cy": cropped_frame["cy"] - 4}
    Image.fromarray(synthetic_capture.images[2]).resize((128, 96), Image.Resampling.LANCZOS).save(
        tmp_path / upscaled_frame["file_path"]
    )
    upscaled_frame |= {
        key: 2 * (document | upscaled_frame)[key] for key in ("w", "h", "fl_x", "fl_y", "cx", "cy")
    }
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    scene = nj.load_scene(tmp_path, 1)
    assert_similar(scene.cameras, make_expected_cameras(synthetic_capture, np.array([0.5, 4.5])))
    np.testing.assert_array_equal(
        [scene.images_uint8[i] for i in (0, 1)], synthetic_capture.images[:2, 4:-4]
    )
    assert (
        nj.psnr(scene.image(2), synthetic_capture.images[2, 4:-4] / 255) > 33
        and "64x40" in scene.notes[0]
    )


def test_load_scene_decodes_images_lazily(synthetic_capture, tmp_path):
    writers.write_transforms(tmp_path, synthetic_capture)
    for file in sorted((tmp_path / "images").iterdir())[2:]:
        file.write_bytes(b"")
    np.testing.assert_array_equal(
        nj.load_scene(tmp_path, 1).images_uint8[1], synthetic_capture.images[1]
    )


@pytest.mark.parametrize("kind", ["binary", "text"])
def test_colmap_reads_synthesized_rig_with_tracks(kind, tmp_path):
    pycolmap = colmap.import_pycolmap()
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=1, num_cameras_per_rig=2, num_frames_per_rig=3, camera_width=64, camera_height=48
    )
    options.camera_params = [60, 30, 25, 0]
    model = pycolmap.synthesize_dataset(options)
    getattr(model, f"write_{kind}")(tmp_path)
    images = sorted(model.images.values(), key=lambda image: image.name)
    for image in images:
        Image.new("RGB", (64, 48)).save(tmp_path / image.name, "PNG")
    poses = to_homogeneous(
        np.array([image.cam_from_world().inverse().matrix() for image in images])
    )
    expected = nj.Camera(np.full((6, 2), 60), np.tile([29.5, 24.5], (6, 1)), poses, None, (48, 64))
    assert_similar(nj.load_scene(tmp_path, 1).cameras, expected)


def test_import_pycolmap_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(nj.UserError, match="pip install 'pycolmap"):
        colmap.import_pycolmap.__wrapped__()


@pytest.mark.slow
def test_import_pycolmap_preserves_sigterm_handler():
    colmap.import_pycolmap()  # Skips the test if pycolmap is missing.
    code = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); "
    code += f"import {colmap.__name__} as c; c.import_pycolmap(); "
    code += "signal.raise_signal(signal.SIGTERM)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


@pytest.mark.slow
def test_inspect_summarizes_scene_and_flags_wrong_poses(
    synthetic_capture, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    order = np.random.default_rng(0).permutation(20)
    for poses, verdict in (
        (synthetic_capture.poses, "plausible"),
        (synthetic_capture.poses[order], "DOUBTFUL"),
        (synthetic_capture.poses @ writers.TO_OPENGL, "DOUBTFUL"),
    ):
        shutil.rmtree("[red]", ignore_errors=True)
        writers.write_transforms(tmp_path / "[red]", replace(synthetic_capture, poses=poses))
        main(["inspect", "[red]"])
        text = capsys.readouterr().out
        assert all(
            fragment in text for fragment in (verdict, "transforms", "64x48", "0 8 16", "[red].png")
        )
    figure_path = "results/cameras-[red].png"
    assert Image.open(figure_path).size == (1440, 480)
    assert "exists already" in run_expecting_error(
        capsys, "inspect", "[red]", "--picture", figure_path
    )
    assert "not a scene" in run_expecting_error(capsys, "inspect", "results")
