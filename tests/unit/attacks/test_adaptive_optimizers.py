"""Auto-PGD and the DCT search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft

import nerfool_jax as nj


def run_on_scripted_losses(window_losses, steps):
    """Returns each window's iterates under a constant gradient, and whether it has converged."""
    recipe = nj.AutoPGD(steps=steps, step_size=1.0, final_step=1.0)
    optimizer, x, iterates = recipe.optimizer(jnp.ones(())), jnp.zeros(()), []
    state, update = optimizer.init(x), jax.jit(optimizer.update)
    for loss in np.repeat(np.float32(window_losses), 16):
        change, state = update(-jnp.ones(()), state, x, value=-loss)
        iterates.append(x := x + change)
    return np.reshape(iterates, (-1, 16)), bool(recipe.is_converged(state))


def test_auto_pgd_halves_its_step_and_returns_to_the_best_iterate():
    iterates, is_converged = run_on_scripted_losses([-3, 2, 1, 4, 3], steps=80)
    np.testing.assert_allclose(iterates[:, 1] - iterates[:, 0], [1, 1, 1, 0.5, 0.5], atol=1e-3)
    np.testing.assert_allclose(iterates[:, -1], [16, 32, 31, 39, 38.5], atol=1e-2)
    assert not is_converged


@pytest.mark.slow
def test_auto_pgd_stops_the_loop_at_convergence(planar_scene, stereo_model):
    sources, camera = planar_scene.views([1, 2]), planar_scene.camera(8)
    target = nj.OneView(camera).sample(jax.random.key(0), 16)
    recipe = nj.AutoPGD(steps=1000)
    losses = nj.run_attack(stereo_model, sources, target, jax.random.key(0), recipe=recipe).losses
    step_count = np.flatnonzero(np.diff(losses))[-1] + 2
    assert step_count % 16 == 0 and 128 <= step_count < 700 and losses[-1] > 2 * losses[0]


def test_dct_search_moves_along_one_low_frequency():
    for key in jax.random.split(jax.random.key(0), 4):
        move = nj.DCTSearch()._sample_move(key, (2, 12, 20, 3), 0.0)
        magnitudes = np.abs(fft.dctn(np.asarray(move), axes=(1, 2))).min(axis=(0, 3))
        ((row, column),) = np.argwhere(magnitudes > 1e-2)
        assert row < 6 and column < 10
