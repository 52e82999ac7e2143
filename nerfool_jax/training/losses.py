"""The per-example training loss, standard or adversarial (paper, Eq. 7), and its gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax.attacks.objectives import ColorError
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.pgd import run_pgd
from nerfool_jax.attacks.problem import Problem
from nerfool_jax.attacks.threat_models import MAX_LEVEL, Threat
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import Encoding, Model, RayOutputs
from nerfool_jax.rendering.batches import RayBatch, prepare_view, render_chunk
from nerfool_jax.rendering.gradients import compute_mean_and_gradient
from nerfool_jax.runtime.sharding import AxisName, get_encoder_axis
from nerfool_jax.training.example_sampler import Example

# The inner maximization and the outer minimization both use the error against the ground truth.
# Against the clean render, as in Eq. 7, a model that renders a constant color would be optimal.
SQUARED_ERROR = ColorError(transparency=0.0)


class Adversary(struct.PyTreeNode):
    """The inner maximization of adversarial training: a threat model and PGD's settings."""

    threat: Threat
    recipe: Recipe


def compute_loss_and_gradient(
    axis_name: AxisName,
    model: Model,
    adversary: Adversary | None,
    example: Example,
    key: PRNGKeyArray,
) -> tuple[Float[Array, ""], Any]:
    """Returns this device's terms of the loss and of its gradient with respect to `model.params`.

    Args:
        axis_name: The mesh axes that shard the rays, or None. The caller sums the terms over them.
        model: The model being trained.
        adversary: Perturbs the source views first. None selects standard training.
        example: One example, without a batch axis.
        key: Seeds the attack, the sample jitter and dropout.
    """
    attack_key, render_key = jax.random.split(key)
    sources = Views(example.source_images / MAX_LEVEL, example.source_cameras)
    ray_count = len(example.pixels)
    ground_truth = RayOutputs(
        example.colors / MAX_LEVEL, jnp.zeros(ray_count), jnp.ones(ray_count, bool)
    )
    pixels, camera = jnp.asarray(example.pixels), example.target_camera
    batch = RayBatch(camera.rays(pixels), ground_truth, pixels, camera)
    encoder_inputs = color_inputs = sources
    if adversary:
        problem = Problem((model,), sources, adversary.threat, SQUARED_ERROR, batch)
        perturbation, _ = run_pgd(axis_name, problem, adversary.recipe, attack_key)
        encoder_inputs, color_inputs = adversary.threat.apply(perturbation, sources)

    def prepare_batch(params: Any) -> tuple[Model, Any]:
        current_model = model.replace(params=params)
        encoding = current_model.encode(encoder_inputs, get_encoder_axis(axis_name))
        encoding = encoding.replace(sources=color_inputs)
        view = prepare_view(current_model, encoding, camera, render_key)
        # The source views take no gradient, so the chunks close over them.
        return current_model, view.features if isinstance(view, Encoding) else view

    def compute_per_ray_loss(prepared: tuple[Model, Any], chunk: tuple[Any, Array]) -> Array:
        (current_model, view), (chunk_batch, ray_indices) = prepared, chunk
        ray_keys = jax.vmap(jax.random.fold_in, (None, 0))(render_key, ray_indices)
        view = view if model.renders_images else Encoding(view, color_inputs)
        outputs = render_chunk(current_model, view, chunk_batch, ray_keys)
        return SQUARED_ERROR(outputs, chunk_batch.expected)

    return compute_mean_and_gradient(
        axis_name,
        prepare_batch,
        compute_per_ray_loss,
        model.params,
        (batch.replace(camera=None), jnp.arange(ray_count)),
        model.ray_cost(sources),
    )
