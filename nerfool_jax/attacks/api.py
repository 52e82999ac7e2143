"""`run_attack`, which the commands and users' programs both call."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax.attacks.compatibility import check_compatibility
from nerfool_jax.attacks.objective_terms import ObjectiveTerms
from nerfool_jax.attacks.objectives import ColorError, Objective
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.pgd import lower_pgd, optimize_perturbation
from nerfool_jax.attacks.problem import Problem
from nerfool_jax.attacks.target_samplers import OneView, Target
from nerfool_jax.attacks.threat_models import LInfinity, Threat
from nerfool_jax.defenses.transformations import Defense
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.models.protocol import Encoding, Model
from nerfool_jax.notebook import encode_png, summarize_fields
from nerfool_jax.rendering.api import encode, render_view
from nerfool_jax.rendering.ray_renderer import ProgressCallback
from nerfool_jax.runtime.sharding import is_traced


class AttackResult(struct.PyTreeNode):
    """What `run_attack` returns.

    Attributes:
        perturbation: In the threat model's form: (views, height, width, 3) in [-1, 1] for pixels.
        sources: The adversarial source views.
        encoding: What the victim renders from; pass it to `render_view`.
        losses: (steps,) The objective before each step, on that step's rays, at `progress=1`.
            After convergence, the last one is repeated.
    """

    perturbation: Any
    sources: Views
    encoding: Encoding | None
    losses: Float[Array, " steps"]

    __repr__ = summarize_fields

    def _repr_png_(self) -> bytes | None:
        """The adversarial images, above their amplified perturbations if those are pixels."""
        rows = [self.sources.images]
        if getattr(self.perturbation, "shape", None) == self.sources.images.shape:
            rows.append(0.5 + self.perturbation / (2 * np.abs(self.perturbation).max() or 1))
        return encode_png(rows)


def run_attack(
    model: Model,
    sources: Views | Encoding,
    target: Camera | Target,
    key: PRNGKeyArray,
    *,
    threat: Threat = LInfinity(),
    objective: Objective = ColorError(),
    recipe: Recipe = Recipe(),
    ensemble: Sequence[Model] = (),
    defense: Defense | None = None,
    progress: ProgressCallback | None = None,
    encode_result: bool = True,
) -> AttackResult:
    """Finds the perturbation of the source views that maximizes the objective on the target.

    Called directly, it uses all local devices and raises `UserError` on a non-finite loss. Under
    `jit` or `vmap` it is one pure loop, and such a loss makes the perturbation NaN. Under `grad`
    the perturbation is a constant, as adversarial training needs.

    Args:
        model: The victim.
        sources: The clean source views, or their encoding.
        target: The camera whose view is attacked, or any sampler of rays.
        key: Seeds the random start and each step's rays.
        threat: The threat model: the set of allowed perturbations.
        objective: The loss whose mean over rays or patches is maximized.
        recipe: The optimizer and the number of steps.
        ensemble: More victims. The objective is then the mean over all models.
        defense: The victim's input transformation. The attack adapts to it, and the result's
            `encoding` includes it.
        progress: Called between segments of steps with (steps done, total steps).
        encode_result: If False, the result's `encoding` is None, which saves an encoder pass.
    """
    problem = _make_problem(model, sources, target, threat, objective, ensemble, defense)
    perturbation, losses = optimize_perturbation(problem, recipe, key, progress)
    encoder_inputs, color_inputs = threat.apply(perturbation, problem.sources)
    encoding = None
    if encode_result:
        encoding = encode_defended_views(model, encoder_inputs, color_inputs, defense, key)
    return AttackResult(perturbation, encoder_inputs, encoding, losses)


def lower_attack(
    model: Model,
    sources: Views | Encoding,
    target: Camera | Target,
    *,
    recipe: Recipe,
    **parts: Any,
) -> Iterator[jax.stages.Lowered]:
    """Yields the programs that `run_attack` calls with these arguments, to compile them early."""
    return lower_pgd(_make_problem(model, sources, target, **parts), recipe)


def encode_defended_views(
    model: Model,
    encoder_inputs: Views,
    color_inputs: Views,
    defense: Defense | None,
    key: PRNGKeyArray,
) -> Encoding:
    """Returns the victim's encoding of the two results of `Threat.apply`, after its `defense`."""
    if defense:
        encoder_inputs, color_inputs = (
            views.replace(images=defense(views.images, key))
            for views in (encoder_inputs, color_inputs)
        )
    return encode(model, encoder_inputs).replace(sources=color_inputs)


def _make_problem(
    model: Model,
    sources: Views | Encoding,
    target: Camera | Target,
    threat: Threat = LInfinity(),
    objective: Objective = ColorError(),
    ensemble: Sequence[Model] = (),
    defense: Defense | None = None,
) -> Problem:
    views = sources.sources if isinstance(sources, Encoding) else sources
    sampler: Any = OneView(target) if isinstance(target, Camera) else target
    clean_encodings: tuple[Encoding, ...] = ()
    terms = ObjectiveTerms.split(objective)
    if not is_traced(views):
        check_compatibility((model, *ensemble), views, threat, objective)
    # Otherwise every step would render the same clean image. Ensemble members have one each.
    is_fixed_image = model.renders_images and isinstance(sampler, OneView) and not ensemble
    if is_fixed_image and terms.needs_render and sampler.clean_render is None:
        sampler = sampler.replace(clean_render=render_view(model, sources, sampler.camera))
    batch = jax.eval_shape(lambda: sampler.sample(jax.random.key(0), 8))
    if batch.expected is None or terms.on_encodings:
        encoding = sources if isinstance(sources, Encoding) else encode(model, views)
        clean_encodings = encoding, *(encode(member, views) for member in ensemble)
    return Problem((model, *ensemble), views, threat, objective, sampler, clean_encodings, defense)
