"""Custom scene formats and `Scene.from_arrays`, using the snippets in docs/scenes.md."""

import re
from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.scenes.formats import FORMATS
from nerfool_jax.scenes.reader import Lens, posed_images
from tests.helpers import writers

DOCS = Path(__file__).parents[3] / "docs" / "scenes.md"
FROM_ARRAYS, READER, REGISTRATION = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S)


def test_documented_custom_format_matches_colmap(synthetic_capture, tmp_path):
    synthetic_capture = replace(synthetic_capture, points=np.zeros((0, 3)))
    writers.write_colmap_text(tmp_path, synthetic_capture)
    rows = [
        ",".join(map(str, [f"images/{view:03d}.png", 64, 48, *intrinsics, *pose[:3].ravel()]))
        for view, (intrinsics, pose) in enumerate(
            zip(synthetic_capture.intrinsics, synthetic_capture.poses, strict=True)
        )
    ]
    (tmp_path / "cameras.csv").write_text("\n".join(rows[::-1]))
    try:
        exec(READER + REGISTRATION, {})
        scene, expected = (nj.load_scene(tmp_path, 1, format=f) for f in ("csv", "colmap_text"))
        (tmp_path / "cameras.csv").write_text("images/000.png,wide")
        with pytest.raises(nj.UserError, match=r"cameras\.csv is damaged"):
            nj.load_scene(tmp_path, 1, format="csv")
    finally:
        del FORMATS["csv"]
    writers.assert_similar(scene.cameras, expected.cameras)
    np.testing.assert_allclose(scene.cameras.depth_range, expected.cameras.depth_range, rtol=1e-4)
    np.testing.assert_array_equal(np.array(scene.images_uint8), synthetic_capture.images)


def test_posed_images_accepts_points_and_test_names(synthetic_capture, tmp_path):
    names = [file.name for file in synthetic_capture.save(tmp_path)][::-1]
    lenses = [
        Lens(synthetic_capture.size, row[:2], row[2:]) for row in synthetic_capture.intrinsics
    ]
    arguments = tmp_path, tmp_path / "cameras", names, synthetic_capture.poses[::-1]
    capture = posed_images(
        *arguments, lenses, points=synthetic_capture.points, test_names={"003.png"}
    )
    assert capture.test_views == [3] and "points" in capture.depth_source
    with pytest.raises(nj.UserError, match="20 poses and 19 lenses"):
        posed_images(*arguments, lenses[1:])


@pytest.fixture
def arrays(synthetic_capture):
    return {
        "images": synthetic_capture.images,
        "camera_to_world": synthetic_capture.poses,
        "focal": synthetic_capture.intrinsics[0, 0],
    }


def test_from_arrays_reproduces_original_scene(arrays, synthetic_capture):
    namespace = arrays | {"nj": nj, "images": list(synthetic_capture.images / 255)}
    exec(FROM_ARRAYS, namespace)
    scene, original = namespace["scene"], nj.load_scene("generated/5", size=synthetic_capture.size)
    writers.assert_similar(scene.cameras, original.cameras)
    np.testing.assert_allclose(scene.cameras.camera_to_world, synthetic_capture.poses, atol=1e-6)
    np.testing.assert_array_equal(scene.images_uint8, synthetic_capture.images)
    assert scene.test_views == (0, 8, 16)
    chex.assert_shape(namespace["sources"].images, (4, 48, 64, 3))
    scene = nj.Scene.from_arrays(**arrays, depth_range=(1, 9), test_views=original.test_views)
    assert scene.nearest_sources(7) == original.nearest_sources(7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": np.zeros((20, 3, 48, 64))}, r"must be \(views, height, width, 3\)"),
        ({"images": np.full((20, 48, 64, 3), 255.0)}, "floats from 0 to 1"),
        ({"images": []}, "one or more"),
        ({"camera_to_world": np.eye(4)}, r"20 images need \(20, 4, 4\)"),
        ({"camera_to_world": np.ones((20, 4, 4))}, "not a rotation"),
        ({"focal": np.ones(20)}, r"one pair or \(20, 2\)"),
        ({"focal": np.nan}, "focal length"),
        ({"depth_range": (7, 2)}, "near < far"),
        ({"test_views": [20]}, "test_views: view 20"),
    ],
)
def test_from_arrays_error_names_invalid_argument(change, cause, arrays):
    with pytest.raises(nj.UserError, match=cause):
        nj.Scene.from_arrays(**arrays | {"depth_range": (1, 9)} | change)
