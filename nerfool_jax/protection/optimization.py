"""Stochastic PGD over all images of a capture, of which each step updates its source views.

The steps sample the expectation over models, target poses, source views and preprocessing (EOT;
Athalye et al., 2018). The owner has every photograph, so the target's own is the reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from nerfool_jax.attacks.objectives import Objective
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.pgd import take_pgd_step
from nerfool_jax.attacks.problem import Problem
from nerfool_jax.attacks.target_samplers import OneView
from nerfool_jax.config import ProtectConfig
from nerfool_jax.defenses.transformations import Defense
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import Model, Rendering
from nerfool_jax.protection.schedule import Schedule, Selection, choose_model
from nerfool_jax.protection.victim_preprocessing import PreprocessedLInfinity, Preprocessing
from nerfool_jax.runs.protection_state import ProtectionState
from nerfool_jax.scenes.image_io import LazyImages, Size
from nerfool_jax.scenes.perturbation_resampling import read_opacity
from nerfool_jax.scenes.scene import Scene

MAX_DEPTH_RATIO = 1.15  # Victims differ in their margins around the depth bounds.


class PerViewRecipe(Recipe):
    """Keeps one optimizer state per view, on the leading axis, so that views can be regrouped.

    Each gradient is normalized, because its scale differs between models by orders of magnitude.
    """

    def optimizer(self, radius: Float[Array, ""]) -> optax.GradientTransformation:
        single = optax.chain(optax.stateless(_normalize_gradient), super().optimizer(radius))
        return optax.GradientTransformation(jax.vmap(single.init), jax.vmap(single.update))


@dataclass(frozen=True)
class CaptureAttack:
    """Everything that determines the perturbations of a capture.

    Attributes:
        scene: The capture at the perturbations' resolution, which exceeds every victim's.
        window_size: The (height, width) that each step renders.
        models: The ensemble.
        schedule: Selects each step's views.
        settings: The victims' range of scales and their JPEG quality.
        epsilon: The budget in 8-bit levels.
        objective: Compares the render with the target's photograph.
        recipe: Its `steps` is the mean number of updates per view.
        margin: The fraction of each side of the target that is not sampled.
        defense: Any further input transformation of the victim.
        epoch_count: Steps per view.
    """

    scene: Scene
    window_size: Size
    models: tuple[Model, ...]
    schedule: Schedule
    settings: ProtectConfig
    epsilon: float
    objective: Objective
    recipe: PerViewRecipe
    margin: float
    defense: Defense | None
    epoch_count: int

    def optimize(self, state: ProtectionState, progress: Callable[[int, int], None]) -> None:
        """Takes the steps that `state` lacks. The result does not depend on interruptions."""
        step_count = self.epoch_count * len(self.scene)
        for step in range(state.step, step_count):
            progress(step, step_count)
            rng = np.random.default_rng([self.schedule.seed, step, 1])
            selection = self.schedule.select(step, rng)
            model_index = choose_model(len(self.models), state.model_indices, state.losses, rng)
            model = self.models[model_index]
            problem = self._make_problem(model, selection, rng)
            # An image model renders every pixel anyway.
            recipe = self.recipe.replace(rays=0) if model.renders_images else self.recipe
            variables = [state.read(view, self.initial_variables) for view in selection.sources]
            stacked = jax.tree.map(lambda *leaves: np.concatenate(leaves), *variables)
            key = jax.random.key(rng.integers(2**31))
            stacked, loss = take_pgd_step(problem, recipe, key, *stacked)
            state.update(selection.sources, stacked, model_index, loss)
        state.commit()
        progress(step_count, step_count)

    @cached_property
    def initial_variables(self) -> tuple[Any, Any]:
        """One view's zero perturbation and optimizer state, with a leading axis of size 1."""
        zeros = jnp.zeros((1, *self.scene.cameras.size, 3))
        return jax.device_get((zeros, self.recipe.optimizer(jnp.ones(())).init(zeros)))

    @cached_property
    def _opacities(self) -> LazyImages | None:
        stored = self.scene.stored
        if not (stored and stored.capture.white_background):
            return None
        return LazyImages(len(self.scene), lambda v: read_opacity(stored, v, self.scene.files[v]))

    def _make_problem(
        self, model: Model, selection: Selection, rng: np.random.Generator
    ) -> Problem:
        low, high = self.settings.scales
        preprocessing = Preprocessing.sample(
            rng, self.scene.cameras.size, self.window_size, high / low, self.settings.jpeg
        )
        depth_ratios = MAX_DEPTH_RATIO ** rng.uniform(-1, 1, 2)
        sources, target = (
            _scale_depth_range(self.scene.views(indices), depth_ratios)
            for indices in (selection.sources, [selection.target])
        )
        opacity = self._opacities and np.stack([self._opacities[v] for v in selection.sources])
        threat = PreprocessedLInfinity(self.epsilon, preprocessing=preprocessing, opacity=opacity)
        target = jax.device_get(preprocessing.resample(target))
        reference = Rendering(target.images[0], np.zeros(self.window_size, np.float32))  # type: ignore[arg-type]
        sampler = OneView(target.cameras[0], self.margin, reference)
        return Problem((model,), sources, threat, self.objective, sampler, (), self.defense)


def _normalize_gradient(gradient: Any, _: Any) -> Array:
    scaled = gradient / jnp.abs(gradient).max().clip(1e-30)  # The square could underflow.
    return scaled / jnp.sqrt((scaled**2).mean()).clip(1e-30)


def _scale_depth_range(views: Views, ratios: np.ndarray) -> Views:
    """Multiplies the near and far depths by `ratios`, unless that halves their interval."""
    original = np.asarray(views.cameras.depth_range)
    scaled = (original * ratios).astype(np.float32)
    is_valid = np.diff(scaled) > np.diff(original) / 2
    return views.replace(
        cameras=views.cameras.replace(depth_range=np.where(is_valid, scaled, original))
    )
