"""Text and image representations of the public records."""

import imageio.v3 as iio
import numpy as np

import nerfool_jax as nj


def test_reprs_are_short_and_name_shapes(planar_scene):
    model, sources = nj.load_model("mvsnerf/demo"), planar_scene.views([1, 2])
    assert "MVSNeRF(depth=" in repr(model) and "float32[2, 36, 48, 3]" in repr(sources)
    for record in (model, sources, planar_scene, nj.Encoding(model.params, sources)):
        assert len(repr(record)) < 250


def test_records_display_as_images(planar_scene):
    sources = planar_scene.views([1, 2])
    image = sources.images[0]
    png = nj.Rendering(image, image[..., 0])._repr_png_()
    np.testing.assert_array_equal(iio.imread(png), planar_scene.images_uint8[1])
    assert nj.Rendering(image[0], image[0, :, 0])._repr_png_() is None
    result = nj.AttackResult(np.full(sources.images.shape, -0.01), sources, None, np.zeros(1))
    top, bottom = np.split(iio.imread(result._repr_png_()), 2)
    np.testing.assert_array_equal(top[:, 48:], planar_scene.images_uint8[2])
    assert not bottom.any()
