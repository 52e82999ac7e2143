"""Writing a perturbation into image files, and carrying it there from the working resolution."""

import io
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy import ndimage

import nerfool_jax as nj
from nerfool_jax.scenes.image_io import open_image
from nerfool_jax.scenes.perturbation_resampling import map_to_file, oversample_perturbation
from nerfool_jax.scenes.perturbed_files import check_budget, perturb_file
from tests.helpers.writers import write_transforms

SIZE = (43, 61)  # Neither side is a multiple of a JPEG block.
RNG = np.random.default_rng(0)
SIGNS = RNG.choice(np.float32([-1, 1]), (*SIZE, 1)).repeat(3, axis=-1)


def save_image(file, mode, **options):
    pixels = np.random.default_rng(1).integers(0, 256, (*SIZE, 4), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).convert(mode).save(file, exif=exif, **options)
    return file


def describe_image(file):
    with open_image(file) as image:
        header = image.format, image.size, image.getexif()[ExifTags.Base.Orientation]
        return header, image.mode, np.asarray(image.convert("RGBA"), int)


@pytest.mark.parametrize(
    ("name", "mode", "expected_mode"),
    [
        ("a.png", "RGBA", "RGBA"),
        ("a.png", "LA", "LA"),
        ("a.png", "P", "RGBA"),
        ("a.jpg", "RGB", "RGB"),
        ("a.jpg", "L", "L"),
        ("a.jpg", "CMYK", "RGB"),
        ("a.tif", "RGB", "RGB"),
        ("a.webp", "RGBA", "RGBA"),
    ],
)
def test_perturb_file_keeps_format_alpha_orientation_and_budget(
    tmp_path, name, mode, expected_mode
):
    header, _, original = describe_image(file := save_image(tmp_path / name, mode))
    result = perturb_file(file, lambda size: 100 * SIGNS, 8.5)
    actual_header, actual_mode, actual = describe_image(io.BytesIO(result.data))
    assert (actual_header, actual_mode) == (header, expected_mode)
    np.testing.assert_array_equal(actual[..., 3], original[..., 3])
    change = (actual - original)[..., :3]
    codec_error = actual[..., :3] - (original[..., :3] + 8 * SIGNS).clip(0, 255)
    assert np.abs(change).max() == result.max_change == 8 and (change * SIGNS).mean() > 6
    assert result.rms_change == pytest.approx(np.sqrt((change**2).mean()))
    assert result.max_codec_error == np.abs(codec_error).max()
    assert bool(result.rms_codec_error) == name.endswith("jpg")


def test_perturb_file_scales_the_budget_of_16_bit_images(tmp_path):
    Image.fromarray(np.full(SIZE, 30_001, np.uint16)).save(tmp_path / "a.png")
    data = perturb_file(tmp_path / "a.png", lambda size: 8 * SIGNS, 8).data
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), 30_001 + 8 * 257 * SIGNS[..., 0])


def test_perturb_file_drops_embedded_copies_and_location(tmp_path):
    exif, image = Image.Exif(), Image.new("RGB", (16, 16), "gray")
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLength: 4.0, ExifTags.IFD.MakerNote: b"preview"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "location"}
    options = {"save_all": True, "append_images": [image], "exif": exif, "xmp": b"preview"}
    image.save(tmp_path / "a.jpg", "MPO", **options)
    data = perturb_file(tmp_path / "a.jpg", lambda size: np.ones((*size, 3)), 8).data
    assert data.count(b"\xff\xd8") == 1 and b"preview" not in data and b"location" not in data
    camera_tags = Image.open(io.BytesIO(data)).getexif().get_ifd(ExifTags.IFD.Exif)
    assert camera_tags[ExifTags.Base.FocalLength] == 4


def test_smallest_jpeg_budget_holds_and_smaller_is_rejected(tmp_path):
    file = save_image(tmp_path / "a.jpg", "RGB")
    assert perturb_file(file, lambda size: 4 * SIGNS, 4).max_change == 4
    with pytest.raises(nj.UserError, match="as a JPEG again"):
        check_budget(file, 3)


def test_loader_recovers_perturbation_through_distortion_and_crop(synthetic_capture, tmp_path):
    capture = synthetic_capture.select_views(slice(3))
    capture = replace(capture, images=np.full((3, 96, 128, 3), 128, np.uint8))
    write_transforms(tmp_path, replace(capture, intrinsics=2 * capture.intrinsics), k1=0.4, p1=0.03)
    load = partial(nj.load_scene, tmp_path, size=(48, 64), depth_range=(1, 9))
    stored, file = load().stored, tmp_path / "images/001.png"
    perturbation = 300 * ndimage.gaussian_filter(RNG.normal(size=(48, 64, 3)), 1.5, axes=(0, 1)) / 2
    file.write_bytes(perturb_file(file, partial(map_to_file, perturbation, stored, 1), 120).data)
    error = (load().images_uint8[1] - 128.0 - perturbation)[2:-2, 2:-2]
    assert error.std() < 0.2 * perturbation.std()

    cropped = replace(
        stored, boxes=np.tile([[0.25, 0], [0.75, 0.5]], (3, 1, 1)), lenses=stored.pinholes
    )
    expected = np.pad(np.ones((4, 6, 3)), ((2, 2), (0, 6), (0, 0)))
    np.testing.assert_allclose(map_to_file(np.ones((9, 9, 3)), cropped, 0, (8, 12)), expected, 1e-6)


def test_oversampled_perturbation_survives_downscaling_within_its_bound():
    def measure_error(array):
        reduced = Image.fromarray(array[..., 0]).resize(SIZE[::-1], Image.Resampling.LANCZOS)
        return np.std(reduced - SIGNS[..., 0])

    oversampled = oversample_perturbation(SIGNS, (999, 999))
    enlarged = Image.fromarray(SIGNS[..., 0]).resize((122, 86), Image.Resampling.LANCZOS)
    assert np.abs(oversampled).max() == 1
    assert measure_error(oversampled) < 0.9 * measure_error(np.clip(enlarged, -1, 1)[..., None])
