import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nerfool_jax.config import TrainConfig
from nerfool_jax.training.optimizer import (
    LearningRateSchedule,
    ParameterFlattener,
    TrainState,
    apply_gradient,
)

apply_gradient_jitted = jax.jit(apply_gradient)


def test_apply_gradient_matches_partitioned_adam():
    params = {"encoder": {"a": jnp.ones((2, 3))}, "encoder_like": jnp.ones(2), "z": jnp.ones(())}
    labels = {"encoder": "encoder", "encoder_like": "other", "z": "other"}
    adam = optax.partition({"encoder": optax.adam(0.1), "other": optax.adam(0.01)}, labels)
    flattener, adam_state = ParameterFlattener(params), adam.init(params)
    state = TrainState.create(flattener.flatten(params, np))
    learning_rates = np.where(flattener.get_subtree_mask("encoder"), 0.1, 0.01)
    for gradient in np.random.default_rng(0).standard_normal((3, 9), np.float32):
        updates, adam_state = jax.jit(adam.update)(flattener.unflatten(gradient, np), adam_state)
        params = optax.apply_updates(params, updates)
        state = apply_gradient_jitted(state, gradient, learning_rates)
    chex.assert_trees_all_close(flattener.unflatten(state.weights), params, rtol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])  # The square of 1e30 overflows.
def test_apply_gradient_skips_non_finite_update(value):
    initial = apply_gradient_jitted(TrainState.create(np.ones(2, np.float32)), jnp.ones(2), 0.1)
    state = initial
    for skip_count in (1, 2):
        state = apply_gradient_jitted(state, jnp.array([1, value]), 0.1)
        assert state.consecutive_skip_count == skip_count
        chex.assert_trees_all_equal((state.weights, state.adam), (initial.weights, initial.adam))
    state = apply_gradient_jitted(state, jnp.ones(2), 0.1)
    assert state.consecutive_skip_count == 0 and state.adam.count == 2


def test_apply_gradient_skips_update_of_non_finite_weights():
    state = TrainState.create(np.float32([1, np.nan]))
    assert apply_gradient_jitted(state, jnp.ones(2), 0.1).consecutive_skip_count == 1


@pytest.mark.parametrize(
    ("halve_every", "step", "expected"),
    [
        (20_000, 19_999, 1),
        (20_000, 20_000, 0.5),
        (20_000, 40_000, 0.25),
        (0, 0, 1),
        (0, 20_000, 0.75),
        (0, 60_000, 0),
    ],
)
def test_learning_rate_schedule_matches_closed_form(halve_every, step, expected):
    schedule = LearningRateSchedule.from_config(TrainConfig(steps=60_000, halve_every=halve_every))
    actual = jax.jit(LearningRateSchedule.compute_factor)(schedule, step)
    assert float(actual) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("step", "expected"), [(0, 0.25), (2, 0.375), (3, 0.5), (4, 0.25)])
def test_warmup_multiplies_the_decay(step, expected):
    schedule = LearningRateSchedule.from_config(TrainConfig(halve_every=2, warmup_steps=4))
    assert float(schedule.compute_factor(step)) == pytest.approx(expected)


@pytest.mark.parametrize(("clip_norm", "expected"), [(1.0, [0.6, -0.8]), (6.0, [3, -4])])
def test_gradient_is_clipped_before_adam(clip_norm, expected):
    state = TrainState.create(np.ones(2, np.float32))
    state = apply_gradient_jitted(state, jnp.array([3.0, -4.0]), 0.1, clip_norm)
    np.testing.assert_allclose(state.adam.mu / 0.1, expected, rtol=1e-5)
