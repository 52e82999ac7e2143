"""Irregular real-world captures must load like the clean capture, or raise a clear error."""

import json
import shutil
import struct
import unicodedata
import zlib
from dataclasses import replace

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.scenes import camera_files, capture, image_io
from tests.helpers import toy_trainable_model, writers
from tests.helpers.commands import make_flags
from tests.helpers.plane_sweep import render_plane_sweep
from tests.helpers.writers import WRITERS, assert_similar

USER_FORMATS = ("llff", "transforms", "colmap_text")
FORMATS_WITH_IMAGE_NAMES = USER_FORMATS[1:]


@pytest.fixture
def write_capture(synthetic_capture, tmp_path):
    """Returns a function that writes a format twice: (directory to modify, reference scene)."""

    def write(name, factor=1, contents=synthetic_capture):
        for directory in ("clean", "real"):
            WRITERS[name](tmp_path / directory, contents)
        return tmp_path / "real", nj.load_scene(tmp_path / "clean", factor)

    return write


def assert_scene_matches(directory, clean, factor=1, tolerance=0):
    scene = nj.load_scene(directory, factor)
    assert_similar(scene.cameras, clean.cameras)
    np.testing.assert_allclose(scene.cameras.depth_range, clean.cameras.depth_range, rtol=1e-4)
    assert (
        np.abs(np.array(scene.images_uint8, int) - np.array(clean.images_uint8)).max() <= tolerance
    )
    return scene


def edit_frames(directory, change):
    document = json.loads((directory / "transforms.json").read_text())
    document["frames"] = [frame | change(frame) for frame in document["frames"]]
    (directory / "transforms.json").write_text(json.dumps(document))


def save_16_bit_rgb(file, image):
    def encode_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.tobytes() for row in (image.astype(int) * 257).astype(">u2"))
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", *image.shape[1::-1], 16, 2, 0, 0, 0))
    file.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + header
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("name", USER_FORMATS)
def test_load_scene_handles_color_modes_suffixes_exif_and_hidden_files(
    name, write_capture, synthetic_capture
):
    images = synthetic_capture.images.copy()
    images[:3] = images[:3, ..., :1]
    palette = Image.fromarray(images[3]).quantize()
    images[3] = palette.convert("RGB")
    directory, clean = write_capture(name, contents=replace(synthetic_capture, images=images))
    files = sorted((directory / "images").iterdir())
    Image.fromarray(images[0, ..., 0]).save(files[0])
    Image.fromarray(images[1, ..., 0]).convert("LA").save(files[1])
    iio.imwrite(files[2], images[2, ..., 0].astype(np.uint16) * 257)
    palette.save(files[3])
    Image.fromarray(images[4]).convert("RGBA").save(files[4])
    save_16_bit_rgb(files[5], images[5])
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotate by 90 degrees.
    for view, suffix in ((6, ".JPG"), (7, ".jpeg")):
        files[view].unlink()
        Image.fromarray(images[view]).save(
            files[view].with_suffix(suffix), quality=100, subsampling=0, exif=exif
        )
    for hidden_name in (".DS_Store", "._000.png", "Thumbs.db"):
        (directory / "images" / hidden_name).write_bytes(b"\0junk")
    scene = assert_scene_matches(directory, clean, tolerance=4)
    np.testing.assert_array_equal([scene.images_uint8[view] for view in range(6)], images[:6])


def test_blender_alpha_is_composited_over_white(synthetic_capture, tmp_path):
    writers.write_blender(tmp_path, synthetic_capture)
    Image.new("RGBA", (64, 48), (0, 100, 200, 51)).save(tmp_path / "test" / "r_0.png")
    assert (nj.load_scene(tmp_path, 1).images_uint8[0] == (204, 224, 244)).all()


@pytest.mark.parametrize("name", USER_FORMATS)
def test_load_scene_handles_portrait_images(name, synthetic_capture, tmp_path):
    rotation = np.eye(4)[:, [1, 0, 2, 3]] * [1, -1, 1, 1]
    portrait = replace(
        synthetic_capture,
        images=np.rot90(synthetic_capture.images, axes=(1, 2)),
        poses=synthetic_capture.poses @ rotation,
        intrinsics=synthetic_capture.intrinsics[:, [1, 0, 3, 2]],
    )
    WRITERS[name](tmp_path, portrait)
    scene = nj.load_scene(tmp_path, 1, depth_range=(1.5, 7))
    sources, ground_truth = scene.views(scene.nearest_sources(8)), scene.image(8)
    render = render_plane_sweep(sources, scene.camera(8))
    assert render.shape == (64, 48, 3)
    assert nj.psnr(render, ground_truth) > nj.psnr(sources.images.mean(axis=0), ground_truth) + 3


@pytest.mark.parametrize("name", USER_FORMATS)
def test_load_scene_handles_stale_empty_and_downscaled_directories(
    name, write_capture, synthetic_capture
):
    large = replace(
        synthetic_capture,
        images=synthetic_capture.images.repeat(2, 1).repeat(2, 2),
        intrinsics=2 * synthetic_capture.intrinsics,
    )
    directory, clean = write_capture(name, 2, large)
    (directory / "images_2").mkdir()
    assert_scene_matches(directory, clean, 2)
    synthetic_capture.select_views(slice(19)).save(directory / "images_2")
    assert_scene_matches(directory, clean, 2)
    # A complete set, but of different images.
    synthetic_capture.select_views(slice(None, None, -1)).save(directory / "images_2")
    assert_scene_matches(directory, clean, 2)
    shutil.rmtree(directory / "images")
    replace(synthetic_capture, images=np.array(clean.images_uint8)).save(directory / "images_2")
    assert_scene_matches(directory, clean, 2)
    (directory / "images_2").rename(directory / "images")
    assert_scene_matches(directory, clean, 2)
    with pytest.raises(nj.UserError, match=r"(?s)would upscale .* a factor of at least 2"):
        nj.load_scene(directory, 1)


@pytest.mark.parametrize("name", USER_FORMATS)
def test_image_without_pose_is_skipped_or_rejected(name, write_capture):
    directory, clean = write_capture(name)
    shutil.copy(directory / "images" / "009.png", directory / "images" / "004b.png")
    if name == "llff":
        with pytest.raises(nj.UserError, match="has 20 poses, but images/ has 21"):
            nj.load_scene(directory, 1)
    else:
        assert (
            "Skipped 1 of the images (no pose), such as 004b.png."
            in assert_scene_matches(directory, clean).notes
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS_WITH_IMAGE_NAMES)
def test_pose_with_missing_image_is_skipped_with_warning(name, synthetic_capture, tmp_path, capsys):
    WRITERS[name](
        tmp_path / "clean", synthetic_capture.select_views(np.delete(np.arange(20), [0, 5]))
    )
    WRITERS[name](tmp_path / "real", synthetic_capture)
    for view in (0, 5):
        (tmp_path / "real" / "images" / f"{view:03d}.png").unlink()
    assert_scene_matches(tmp_path / "real", nj.load_scene(tmp_path / "clean", 1))
    settings = f"scene.path={tmp_path}/real", "scene.factor=1", f"output_dir={tmp_path}/out"
    main(["render", "--config", toy_trainable_model.__file__, *make_flags(*settings)])
    assert "Skipped 2 of the 20 views" in capsys.readouterr().err


@pytest.mark.parametrize(
    "transform_path",
    [
        lambda path: path.replace("/", "\\"),
        lambda path: "./" + path.removesuffix(".png"),
        lambda path: unicodedata.normalize("NFD", path),
        lambda path: path.upper(),
        lambda path: "C:\\Users\\me\\scan\\" + path,
        lambda path: "/gone/scan/" + path,
        lambda path: "../real/" + path,
        lambda path: "data/scan/" + path,
    ],
)
def test_image_matching_accepts_path_variants(transform_path, write_capture, synthetic_capture):
    directory, clean = write_capture("transforms")
    writers.write_transforms(
        directory, synthetic_capture, "mes clich\u00e9s/\u00e9t\u00e9 1.{:03d}.png"
    )
    edit_frames(directory, lambda frame: {"file_path": transform_path(frame["file_path"])})
    assert "clich" in str(assert_scene_matches(directory, clean).files[0])


def test_colmap_text_accepts_spaces_accents_bom_and_crlf(write_capture, synthetic_capture):
    directory, clean = write_capture("colmap_text")
    shutil.rmtree(directory)
    writers.write_colmap_text(directory, synthetic_capture, "day 1/\u00e9t\u00e9 100% {:03d}.png")
    for file in (directory / "sparse" / "0").iterdir():
        text = file.read_text(encoding="utf-8").replace("/", "\\")
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_scene_matches(directory, clean)


@pytest.mark.parametrize("scale", [0.01, (2, 3, 4)])
def test_transforms_accepts_bom_and_scaled_rotations(scale, write_capture):
    directory, clean = write_capture("transforms")
    scales = np.append(np.broadcast_to(scale, 3), 1)
    edit_frames(
        directory, lambda frame: {"transform_matrix": (frame["transform_matrix"] * scales).tolist()}
    )
    file = directory / "transforms.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert_scene_matches(directory, clean)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file_path": "images/003"}, "two poses for .*003.png"),
        ({"file_path": "../clean/images/001.png"}, "outside its scene"),
        ({"file_path": 3}, "transforms.json is damaged"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "001.png has axes that are not"),
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "001.png has non-finite"),
        ({"transform_matrix": [1, 2, 3]}, "transforms.json is damaged"),
        ({"fl_x": -5}, "001.png has an image size or focal length"),
        ({"k1": 1e3}, "001.png: its lens distortion is too strong"),
        ({"camera_model": "EQUIRECTANGULAR"}, "'EQUIRECTANGULAR' cameras"),
        ({"ftheta_p0": 0, "ftheta_p1": 0.01}, "ftheta.* cameras"),
        ({"k4": 0.1, "k5": 0.1}, "distortion coefficient k5"),
        ({"fl_x": 1e39}, "001.png has a focal length or principal point out of range"),
        ({"w": 48, "h": 64}, "001.png is 64x48, but its pose is for 48x64"),
    ],
)
def test_transforms_error_names_invalid_frame(change, cause, write_capture):
    directory, _ = write_capture("transforms")
    edit_frames(directory, lambda frame: change if "001" in frame["file_path"] else {})
    with pytest.raises(nj.UserError, match=cause):
        nj.load_scene(directory, 1).image(1)


def test_image_matching_rejects_ambiguous_name(write_capture):
    directory, _ = write_capture("transforms")
    shutil.copy(directory / "images" / "009.png", directory / "images" / "004.jpg")
    assert nj.load_scene(directory, 1).files[4].name == "004.png"
    edit_frames(directory, lambda frame: {"file_path": frame["file_path"].removesuffix(".png")})
    with pytest.raises(nj.UserError, match=r"could be .*004\.jpg or 004\.png"):
        nj.load_scene(directory, 1)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("transforms", "transforms.json"),
        ("blender", "transforms_test.json"),
        ("spaces", "models.json"),
        ("scanned", "pose/004.txt"),
        ("nsvf", "intrinsics.txt"),
        ("nsvf", "bbox.txt"),
        ("mvsnet", "cams/00000004_cam.txt"),
        ("idr", "cameras.npz"),
        *(("colmap", f"sparse/0/{part}.bin") for part in ("cameras", "images", "points3D")),
    ],
)
def test_load_scene_error_names_corrupt_camera_file(name, file, write_capture):
    directory, _ = write_capture(name)
    original = (directory / file).read_bytes()
    for data in (original[: len(original) // 2], original[:9], b"", b"[]", b"{}", b"\xff" * 99):
        (directory / file).write_bytes(data)
        with pytest.raises(nj.UserError, match=file):
            nj.load_scene(directory, 1)


@pytest.mark.parametrize("name", [*USER_FORMATS, "colmap"])
def test_load_scene_enforces_pixel_and_view_limits(name, write_capture, monkeypatch):
    directory, _ = write_capture(name)
    monkeypatch.setattr(image_io, "MAX_PIXELS", 3000)
    with pytest.raises(nj.UserError, match="over 3,000 pixels"):
        nj.load_scene(directory, 1)
    monkeypatch.setattr(capture, "MAX_VIEWS", 19)
    with pytest.raises(nj.UserError, match="must have 1 to 19"):
        nj.load_scene(directory, 1)


def test_stale_copies_do_not_replace_unusable_originals(write_capture, synthetic_capture):
    directory, _ = write_capture("llff")
    synthetic_capture.select_views(slice(None, None, -1)).save(directory / "images_1")
    for file in (directory / "images").iterdir():
        Image.open(file).reduce(2).save(file)
    with pytest.raises(nj.UserError, match="no larger copy matches"):
        nj.load_scene(directory, 1).image(0)
    shutil.copy(file, file.with_stem("more"))
    with pytest.raises(nj.UserError, match="has 20 poses, but images/ has 21"):
        nj.load_scene(directory, 1)


def test_image_matching_does_not_substitute_file_with_same_stem(write_capture):
    directory, _ = write_capture("transforms")
    for name in ("004", "005"):
        shutil.copy(directory / "images" / "009.png", directory / "images" / f"{name}.jpg")
    (directory / "images" / "005.png").unlink()
    missing_path = {"file_path": "day2/images/006.png"}
    edit_frames(directory, lambda frame: missing_path if "006" in frame["file_path"] else {})
    assert [file.name for file in nj.load_scene(directory, 1).files[4:6]] == ["004.png", "007.png"]


def test_transforms_accepts_alternative_intrinsics_and_split_keys(synthetic_capture, tmp_path):
    writers.write_transforms(tmp_path / "clean", synthetic_capture, k1=0.1, p2=0.01)
    top_level_keys = {
        "distortion_params": [0.1, 0, 0, 0, 0, 0.01],
        "test_filenames": ["Images\\003"],
    }
    writers.write_transforms(tmp_path / "real", synthetic_capture, fl_x=9, fl_y=9, **top_level_keys)
    file = tmp_path / "real" / "transforms.json"
    document = json.loads(file.read_text())
    del document["w"], document["h"]
    for frame in document["frames"]:
        frame["camera_angle_x"] = 2 * np.arctan(32 / frame.pop("fl_x"))
        del frame["fl_y"]
    file.write_text(json.dumps(document), encoding="utf-16")
    assert assert_scene_matches(file.parent, nj.load_scene(tmp_path / "clean", 1)).test_views == (
        3,
    )
    Image.fromarray(synthetic_capture.images[7]).resize((48, 36)).save(
        file.parent / "images" / "007.png"
    )
    with pytest.raises(nj.UserError, match="Add the w and h"):
        nj.load_scene(file.parent, 1)


def test_transforms_accepts_instant_ngp_fov_start_pose_and_comments(write_capture):
    def convert_to_instant_ngp(frame):
        return {
            "x_fov": np.degrees(2 * np.arctan(32 / frame["fl_x"])),
            "fl_x": 9,
            "fl_y": 0,
            "transform_matrix_start": frame["transform_matrix"],
            "transform_matrix": np.eye(4).tolist(),
            "file_path": frame["file_path"].replace("/", "//"),
        }

    directory, clean = write_capture("transforms")
    edit_frames(directory, convert_to_instant_ngp)
    file = directory / "transforms.json"
    file.write_text(f'// One " line\n/* and\nmore */{file.read_text()}')
    assert_scene_matches(directory, clean)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("comment", ["", '// A " quote\n/* two\nlines */'])
def test_read_json_accepts_encodings_comments_and_non_finite_values(encoding, comment, tmp_path):
    expected = {"path": "\u00e9t\u00e9//a/*b*/\\c", "values": [np.nan, -np.inf, 0.1 + 0.2, 5e-324]}
    file = tmp_path / "transforms.json"
    file.write_text(comment + json.dumps(expected, ensure_ascii=False), encoding=encoding)
    np.testing.assert_equal(camera_files.read_json(file), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("{frames: ['a', .5,],}", {"frames": ["a", 0.5]}), (r'["\udce9.png"]', ["\udce9.png"])],
    ids=["json5", "lone_surrogate"],
)
def test_read_json_accepts_json5_and_lone_surrogates(text, expected, tmp_path):
    file = tmp_path / "transforms.json"
    file.write_text(text)
    assert camera_files.read_json(file) == expected


@pytest.mark.parametrize(
    "text",
    ["[" * 500_000, "/**/" + '{"a":' * 100_000, "[" + "1," * 9999 + "x]", "{} /*", "{} {}"],
    ids=["nested_arrays", "nested_objects", "late_error", "unclosed_comment", "extra_data"],
)
def test_invalid_json_gives_short_error(text, tmp_path):
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(nj.UserError, match=r"transforms\.json is damaged .*invalid JSON") as raised:
        nj.load_scene(tmp_path, 1)
    assert len(str(raised.value).replace(str(tmp_path), "")) < 160


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_TEXT_BYTES", "too large"),
        ("MAX_OBJECTS", "more entries"),
        ("MAX_SEPARATORS", "more entries"),
    ],
)
def test_read_json_enforces_size_and_entry_limits(limit, cause, tmp_path, monkeypatch):
    file = tmp_path / "transforms.json"
    file.write_text("[{}, {}, {}]")
    assert camera_files.read_json(file) == [{}, {}, {}]
    monkeypatch.setattr(camera_files, limit, 2)
    with pytest.raises(nj.UserError, match=cause):
        camera_files.read_json(file)


def test_colmap_text_without_point_lines_is_rejected(write_capture):
    file = write_capture("colmap_text")[0] / "sparse" / "0" / "images.txt"
    file.write_text(file.read_text().replace("\n\n", "\n"))
    with pytest.raises(nj.UserError, match="no line of points"):
        nj.load_scene(file.parent, 1)
