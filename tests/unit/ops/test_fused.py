"""The `gpu_fused` kernels: in Pallas's simulator, lowered for a GPU, and their fallback."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax import ops
from nerfool_jax.runtime.profile import GIB, get_profile, make_gpu_profile, use_profile
from tests.helpers.op_cases import OP_CASES, TOLERANCES, measure_errors


def count_kernels(function, *arguments):
    with nj.use_ops("gpu_fused"), use_profile(make_gpu_profile(60 * GIB, 9.0)):
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("custom_call @mosaic_gpu")


@pytest.mark.slow
@pytest.mark.parametrize("block_count", [1, 132], ids=["loop", "idle_warpgroup"])
def test_simulated_kernel_matches_xla_without_races(block_count, monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races

    monkeypatch.setattr("nerfool_jax.ops.fused.kernel.BLOCK_COUNT", block_count)
    with use_profile(replace(get_profile(), kernel_mode="interpreted")):
        np.testing.assert_array_less(measure_errors("fuse_samples", "gpu_fused"), TOLERANCES["gpu"])
    assert not get_races().races_found


@pytest.mark.slow
def test_block_lowers_to_one_kernel_except_for_gradients():
    case = OP_CASES["fuse_samples"]
    inputs = [np.zeros(shape, np.float32) for shape in case.shapes]
    assert count_kernels(case.function, *inputs) == 1
    with ops.use_gradient_precision():
        assert count_kernels(case.function, *inputs) == 0


@pytest.mark.parametrize(
    ("width", "transform"),
    [
        (16, jnp.sin),
        (16, lambda x: x[..., ::-1]),
        (16, lambda x: x.astype(int) + 0.0),
        (16, lambda x: x.reshape(*x.shape[:2], 4, 4).sum(axis=-1)),
        (20, lambda x: (x + 1).sum(axis=-1, keepdims=True)),
        (272, lambda x: x),
    ],
    ids=["primitive", "reversal", "integer", "reshape", "padded_sum", "too_wide"],
)
def test_unsupported_block_falls_back_to_gpu_ops(width, transform):
    x, kernel = np.ones((2, 3, 16), np.float32), np.full((16, width), 0.1, np.float32)

    def apply_block(x, kernel):
        return ops.fuse_samples(lambda k, x: [transform(ops.dense([x], k)[0])], kernel, x)[0]

    assert count_kernels(apply_block, x, kernel) == 0
    with nj.use_ops("gpu_fused"):
        np.testing.assert_allclose(apply_block(x, kernel), transform(x @ kernel), rtol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mvsnerf", 1),
        pytest.param("ibrnet", 2, marks=pytest.mark.extended),
        pytest.param("gnt", 4, marks=pytest.mark.extended),
    ],
)
def test_full_size_model_lowers_with_all_its_blocks_fused(name, expected, planar_scene):
    sources, camera = planar_scene.views([7, 9, 6]), planar_scene.camera(8)
    with nj.use_ops("xla"):
        model = jax.eval_shape(lambda: nj.new_model(name, jax.random.key(0)))
        encoding = jax.eval_shape(nj.encode, model, sources)
    assert (
        count_kernels(nj.Model.render_rays, model, encoding, camera.rays(jnp.ones((3, 2))))
        == expected
    )
