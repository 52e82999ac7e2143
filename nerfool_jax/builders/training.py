"""Builds the train step, its device layout and its adversary from a config."""

import jax
import numpy as np

from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.builders.threat import make_threat
from nerfool_jax.config import Config
from nerfool_jax.models.protocol import Model
from nerfool_jax.runtime.backend import is_cpu_backend
from nerfool_jax.training.device_layout import choose_device_layout
from nerfool_jax.training.losses import Adversary
from nerfool_jax.training.optimizer import LearningRateSchedule, TrainState
from nerfool_jax.training.train_step import TrainStep


def get_batch_size(config: Config) -> int:
    """Returns `train.batch`, or if that is 0, one example per accelerator or per CPU host."""
    return config.train.batch or (jax.process_count() if is_cpu_backend() else jax.device_count())


def make_adversary(config: Config) -> Adversary | None:
    """Returns the PGD attack to train against, or None if `train.adversarial_steps` is 0."""
    if not config.train.adversarial_steps:
        return None
    recipe = Recipe.sign_pgd(config.train.adversarial_steps, config.train.adversarial_step_size)
    return Adversary(make_threat(config.attack), recipe)


def make_train_step(config: Config, model: Model, state: TrainState, batch_size: int) -> TrainStep:
    """Returns a train step that starts from `state`, for global batches of `batch_size`."""
    return TrainStep(
        model,
        state,
        choose_device_layout(
            batch_size,
            model,
            config.scene.num_sources,
            jax.local_device_count(),
            jax.process_count(),
        ),
        LearningRateSchedule.from_config(config.train),
        seed=config.seed,
        clip_norm=config.train.clip_norm or np.inf,
        adversary=make_adversary(config),
        bfloat16=config.train.bfloat16,
    )
