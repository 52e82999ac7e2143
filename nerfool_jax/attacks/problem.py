"""The attack's objective as a function of the perturbation, and its gradient."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.attacks.objective_terms import ObjectiveTerms
from nerfool_jax.attacks.objectives import Objective
from nerfool_jax.attacks.target_samplers import Target
from nerfool_jax.attacks.threat_models import Threat
from nerfool_jax.defenses.transformations import Defense
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import Encoding, Model
from nerfool_jax.rendering.batches import RayBatch, prepare_view, render_chunk
from nerfool_jax.rendering.gradients import compute_mean_and_gradient, compute_ray_mean
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import AxisName, get_encoder_axis, sum_over_devices

MIN_RAY_COUNT, PIXELS_PER_RAY, MIN_PATCH_COUNT = 512, 750, 8
LARGE_PATCH_AREA = 256  # In pixels.


class Problem(struct.PyTreeNode):
    """The parts of an attack other than its optimizer."""

    models: tuple[Model, ...]  # The victim, then the other members of an ensemble.
    sources: Views  # Clean.
    threat: Threat
    objective: Objective
    target: Target
    # One per model, for the clean pass. None are needed if the target supplies expected outputs.
    clean_encodings: tuple[Encoding, ...] = ()
    defense: Defense | None = None

    @property
    def terms(self) -> ObjectiveTerms:
        return ObjectiveTerms.split(self.objective)

    @property
    def has_image_model(self) -> bool:
        return any(model.renders_images for model in self.models)

    @property
    def needs_single_view(self) -> bool:
        """Whether all rays of a step must come from one camera."""
        return self.has_image_model or bool(self.terms.patch_size)


def get_default_ray_count(size: tuple[int, int]) -> int:
    """Returns a ray count that grows with the image's (height, width)."""
    return max(MIN_RAY_COUNT, size[0] * size[1] // PIXELS_PER_RAY)


@dataclass(frozen=True)
class Step:
    """The problem on one batch of rays and one sample of the defense's randomness (EOT).

    Under `shard_map`, a device encodes its shard, then renders its rays. Losses are evaluated at
    `progress=1`, so that those of different steps are comparable.
    """

    axis_name: AxisName
    problem: Problem
    batch: RayBatch
    key: PRNGKeyArray
    mask: Array | None = None  # If the batch is a whole image: the pixels that the loss covers.

    @classmethod
    def sample(
        cls, axis_name: AxisName, problem: Problem, key: PRNGKeyArray, ray_count: int
    ) -> Step:
        """Draws `ray_count` rays from the problem's target.

        A `ray_count` of 0 selects a default, which for image models is the whole image.
        """
        step = partial(cls, axis_name, problem, key=jax.random.fold_in(key, 2**31))
        target, side = problem.target, problem.terms.patch_size
        default_count = get_default_ray_count(problem.sources.cameras.size)
        count = ray_count or max(default_count, MIN_PATCH_COUNT * side**2)
        if not problem.needs_single_view:
            return step(target.sample(key, count))
        if isinstance(target, RayBatch) and (not side or target.rays.origins.ndim == 4):
            return step(target)
        if not hasattr(target, "sample_view"):
            raise UserError(
                f"{type(target).__name__} has no sample_view, which an image model or an objective "
                "on patches needs. Use a camera or BetweenViews as the target."
            )
        view_key, pixel_key = jax.random.split(key)
        view = target.sample_view(view_key)
        if not ray_count and all(model.renders_images for model in problem.models):
            return step(view.make_batch(view.camera.pixels()[None]), mask=view.get_mask()[None])
        if side:
            return step(view.sample_patches(pixel_key, -(-count // side**2), side))
        return step(view.sample(pixel_key, count))

    def compute_loss(self, perturbation: Any) -> Float[Array, ""]:
        """Returns the mean of the objective over the batch."""
        compute_losses = partial(
            self._compute_losses, self._prepare_clean(), self._prepare(perturbation), progress=1.0
        )
        mean = compute_ray_mean(self.axis_name, compute_losses, *self._get_batch_and_cost())
        return sum_over_devices(mean, self.axis_name)

    def compute_loss_and_gradient(
        self, perturbation: Any, progress: ArrayLike, smoothing: float = 0.0, jitter: bool = False
    ) -> tuple[Array, Any]:
        """Returns the loss, and its gradient with respect to `perturbation`.

        Args:
            perturbation: Any pytree that the threat model accepts.
            progress: The fraction of the attack's steps that are done.
            smoothing: The sigma, in pixels, by which the sampled colors' gradient is blurred.
            jitter: Whether the attacked pass randomizes its samples along each ray.
        """
        prepare = partial(self._prepare, smoothing=smoothing, jitter=jitter)
        with ops.use_gradient_precision():  # So that both passes share one trace of the network.
            clean = self._prepare_clean()
        compute_losses = partial(self._compute_losses, clean, progress=progress, jitter=jitter)
        local_terms = compute_mean_and_gradient(
            self.axis_name, prepare, compute_losses, perturbation, *self._get_batch_and_cost()
        )
        return sum_over_devices(local_terms, self.axis_name)

    def _get_batch_and_cost(self) -> tuple[RayBatch, float]:
        """Returns the arrays to chunk, and the memory cost of one entry of their leading axis."""
        problem, entry_size = self.problem, math.prod(self.batch.rays.origins.shape[1:-1])
        ray_cost = sum(model.ray_cost(problem.sources) for model in problem.models)
        cost = entry_size * ray_cost
        if entry_size >= LARGE_PATCH_AREA:
            # `render_chunk` bounds their memory itself, and a loss network is faster on a batch.
            cost = min(cost, get_profile().gradient_chunk_size / MIN_PATCH_COUNT)
        return self.batch.replace(camera=None), cost

    def _prepare_clean(self) -> list[Any]:
        problem = self.problem
        if self.batch.expected or not problem.terms.needs_render:
            return []
        pairs = zip(problem.models, problem.clean_encodings, strict=True)
        return [prepare_view(model, encoding, self.batch.camera) for model, encoding in pairs]

    def _prepare(
        self, perturbation: Any, smoothing: float = 0.0, jitter: bool = False
    ) -> tuple[list[Any], Array | None]:
        """Returns what all chunks share: `prepare_view`'s results, and the loss on encodings."""
        problem, encodings = self.problem, self._encode(perturbation, smoothing)
        views, encoding_loss = [], None
        if problem.terms.on_encodings:
            pairs = zip(encodings, problem.clean_encodings, strict=True)
            losses = [problem.terms.compare_encodings(*pair, perturbation) for pair in pairs]
            encoding_loss = jnp.stack(losses).mean()
        if problem.terms.needs_render:
            key = self.key if jitter else None
            views = [
                prepare_view(model.disable_dropout(), encoding, self.batch.camera, key)
                for model, encoding in zip(problem.models, encodings, strict=True)
            ]
        return views, encoding_loss

    def _encode(self, perturbation: Any, smoothing: float) -> list[Encoding]:
        problem, encoder_axis = self.problem, get_encoder_axis(self.axis_name)
        encoder_inputs, color_inputs = problem.threat.apply(perturbation, problem.sources)
        if defense := problem.defense:
            encoder_inputs, color_inputs = (
                views.replace(images=defense.imitate(views.images, self.key))
                for views in (encoder_inputs, color_inputs)
            )
        if smoothing:
            images = _blur_gradient(color_inputs.images, smoothing)
            color_inputs = color_inputs.replace(images=images)
        return [
            model.encode(encoder_inputs, encoder_axis).replace(sources=color_inputs)
            for model in problem.models
        ]

    def _compute_losses(
        self,
        clean_views: list[Any],
        prepared: tuple[list[Any], Array | None],
        chunk: RayBatch,
        progress: ArrayLike,
        jitter: bool = False,
    ) -> Array:
        """Has the objective's value at `progress=1`, and its gradient at `progress`."""
        problem, (views, encoding_loss), losses, key = self.problem, prepared, [], None
        if jitter:  # A chunk has no index, so its first ray distinguishes it.
            direction = jax.lax.stop_gradient(chunk.rays.directions[0])
            key = jax.random.fold_in(self.key, direction.view(jnp.uint32).sum())
        for index, (model, view) in enumerate(zip(problem.models, views, strict=False)):
            clean = chunk.expected or render_chunk(model, clean_views[index], chunk)
            attacked = render_chunk(model.disable_dropout() if jitter else model, view, chunk, key)
            if self.mask is not None:
                attacked = attacked.replace(
                    rgb=jnp.where(self.mask[..., None], attacked.rgb, clean.rgb),
                    depth=jnp.where(self.mask, attacked.depth, clean.depth),
                    valid=attacked.valid & self.mask,
                )
            outputs = attacked, clean.replace(rays=chunk.rays)
            current, final = (problem.terms.compare_renders(*outputs, x) for x in (progress, 1.0))
            losses.append(jax.lax.stop_gradient(final) + (current - jax.lax.stop_gradient(current)))
        total = jnp.stack(losses).mean(axis=0) if losses else jnp.zeros(len(chunk.rays.origins))
        return total if encoding_loss is None else total + encoding_loss


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _blur_gradient(images: Array, sigma: float) -> Array:
    """The identity, with a blurred gradient.

    A step's rays sample the colors of few pixels, and their neighbors would have similar
    gradients. The encoder's gradient reaches every pixel, so it is not blurred.
    """
    return images


_blur_gradient.defvjp(
    lambda images, _: (images, None),
    lambda sigma, _, gradient: (ops.gaussian_blur(gradient, sigma),),
)
