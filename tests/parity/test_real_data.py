"""Tests on real scenes with trained weights. The fern PSNRs come from the PyTorch references."""

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.builders.inputs import load_inputs
from tests.helpers.writers import assert_similar

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("optimized_code")]


def make_fern_config(name, real_data_directory, weights, *settings):
    settings += (
        "metrics=('psnr',)",
        f"scene.path={real_data_directory}/scenes/llff/fern",
        f"model.weights={real_data_directory}/weights/{weights}",
    )
    return nj.load_config(name, [f"--config.{setting}" for setting in settings])


def compute_view_psnr(inputs, target, pixel_slice):
    scene, camera = inputs.scene, inputs.scene.camera(target)
    sources = scene.views(inputs.sources[target])
    render = nj.render_view(inputs.model, sources, camera, camera.pixels()[pixel_slice])
    return nj.psnr(render.rgb, scene.image(target)[pixel_slice])


def test_ibrnet_psnr_on_fern_matches_reference(real_data_directory):
    """The reference gives 22.635 dB on every 12th pixel, and 22.24 dB on the full image."""
    settings = "scene.factor=8", "scene.targets=8"
    inputs = load_inputs(
        make_fern_config("llff_ibrnet", real_data_directory, "ibrnet-standin.pth", *settings)
    )
    assert inputs.sources == {8: (11, 9, 1, 10)}
    assert compute_view_psnr(inputs, 8, np.s_[::12, ::12]) == pytest.approx(22.635, abs=0.01)


def test_mvsnerf_psnr_on_fern_matches_reference(real_data_directory):
    """Renders one view: each needs its own 960x640 cost volume, which dominates the run time."""
    inputs = load_inputs(make_fern_config("llff_mvsnerf", real_data_directory, "mvsnerf-v0.tar"))
    assert inputs.sources == {12: (17, 6, 2), 13: (16, 6, 3), 5: (4, 14, 15), 19: (18, 10, 9)}
    crop = np.s_[64:-64:6, 96:-96:6]
    assert compute_view_psnr(inputs, 12, crop) == pytest.approx(21.82, abs=0.02)


@pytest.mark.extended
def test_mvsgaussian_psnr_on_fern_is_unchanged(real_data_directory):
    """A regression value. docs/models.md relates it to the PyTorch code's preprocessing."""
    config = make_fern_config("llff_mvsgaussian", real_data_directory, "mvsgaussian-dtu.pth")
    inputs = load_inputs(config)
    assert inputs.sources[12] == (17, 6, 7)
    assert compute_view_psnr(inputs, 12, np.s_[64:-64, 96:-96]) == pytest.approx(21.98, abs=0.02)


def test_load_scene_rejects_upscaling_factor(real_data_directory):
    with pytest.raises(nj.UserError, match=r"would upscale .*images_8"):
        nj.load_scene(real_data_directory / "scenes" / "llff" / "flower", factor=4)


def test_colmap_binary_text_and_transforms_formats_agree(real_data_directory):
    directory = real_data_directory / "scenes" / "captures" / "colmap_flower"
    binary, text, transforms = (
        nj.load_scene(directory, 16, format=name)
        for name in ("colmap", "colmap_text", "transforms")
    )
    for other in (text, transforms):
        assert_similar(other.cameras, binary.cameras)
        assert other.files == binary.files
        np.testing.assert_allclose(other.image(3), binary.image(3), atol=1.01 / 255)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("llff/flower", 32),
        ("blender/lego", 4),
        ("captures/fox", 16),
        ("captures/colmap_flower", 16),
    ],
)
@pytest.mark.extended
def test_ibrnet_exceeds_source_average_psnr_by_3_db(real_data_directory, name, factor):
    scene, gains = nj.load_scene(real_data_directory / "scenes" / name, factor), []
    model, pixel_slice = (
        nj.load_model(real_data_directory / "weights" / "ibrnet-standin.pth"),
        np.s_[2::3, 2::3],
    )
    for target in scene.test_views:
        sources, camera = scene.views(scene.nearest_sources(target)), scene.camera(target)
        render = nj.render_view(model, sources, camera, camera.pixels()[pixel_slice]).rgb
        average, ground_truth = (
            sources.images.mean(axis=0)[pixel_slice],
            scene.image(target)[pixel_slice],
        )
        gains.append(nj.psnr(render, ground_truth) - nj.psnr(average, ground_truth))
    assert np.mean(gains) >= 3


def test_nearest_sources_is_limited_by_view_count(real_data_directory):
    printer = real_data_directory / "scenes" / "captures" / "printer"
    with pytest.raises(nj.UserError, match=r"scene\.num_sources is 4, but printer has only 2"):
        nj.load_scene(printer).nearest_sources(0)
    scene = nj.load_scene(printer)
    assert scene.views(scene.nearest_sources(0, 2)).images.shape == (2, 240, 320, 3)
