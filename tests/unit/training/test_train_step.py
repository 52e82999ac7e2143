import re
from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerfool_jax as nj
from nerfool_jax.config import TrainConfig
from nerfool_jax.ops import use_matmul_precision
from nerfool_jax.training.device_layout import DeviceLayout, unreplicate
from nerfool_jax.training.example_sampler import ExampleSampler
from nerfool_jax.training.losses import Adversary, compute_loss_and_gradient
from nerfool_jax.training.optimizer import LearningRateSchedule, ParameterFlattener, TrainState
from nerfool_jax.training.train_step import TrainStep
from tests.helpers import toy_trainable_model
from tests.helpers.markers import mark_extended
from tests.helpers.synthetic import SMALL_MODEL_OPTIONS

KEY = jax.random.key(0)
# One step of twice epsilon reaches the boundary of the ball from any random start.
FGSM = Adversary(nj.LInfinity(8.0), nj.Recipe.sign_pgd(1, 2.0))
SAMPLER = ExampleSampler((32, 40), ray_count=37, source_count=3, source_norm=2, flip=False)
INDICES = np.arange(2)

compute_unsharded_gradient = jax.jit(partial(compute_loss_and_gradient, None))


class UnjitteredModel(toy_trainable_model.ToyTrainableModel):
    def render_rays(self, params, encoding, rays, key):
        return super().render_rays(params, encoding, rays, None)


@pytest.fixture(scope="module")
def examples(planar_scene):
    return [SAMPLER.sample_example(planar_scene, np.random.default_rng(i)) for i in INDICES]


@pytest.fixture(scope="module")
def batch(examples):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)


@cache
def make_small_model(name):
    initialize = partial(nj.new_model, name, **SMALL_MODEL_OPTIONS[name])
    return jax.device_get(jax.jit(initialize)(KEY))


def make_train_step(model, device_count, config=None, adversary=None):
    """Returns a `pmap` step for a batch of two examples."""
    state = TrainState.create(ParameterFlattener(model.params).flatten(model.params, np))
    layout = DeviceLayout(batch_size=2, local_shape=(device_count, 1, 1))
    schedule = LearningRateSchedule.from_config(config or TrainConfig())
    return TrainStep(model, state, layout, schedule, seed=0, adversary=adversary)


@pytest.mark.parametrize("adversary", [None, FGSM], ids=["standard", "adversarial"])
def test_loss_gradient_matches_jax_grad(examples, adversary):
    model, example = toy_trainable_model.load().replace(network=UnjitteredModel()), examples[0]
    images = example.source_images / 255

    def compute_mse(params, images):
        current_model = model.replace(params=params)
        encoding = current_model.encode(nj.Views(images, example.source_cameras))
        outputs = current_model.render_rays(encoding, example.target_camera.rays(example.pixels))
        return ((outputs.rgb - example.colors / 255) ** 2 * outputs.valid[:, None]).mean()

    compute_gradients = jax.jit(jax.value_and_grad(compute_mse, argnums=(0, 1)))
    clean_loss, _ = compute_gradients(model.params, images)
    if adversary:  # The same random start, then one step along the sign of the gradient there.
        sources, threat = nj.Views(images, example.source_cameras), adversary.threat
        key = jax.random.split(jax.random.split(KEY)[0])[0]
        start = threat.project(threat.start(key, sources), sources)
        _, (_, image_gradient) = compute_gradients(model.params, images + start)
        perturbation = (start + jnp.sign(image_gradient) * 16 / 255).clip(-8 / 255, 8 / 255)
        images = jnp.round((images + perturbation).clip(0, 1) * 255) / 255
    expected_loss, (expected_gradient, _) = compute_gradients(model.params, images)
    actual = compute_unsharded_gradient(model, adversary, example, KEY)
    chex.assert_trees_all_close(actual, (expected_loss, expected_gradient), rtol=5e-3, atol=1e-5)
    assert not adversary or actual[0] > 1.1 * clean_loss


@pytest.mark.slow
def test_train_step_applies_both_decayed_learning_rates(batch):
    model = toy_trainable_model.load()
    config = TrainConfig(learning_rate=0.2, encoder_learning_rate=0.04, halve_every=3)
    train_step = make_train_step(model, 2, config)
    train_step(7, INDICES, batch)
    # Adam's first update moves each parameter by its learning rate, or less if its gradient is
    # within a few orders of magnitude of Adam's epsilon.
    update = optax.tree.sub(train_step.get_model().params, model.params)
    np.testing.assert_allclose(np.abs(update["gain"]), 0.2 / 4, rtol=1e-3)
    np.testing.assert_allclose(np.abs(update["encoder"]["mix"]), 0.04 / 4, rtol=1e-2)


@pytest.mark.slow
def test_train_step_has_one_gradient_all_reduce_and_is_independent_of_schedule(batch):
    model = toy_trainable_model.load()
    other_config = TrainConfig(steps=7, learning_rate=0.1, encoder_learning_rate=0.3, halve_every=0)
    program, other_program = (
        make_train_step(model, 2, config).lower(INDICES, batch).as_text("hlo")
        for config in (TrainConfig(), other_config)
    )
    assert program == other_program
    reduced_shapes = re.findall(r"= f32\[([\d,]+)\]\S* all-reduce\(", program)
    assert reduced_shapes == [str(optax.tree.size(model.params))]
    assert " conditional(" not in program  # It would block the host on a GPU.


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_extended(SMALL_MODEL_OPTIONS, "gnt", "mvsnerf"))
def test_initial_gradient_is_nonzero_for_every_subnetwork(name, examples):
    with nj.use_ops("xla"):
        loss, gradient = compute_unsharded_gradient(make_small_model(name), None, examples[0], KEY)
    assert 0 < loss < 10
    for subtree in jax.device_get(gradient).values():
        assert 0 < sum(np.square(leaf).sum() for leaf in jax.tree.leaves(subtree)) < np.inf


@pytest.mark.slow
@pytest.mark.extended
def test_adversarial_pmap_step_matches_one_device_and_differs_from_standard(examples, batch):
    model = jax.device_get(nj.load_model("mvsnerf/demo"))
    flattener = ParameterFlattener(model.params)

    def run_adversarial_step(device_count):
        train_step = make_train_step(model, device_count, adversary=FGSM)
        loss = unreplicate(train_step(0, INDICES, batch)).loss
        state = train_step.snapshot_state()()
        # After one step, Adam's first moment is (1 - b1) times the gradient.
        return loss, state.adam.mu / 0.1, state.weights - flattener.flatten(model.params, np)

    def compute_relative_error(actual, expected):
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    with nj.use_ops("xla"):
        two_devices, one_device = run_adversarial_step(2), run_adversarial_step(1)
        standard_losses, standard_gradients = zip(
            *(
                compute_unsharded_gradient(model, None, example, jax.random.fold_in(KEY, index))
                for index, example in enumerate(examples)
            ),
            strict=True,
        )
    for actual, expected in zip(two_devices, one_device, strict=True):
        assert compute_relative_error(actual, expected) < 5e-3
    loss, gradient, _ = two_devices
    standard_gradient = np.mean([flattener.flatten(g, np) for g in standard_gradients], axis=0)
    assert loss > 1.02 * np.mean(standard_losses)
    assert compute_relative_error(gradient, standard_gradient) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_extended(SMALL_MODEL_OPTIONS, "gnt"))
def test_bfloat16_applies_only_to_matmuls_and_convolutions(name, examples):
    model = make_small_model(name)
    with nj.use_ops("xla"), use_matmul_precision(bfloat16=True):
        function = jax.jit(partial(compute_loss_and_gradient, None))
        traced = function.trace(model, None, examples[0], KEY)
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    bfloat16_lines = [line for line in lines if "bf16" in line]
    assert any("dot_general" in line for line in bfloat16_lines)
    assert all("bf16" in line for line in lines if "stablehlo.convolution" in line)
    assert not any(re.search(r"\.(add|subtract|multiply|divide) ", x) for x in bfloat16_lines)
