"""Objectives on patches and on encodings, for a ray model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.attacks.problem import Problem, Step

KEY = jax.random.key(0)


def compute_row_steps(attacked, clean, progress):
    return (jnp.diff(attacked.rgb - clean.rgb, axis=1) ** 2).mean(axis=(1, 2, 3))


def test_sample_patches_returns_contiguous_squares_that_reach_every_pixel(planar_scene):
    pixels = np.asarray(nj.OneView(planar_scene.camera(8)).sample_patches(KEY, 2000, 5).pixels)
    assert (pixels - pixels[:, :1, :1] == np.indices((5, 5)).T).all()
    assert len(np.unique(pixels.reshape(-1, 2), axis=0)) == 36 * 48
    assert pixels.min() == 0 and tuple(pixels.max(axis=(0, 1, 2))) == (47, 35)


@pytest.mark.slow
@pytest.mark.parametrize("side", [3, 7], ids=["one-chunk", "several-chunks"])
def test_sum_of_all_three_kinds_matches_jax_grad(side, planar_scene, stereo_model):
    sources, camera, threat = planar_scene.views([1, 2, 3]), planar_scene.camera(8), nj.LInfinity()
    clean = nj.encode(stereo_model, sources)
    objective = nj.WeightedSum((
        (2.0, nj.PatchLoss(compute_row_steps, side)),
        (3.0, jax.tree_util.Partial(lambda attacked, *_: attacked.rgb[:, 0])),
        (5.0, nj.FeatureDistance()),
        (7.0, nj.EncodingLoss(lambda attacked, clean, perturbation: perturbation.mean())),
    ))  # fmt: skip
    problem = Problem((stereo_model,), sources, threat, objective, nj.OneView(camera), (clean,))
    step = Step.sample(None, problem, KEY, 100)

    def compute_loss(perturbation):
        attacked = nj.encode(stereo_model, threat.apply(perturbation, sources)[0])
        renders = [
            nj.render_view(stereo_model, x, camera, step.batch.pixels) for x in (attacked, clean)
        ]
        distance = ((attacked.features - clean.features) ** 2).sum() / (clean.features**2).sum()
        on_renders = 2 * compute_row_steps(*renders, 1).mean() + 3 * renders[0].rgb[..., 0].mean()
        return on_renders + 5 * distance + 7 * perturbation.mean()

    perturbation = threat.start(KEY, sources)
    actual = jax.jit(step.compute_loss_and_gradient)(perturbation, 1.0)
    expected = jax.jit(jax.value_and_grad(compute_loss))(perturbation)
    chex.assert_trees_all_close(actual, expected, rtol=1e-2, atol=1e-3 * np.abs(expected[1]).max())


@pytest.mark.slow
def test_ssim_and_lpips_objectives_equal_their_metrics(planar_scene, lpips_in_cache):
    first, second = (planar_scene.image(index)[:16, :16] for index in (1, 2))
    outputs = [
        nj.RayOutputs(x[None], x[None, ..., 0], x[None, ..., 0] > 0) for x in (first, second)
    ]
    np.testing.assert_allclose(nj.SSIMError()(*outputs), 1 - nj.ssim(first, second), rtol=1e-4)
    distance = jax.jit(lambda objective, outputs: objective(*outputs))(nj.LPIPSError(), outputs)
    np.testing.assert_allclose(distance, nj.lpips(first, second), rtol=1e-4)


@pytest.mark.parametrize(
    ("objective", "expected_message"),
    [
        (nj.PatchLoss(lambda attacked, *_: attacked.depth, 2), "one number per patch"),
        (nj.PatchLoss(compute_row_steps, 40), "patch_size, 40, exceeds"),
        (nj.EncodingLoss(lambda attacked, *_: attacked.features), "a scalar"),
    ],
)
def test_invalid_objective_is_rejected(objective, expected_message, planar_scene, stereo_model):
    inputs = stereo_model, planar_scene.views([1, 2, 3]), planar_scene.camera(8), KEY
    with pytest.raises(nj.UserError, match=expected_message):
        nj.run_attack(*inputs, objective=objective)
