import numpy as np
import pytest
from scipy import ndimage

import nerfool_jax as nj
from nerfool_jax.metrics.image import compute_psnr_margin


def test_psnr_clips_the_render_and_stays_finite():
    white = np.ones((4, 4, 3), np.float32)
    assert nj.psnr(0.9 * white, white) == pytest.approx(20, abs=1e-4)
    assert nj.psnr(2 * white, white) == 100


def test_ssim_matches_formula_of_wang_et_al(planar_scene):
    a, b = planar_scene.image(1).astype(float), planar_scene.image(2).astype(float)

    def compute_local_mean(x):
        return ndimage.gaussian_filter(x, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    mean_a, mean_b = compute_local_mean(a), compute_local_mean(b)
    luminance = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    covariance = compute_local_mean(a * b) - mean_a * mean_b
    variance_sum = compute_local_mean(a * a + b * b) - mean_a**2 - mean_b**2
    structure = (2 * covariance + 9e-4) / (variance_sum + 9e-4)
    assert nj.ssim(planar_scene.image(1), planar_scene.image(2)) == pytest.approx(
        (luminance * structure).mean(), abs=1e-4
    )
    with pytest.raises(AssertionError):
        nj.ssim(a[:10], b[:10])


@pytest.mark.slow
def test_lpips_matches_reference_implementation(planar_scene, lpips_in_cache):
    """Expected values are from `benchmarks.perceptual.make_reference_lpips` on the same weights."""
    first, second, third = map(planar_scene.image, (1, 2, 3))
    assert nj.lpips(first, second) == pytest.approx(2.656559, abs=1e-4)
    assert nj.lpips(first[:17, :31], third[:17, :31]) == pytest.approx(2.141757, abs=1e-4)
    assert nj.lpips(first + (first == 1), first) == pytest.approx(0, abs=1e-7)
    with pytest.raises(nj.UserError, match="at least 16"):
        nj.lpips(first[:15], first[:15])


def test_lpips_error_names_corrupt_weights_file(planar_scene, lpips_in_cache):
    lpips_in_cache[0].write_bytes(b"<html>")
    with pytest.raises(nj.UserError, match=r"vgg16\.safetensors .* is damaged"):
        nj.lpips(planar_scene.image(1), planar_scene.image(2))


def test_psnr_margin_covers_the_whole_image_for_95_percent_of_samples():
    rng = np.random.default_rng(0)
    ground_truth = rng.uniform(0.4, 0.6, (4000, 3))
    render = ground_truth + rng.normal(size=(4000, 3)) * rng.uniform(0, 0.1, (4000, 1))

    def compute_psnr(indices):
        return -10 * np.log10(np.mean((render - ground_truth)[indices] ** 2))

    samples = (rng.permutation(4000)[:1000] for _ in range(1000))
    is_covered = [
        abs(compute_psnr(i) - compute_psnr(...))
        < compute_psnr_margin(render[i], ground_truth[i], fraction=0.25)
        for i in samples
    ]
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.015)
    assert compute_psnr_margin(ground_truth, ground_truth, fraction=0.25) == 0
