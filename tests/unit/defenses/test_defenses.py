import io

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import nerfool_jax as nj
from nerfool_jax.quantization import to_uint8
from tests.helpers import toy_density_model

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def images():
    return nj.load_scene("generated/1", size=(45, 59)).views([1, 2]).images


@pytest.mark.parametrize("quality", [30, 75])
def test_jpeg_matches_pillow_and_its_approximation_is_close(images, quality):
    file = io.BytesIO()
    Image.fromarray(to_uint8(images[1])).save(file, "JPEG", quality=quality)
    exact = jax.jit(nj.JPEG(quality).__call__)(images, KEY)
    np.testing.assert_array_equal(to_uint8(exact[1]), Image.open(file))
    approximation = jax.jit(nj.JPEG(quality).imitate)(images, KEY)
    assert nj.psnr(approximation[1], exact[1]) > nj.psnr(images[1], exact[1]) + 10


def test_blur_matches_scipy_gaussian_filter(images):
    expected = ndimage.gaussian_filter(np.asarray(images), 1.5, axes=(1, 2), radius=5)
    np.testing.assert_allclose(nj.Blur(1.5)(images, KEY), expected, atol=0.51 / 255)


def test_resize_matches_pillow_bicubic(images):
    reduced = Image.fromarray(to_uint8(images[0])).resize((30, 22), Image.Resampling.BICUBIC)
    expected = reduced.resize((59, 45), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(255 * nj.Resize(0.5)(images, KEY)[0], expected, atol=2.01)


def test_wavelet_soft_thresholds_each_haar_detail_and_keeps_a_gradient():
    """Each pattern is one basis function of a level, whose coefficient is side * amplitude."""
    y, x = np.indices((8, 8))
    patterns = np.stack([(-1.0) ** (x + y), (-1.0) ** (x // 2), (-1.0) ** (y // 4)])
    amplitudes, sides = np.array([[4, 10, 10], [2, 4, 8]])[..., None, None]

    def make_images(amplitudes):
        return np.float32(0.5 + amplitudes * patterns / 255)[..., None].repeat(3, axis=-1)

    imitate = jax.jit(lambda images: nj.Wavelet(16.0).imitate(images, KEY))
    expected = make_images((amplitudes - 16 / sides).clip(0))
    np.testing.assert_allclose(imitate(make_images(amplitudes)), expected, atol=1e-6)
    tangent = make_images(1) - 0.5
    _, slope = jax.jvp(imitate, (make_images(amplitudes),), (tangent,))
    np.testing.assert_allclose(slope, tangent * np.reshape([0.5, 1, 1], (3, 1, 1, 1)), atol=1e-6)


def test_wavelet_without_threshold_reconstructs_odd_sizes(images):
    np.testing.assert_allclose(jax.jit(nj.Wavelet(0.0).imitate)(images, KEY), images, atol=1e-6)


def test_bit_depth_quantizes_with_straight_through_gradient(images):
    assert set(np.unique(to_uint8(nj.BitDepth(2)(images, KEY)))) <= {0, 85, 170, 255}
    assert np.abs(nj.BitDepth(2)(images, KEY) - images).max() <= 1 / 6
    np.testing.assert_allclose(jax.grad(lambda x: nj.BitDepth(2).imitate(x, KEY).sum())(images), 1)


def test_noise_has_given_std_and_is_independent_within_chain(images):
    gray = 0 * images + 0.5
    assert 255 * nj.Noise(6.0)(gray, KEY).std() == pytest.approx(6, rel=0.03)
    chain = nj.Chain((nj.Noise(6.0), nj.Noise(8.0)))
    for result in (chain(gray, KEY), chain.imitate(gray, KEY)):
        assert 255 * result.std() == pytest.approx(10, rel=0.03)


@pytest.mark.slow
def test_adaptive_attack_is_stronger_and_encodes_exactly_defended_views(planar_scene):
    model, sources, camera = (
        toy_density_model.load(),
        planar_scene.views([1, 2, 3, 4]),
        planar_scene.camera(8),
    )
    defense, clean = nj.Chain((nj.Blur(1.5), nj.JPEG(75))), nj.render_view(model, sources, camera)
    adaptive, oblivious = (
        nj.run_attack(
            model, sources, camera, KEY, recipe=nj.Recipe(steps=30), defense=known_defense
        )
        for known_defense in (defense, None)
    )
    defended_views = [
        sources.replace(images=defense(a.sources.images, KEY)) for a in (adaptive, oblivious)
    ]
    np.testing.assert_array_equal(adaptive.encoding.sources.images, defended_views[0].images)
    adaptive_psnr, oblivious_psnr = (
        nj.psnr(nj.render_view(model, views, camera).rgb, clean.rgb) for views in defended_views
    )
    assert adaptive_psnr < oblivious_psnr - 1
