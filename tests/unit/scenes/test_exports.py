"""Variants that COLMAP, BlenderNeRF, nerfstudio, instant-ngp and image converters write."""

import json
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

import nerfool_jax as nj
from nerfool_jax.scenes import image_io
from nerfool_jax.scenes.formats import colmap
from tests.helpers import writers
from tests.helpers.writers import WRITERS, assert_similar


@pytest.fixture
def capture(synthetic_capture):
    return synthetic_capture.select_views(slice(6))


def assert_same_scene(actual, expected):
    assert_similar(actual.cameras, expected.cameras)
    np.testing.assert_allclose(actual.cameras.depth_range, expected.cameras.depth_range, rtol=1e-4)
    np.testing.assert_array_equal(np.array(actual.images_uint8), np.array(expected.images_uint8))


def edit_json(file, top_level_keys=None, change_frame=lambda index, frame: {}):
    document = json.loads(file.read_text())
    document["frames"] = [f | change_frame(i, f) for i, f in enumerate(document["frames"])]
    file.write_text(json.dumps(document | (top_level_keys or {})))


@pytest.fixture
def colmap_model(capture, tmp_path):
    """Returns (sparse/0 with both binary and text files, the scene that they describe)."""
    writers.write_colmap_text(tmp_path, capture)
    model, expected = tmp_path / "sparse" / "0", nj.load_scene(tmp_path, 1)
    colmap.import_pycolmap().Reconstruction(model).write_binary(model)
    return model, expected


@pytest.mark.parametrize("format", ["colmap", "colmap_text"])
def test_colmap_ignores_placeholder_tracks(format, colmap_model, capture, tmp_path):
    model, expected = colmap_model
    points = list(enumerate(capture.points, start=1))[::-1]
    (model / "points3D.txt").write_text(
        "".join(f"{i} {x} {y} {z} 0 0 0 0 99 7\n" for i, (x, y, z) in points)
    )
    records = [struct.pack("<Q3d3BdQ2I", i, *point, 0, 0, 0, 0, 1, 99, 7) for i, point in points]
    (model / "points3D.bin").write_bytes(struct.pack("<Q", len(points)) + b"".join(records))
    file = model / "images.txt"
    file.write_text(file.read_text().replace("\n\n", "\n0 0 123456\n"))
    assert_same_scene(nj.load_scene(tmp_path, 1, format=format), expected)


@pytest.mark.parametrize(
    "kept",
    [
        "cameras.bin images.bin points3D.txt",
        "cameras.txt images.txt points3D.bin",
        "cameras.txt images.bin points3D.bin",
        "cameras.bin images.txt points3D.txt",
        "cameras.bin images.bin points3D.ply",
        "cameras.txt images.txt points3D.ply",
    ],
)
def test_colmap_reads_mixed_file_formats(kept, colmap_model, capture, tmp_path):
    model, expected = colmap_model
    writers.save_points(model / "points3D.ply", capture.points)
    for file in list(model.iterdir()):
        if file.name not in kept.split():
            file.unlink()
    assert_same_scene(nj.load_scene(tmp_path, 1), expected)


def test_colmap_handles_empty_or_missing_files(colmap_model, capture, tmp_path):
    model, expected = colmap_model
    (model / "points3D.bin").unlink()
    (model / "points3D.txt").write_text("# No points\n")
    writers.save_points(model / "points3D.ply", capture.points)
    assert_same_scene(nj.load_scene(tmp_path, 1), expected)
    for file in list(model.glob("points3D.*")):
        file.unlink()
    assert "estimated from the cameras" in nj.load_scene(tmp_path, 1).notes[-1]
    for file in list(model.glob("cameras.*")):
        file.unlink()
    with pytest.raises(nj.UserError, match=r"cameras\.bin is missing"):
        nj.load_scene(tmp_path, 1)


@pytest.mark.parametrize("small", ["colmap", "colmap_text"])
@pytest.mark.parametrize("large", ["colmap", "colmap_text"])
@pytest.mark.parametrize("parent", ["sparse", "colmap/sparse"])
def test_colmap_reads_largest_model_or_given_path(small, large, parent, capture, tmp_path):
    directory = tmp_path / "scene"
    for name, format, view_count in (
        ("0", small, 3),
        ("1", large, 5),
        ("2", small, 4),
        ("0_old", large, 6),
    ):
        WRITERS[format](tmp_path / name, capture.select_views(slice(view_count)))
        shutil.copytree(tmp_path / name / "sparse" / "0", directory / parent / name)
    capture.save(directory / "images")
    scene = nj.load_scene(directory, 1)
    assert len(scene) == 5 and f"{parent}/1, the largest of 3" in scene.notes[0]
    assert [len(nj.load_scene(directory / parent / name, 1)) for name in "012"] == [3, 5, 4]


@pytest.mark.parametrize("format", ["colmap_text", "transforms"])
@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        *((suffix, ".png") for suffix in (".HEIC", ".dng", ".tif")),
        *((".png", suffix) for suffix in (".tiff", ".bmp", ".webp")),
        (".HEIC", ".HEIC.png"),
        (".TIF", ".TIF"),
    ],
)
def test_image_matching_finds_converted_images(format, listed, stored, capture, tmp_path):
    prefix = "images/" * (format == "transforms")
    WRITERS[format](tmp_path, capture, prefix + "{:03d}" + listed)
    for view, image in enumerate(capture.images):
        (tmp_path / "images" / f"{view:03d}{listed}").unlink()
        Image.fromarray(image).save(tmp_path / "images" / f"{view:03d}{stored}", lossless=True)
    np.testing.assert_array_equal(np.array(nj.load_scene(tmp_path, 1).images_uint8), capture.images)


@pytest.mark.parametrize("format", ["llff", "scanned"])
def test_tiff_depth_maps_beside_images_are_not_views(format, capture, tmp_path):
    WRITERS[format](tmp_path, capture)
    for file in list(tmp_path.glob("*/*.png")):
        Image.new("F", (64, 48)).save(file.with_suffix(".tiff"))
    scene = nj.load_scene(tmp_path, 1)
    assert [file.suffix for file in scene.files] == [".png"] * 6 and not scene.notes


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_is_handled_as_in_png(orientation, compression, capture, tmp_path):
    exif, image = Image.Exif(), Image.fromarray(capture.images[0]).convert("RGBA")
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    image.save(file := tmp_path / "a.tif", exif=exif, compression=compression)
    with image_io.open_image(file) as stored, Image.open(tmp_path / "a.png") as expected:
        np.testing.assert_array_equal(stored, image)
        np.testing.assert_array_equal(
            image_io.read_rgba_image(file), ImageOps.exif_transpose(expected)
        )


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_tiff_samples_are_scaled_or_rejected(dtype, capture, tmp_path):
    file, gray = tmp_path / "a.tif", capture.images[0, ..., 0]
    Image.fromarray((gray.astype(int) * 256 + 99).astype(dtype)).save(file)
    np.testing.assert_array_equal(image_io.read_rgba_image(file)[..., 0], gray)
    Image.fromarray(gray / np.float32(255)).save(file)
    with pytest.raises(nj.UserError, match="not unsigned integers"):
        image_io.read_rgba_image(file)


@pytest.mark.parametrize("test_file", ["listed", "empty", "missing"])
@pytest.mark.parametrize("keys", [{}, {"fl_x": 60}], ids=["nerf", "ngp"])
def test_blender_without_test_images_holds_out_every_8th(
    test_file, keys, synthetic_capture, tmp_path
):
    writers.write_blender(tmp_path, synthetic_capture.select_views(np.arange(30) % 20))
    shutil.rmtree(tmp_path / "test")
    edit_json(tmp_path / "transforms_train.json", keys)
    if test_file == "empty":
        edit_json(tmp_path / "transforms_test.json", {"frames": []})
    elif test_file == "missing":
        (tmp_path / "transforms_test.json").unlink()
    scene = nj.load_scene(tmp_path, 1)
    assert [scene.files[view].stem for view in scene.test_views] == ["r_0", "r_8", "r_16"]
    assert len(scene.source_views) == 15 and "every 8th training frame" in scene.notes[0]
    assert not any("Skipped" in note for note in scene.notes)


@pytest.mark.parametrize("format", ["transforms", "blender"])
@pytest.mark.parametrize(
    ("key", "neutral_value", "get_value"),
    [
        ("time", 0.5, lambda index: index / 20),
        ("mask_path", None, lambda index: f"m/{index}.png"),
        ("depth_file_path", "", lambda index: f"d/{index}.png"),
        ("rolling_shutter", [0, 0, 0, 0], lambda _: [0, 0, 1, 0]),
        ("transform_matrix_end", None, lambda _: np.eye(4).tolist()),
        ("n_frames", 20, lambda _: 3),
        ("black_transparent", False, lambda _: True),
        ("near", 0, lambda _: 0.5),
    ],
)
def test_ignored_json_key_gets_note(
    format, key, neutral_value, get_value, synthetic_capture, tmp_path
):
    def get_matching_notes(get_value):
        for file in tmp_path.glob("*.json"):
            edit_json(file, {"aabb_scale": 16}, lambda index, _: {key: get_value(index)})
        return [note for note in nj.load_scene(tmp_path, 1).notes if "is ignored" in note]

    WRITERS[format](tmp_path, synthetic_capture)
    assert not get_matching_notes(lambda _: neutral_value)
    (note,) = get_matching_notes(get_value)
    assert f".json: {key} is ignored" in note


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("idr", "mask"),
        ("mvsnet", "pair.txt"),
        ("llff", "planes.txt"),
        ("transforms", "images/rays_000.dat"),
        ("transforms", "transforms_test.json"),
        ("colmap_text", "sparse/0/test.txt"),
    ],
)
def test_ignored_file_gets_note(format, name, capture, tmp_path):
    WRITERS[format](tmp_path, capture)
    (tmp_path / name).touch()
    assert nj.load_scene(tmp_path, 1).notes[0].startswith(f"{(tmp_path / name).name} is ignored")


def test_transforms_honors_mitsuba_axes_and_single_side(capture, tmp_path):
    writers.write_transforms(tmp_path, capture)
    expected, file = nj.load_scene(tmp_path, 1), tmp_path / "transforms.json"
    # The writer converts to OpenGL's axes. Mitsuba's are those, rotated 180 degrees about y.
    rotated = replace(
        capture, poses=capture.poses * [-1, 1, -1, 1], intrinsics=2 * capture.intrinsics
    )
    writers.write_transforms(tmp_path, rotated, normal_mts_args="", w=128, ply_file_path="gone.ply")
    file.write_text(file.read_text().replace('"h": 48,', ""))
    scene = nj.load_scene(tmp_path, 2)
    assert_same_scene(scene, expected)
    assert "gone.ply is missing" in scene.notes[0]


@pytest.mark.parametrize(
    ("file", "path", "source"),
    [
        ("my photos/a.HEIC", "my photos", "'my photos'"),
        ("project/images/a.jpg", "project", "project/images"),
        ("clip.MOV", "clip.MOV", "clip.MOV"),
        ("notes/a.txt", "notes", None),
    ],
)
def test_non_scene_error_points_to_reconstruct(file, path, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(nj.UserError, match="is not a scene") as raised:
        nj.load_scene(path)
    command = str(raised.value).partition("nerfool reconstruct ")[2]
    assert command == (f"{source} --output-dir DIR" if source else "")
