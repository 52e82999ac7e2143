"""Validates `attack.objective` on the model, and fingerprints it by the program it traces to."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax.attacks.objective_terms import ObjectiveTerms
from nerfool_jax.attacks.objectives import Objective
from nerfool_jax.attacks.target_samplers import OneView
from nerfool_jax.attacks.threat_models import LInfinity, Threat
from nerfool_jax.builders.custom_parts import describe_program, report_user_code_errors
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import Model, RayOutputs
from nerfool_jax.rendering.batches import prepare_view, render_chunk

RAY_COUNT = 7  # Differs from every other axis, so that a loss along the wrong axis is detected.
STORED_PROGRAM_NAME = "gain"  # It is part of the lowered text, which stored fingerprints hash.


@dataclass(frozen=True)
class CustomObjective:
    objective: Objective  # A pytree.
    program: str  # With `constants`, as `describe_program` returns them.
    constants: list[Any]

    @classmethod
    def trace(
        cls, function: Objective, model: Model, sources: Views, threat: Threat = LInfinity()
    ) -> CustomObjective:
        """Traces `function` and its gradient on the model's outputs, or raises `UserError`."""
        objective = jax.tree.map(lambda x: jax.tree_util.Partial(x) if callable(x) else x, function)

        def compute_loss(attacked: RayOutputs, clean: RayOutputs, progress: Array) -> Array:
            losses = objective(attacked.replace(rays=None), clean, progress)
            if getattr(losses, "shape", None) != (RAY_COUNT,):
                actual = getattr(losses, "shape", type(losses).__name__)
                raise ValueError(
                    f"it must return one number per ray, here ({RAY_COUNT},), not {actual}"
                )
            return losses.mean()

        compute_loss.__name__ = STORED_PROGRAM_NAME
        terms = ObjectiveTerms.split(objective)
        # With unused arguments dropped, the program would not show which ones are read.
        jit = partial(jax.jit, keep_unused=True)
        subject = "attack.objective(attacked, clean, progress) failed on this model."
        if terms.on_patches or terms.on_encodings:
            with report_user_code_errors(subject):
                traced = jit(partial(_compute_gradients, terms)).trace(
                    *_describe_inputs(terms, model, sources, threat)
                )
        else:
            outputs = render_example_rays.eval_shape(model, sources)
            with report_user_code_errors(subject):
                program = jit(jax.value_and_grad(compute_loss, allow_int=True))
                traced = program.trace(outputs, outputs, jnp.float32(0))
        return cls(objective, *describe_program(traced))


@partial(jax.jit, static_argnames="shape")
def render_example_rays(
    model: Model, sources: Views, shape: tuple[int, ...] = (RAY_COUNT,)
) -> RayOutputs:
    """Renders rays of that `shape`. Its `eval_shape` gives the structure of the model's outputs."""
    batch = OneView(sources.cameras[0]).make_batch(jnp.zeros((*shape, 2)))
    view = prepare_view(model, model.encode(sources), batch.camera)
    return render_chunk(model, view, batch).replace(rays=batch.rays)


def _describe_inputs(
    terms: ObjectiveTerms, model: Model, sources: Views, threat: Threat
) -> tuple[Any, ...]:
    perturbation = jax.eval_shape(threat.start, jax.random.key(0), sources)
    side = terms.patch_size or 1
    outputs = render_example_rays.eval_shape(model, sources, shape=(RAY_COUNT, side, side))
    encoding = jax.eval_shape(Model.encode, model, sources)
    return (outputs, encoding, perturbation), (outputs, encoding), jnp.float32(0)


def _compute_gradients(terms: ObjectiveTerms, attacked: Any, clean: Any, progress: Array) -> Any:
    def compute_loss(attacked: Any) -> Any:
        (outputs, encoding, perturbation), loss = attacked, jnp.zeros(())
        if terms.needs_render:
            loss += terms.compare_renders(outputs.replace(rays=None), clean[0], progress).mean()
        if terms.on_encodings:
            loss += terms.compare_encodings(encoding, clean[1], perturbation)
        return loss

    return jax.value_and_grad(compute_loss, allow_int=True)(attacked)
