"""The run-time check of jaxtyping annotations that conftest.py installs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, TypeCheckError

from tests.helpers.shape_checks import check_shapes


@check_shapes
def scale_colors(
    rgb: Float[Array, "rays 3"], gain: Float[Array, " rays"] | None = None
) -> tuple[Float[Array, "rays 3"], int]:
    return rgb if gain is None else rgb * gain[:, None], len(rgb)


@check_shapes
def get_depth(record: Record) -> Float[Array, " rays"]:  # A forward reference.
    return record.depth


@dataclass
class Record:
    rgb: Float[Array, "*rays 3"]
    depth: Float[Array, "*rays"]


def test_shape_check_accepts_numpy_arrays_jax_arrays_and_tracers():
    assert scale_colors(np.ones((5, 3)))[1] == 5
    assert scale_colors(jnp.ones((4, 3), jnp.bfloat16), gain=np.ones(4))[1] == 4
    assert jax.eval_shape(scale_colors, np.ones((2, 3)))[0].shape == (2, 3)
    assert get_depth(Record(np.ones((5, 3)), np.ones(5))).shape == (5,)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (scale_colors, [np.ones((5, 4))], r"scale_colors: rgb has shape \(5, 4\)"),
        (scale_colors, [np.ones((5, 3), np.uint8)], "rgb .* dtype uint8"),
        (scale_colors, [np.ones((5, 3)), np.ones(1)], r"gain has shape \(1,\)"),
        (get_depth, [Record(np.ones((5, 3)), np.ones(4))], r"record\.depth has shape \(4,\)"),
        (get_depth, [Record(np.ones((2, 5, 3)), np.ones((2, 5)))], r"result has shape \(2, 5\)"),
    ],
    ids=["fixed_axis", "dtype", "named_axis", "record_field", "result"],
)
def test_shape_check_rejects_mismatch(function, arguments, expected):
    with pytest.raises(TypeCheckError, match=expected):
        function(*arguments)


def test_shape_check_is_installed_in_the_package(planar_scene):
    with pytest.raises(TypeCheckError, match=r"Camera\.rays: pixels has shape \(4, 3\)"):
        planar_scene.camera(0).rays(np.zeros((4, 3), np.float32))
