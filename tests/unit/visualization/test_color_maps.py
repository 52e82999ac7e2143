"""The depth color map and the amplified perturbation."""

import chex
import numpy as np
import pytest

from nerfool_jax.visualization.color_maps import amplify_perturbation, colorize_depth


def test_colorize_depth_darkens_with_depth_and_clips_to_reference_range():
    depth = np.array([[0, 1, 2, 2.5, 3, 4, 9, np.inf]])
    image = colorize_depth(depth, np.linspace(2, 4, 1000)[None])
    chex.assert_shape(image, (1, 8, 3))
    chex.assert_type(image, np.uint8)
    signs = np.sign(np.diff(image[0].sum(axis=-1, dtype=int)))
    assert signs.tolist() == [0, 0, -1, -1, -1, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_colorize_depth_accepts_constant_depth(value):
    depth = np.full((2, 3), value)
    assert len(np.unique(colorize_depth(depth, depth).reshape(-1, 3), axis=0)) == 1


def test_amplify_perturbation_maps_extremes_to_black_and_white():
    clean = np.full((1, 1, 3), 100, np.uint8)
    adversarial = np.array([[[92, 100, 108]]], np.uint8)
    assert amplify_perturbation(adversarial, clean).ravel().tolist() == [0, 128, 255]
