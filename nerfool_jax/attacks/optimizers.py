"""The attack's optimizers: Adam, sign PGD, FGSM and random noise."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

from nerfool_jax.attacks.problem import Step, get_default_ray_count
from nerfool_jax.config import AttackConfig
from nerfool_jax.config.ineffective import STEP_FIELDS
from nerfool_jax.config.validated import ValidatedNode, declare_field, list_concrete_values
from nerfool_jax.errors import UserError


class Recipe(ValidatedNode):
    """The attack's optimizer: by default Adam (paper, Eq. 5) on a cosine schedule.

    Only a change of `rays`, `smoothing`, `jitter` or `transform` compiles again.

    Attributes:
        steps: Optimizer steps per restart.
        rays: Rays per step; 0 for one per 750 pixels, and at least 512 or 8 patches. For an
            image model, 0 is every pixel.
        step_size: Adam's initial learning rate.
        relative_step: Whether `step_size` is a multiple of the threat's radius, rather than in
            the perturbation's units, which for pixels are colors in [0, 1].
        final_step: The fraction of `step_size` that the cosine decay ends at.
        beta1: The decay of Adam's first moment.
        beta2: The decay of Adam's second moment.
        adam_epsilon: Added to Adam's denominator.
        restarts: Random restarts. The one with the highest objective on further rays is kept.
        start_scale: Multiplies the random start before it is projected.
        smoothing: The sigma, in pixels, by which the sampled colors' gradient is blurred.
        jitter: Whether the attacked pass randomizes its samples along each ray.
        transform: Replaces Adam with any Optax gradient transformation, as one would pass it to
            minimize. Its learning rate is in the perturbation's units.
    """

    steps: int = declare_field(AttackConfig, "steps")
    rays: int = declare_field(AttackConfig, "rays", static=True)
    step_size: float = declare_field(AttackConfig, "step_size")
    relative_step: bool = declare_field(AttackConfig, "relative_step")
    final_step: float = declare_field(AttackConfig, "final_step")
    beta1: float = declare_field(AttackConfig, "beta1")
    beta2: float = declare_field(AttackConfig, "beta2")
    adam_epsilon: float = declare_field(AttackConfig, "adam_epsilon")
    restarts: int = declare_field(AttackConfig, "restarts")
    start_scale: float = 1.0
    smoothing: float = declare_field(AttackConfig, "smoothing", static=True)
    jitter: bool = declare_field(AttackConfig, "jitter", static=True)
    transform: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.transform, optax.GradientTransformation | None):
            raise UserError(
                "Recipe's transform must be an Optax gradient transformation such as "
                f"optax.adam(0.01), not {self.transform!r:.40}."
            )
        for name, reason in self._find_ineffective_fields().items():
            default = getattr(Recipe, name)
            values = (
                [self.transform]
                if name == "transform"
                else list_concrete_values(getattr(self, name))
            )
            if any(value != default for value in values):
                raise UserError(
                    f"{type(self).__name__}'s {name} is set but has no effect: {reason}."
                )

    def _find_ineffective_fields(self) -> dict[str, str]:
        return dict.fromkeys(STEP_FIELDS if self.transform else (), "transform replaces Adam")

    @classmethod
    def sign_pgd(cls, steps: int, step_size: float) -> Recipe:
        """Returns Madry et al.'s PGD, with `step_size` as a multiple of the threat's radius."""
        # Adam without momentum steps along the gradient's sign.
        return cls(steps=steps, step_size=step_size, final_step=1.0, beta1=0.0, beta2=0.0)

    @classmethod
    def fgsm(cls) -> Recipe:
        """Returns FGSM: one step to the boundary of the budget, from a random start.

        At a zero perturbation the squared error has no gradient.
        """
        return cls.sign_pgd(steps=1, step_size=2.0)

    @classmethod
    def noise(cls) -> Recipe:
        """Returns the baseline of a random point on the boundary of the budget."""
        return cls(steps=0, start_scale=100.0)

    def get_ray_count(self, size: tuple[int, int]) -> int:
        """Returns `self.rays`, or if that is 0, a count that grows with the image `size`."""
        return self.rays or get_default_ray_count(size)

    def compute_direction(
        self, step: Step, perturbation: Any, progress: Array
    ) -> tuple[Array, Any]:
        """Returns the loss at `perturbation`, and the ascent direction for the optimizer."""
        return step.compute_loss_and_gradient(perturbation, progress, self.smoothing, self.jitter)

    def optimizer(self, radius: Float[Array, ""]) -> optax.GradientTransformation:
        """Returns a minimizer for a threat of that `radius`. The loop negates the gradient."""
        if self.transform:
            return self.transform
        get_step_size = partial(self._get_step_size, radius)
        return optax.adam(get_step_size, self.beta1, self.beta2, self.adam_epsilon)

    def is_converged(self, optimizer_state: optax.OptState) -> Array:
        """Returns whether the loop stops before `steps`."""
        return jnp.bool(False)

    def _get_step_size(self, radius: Array, step: Array | int) -> Array:
        # Optax's cosine schedule needs a static length, so each step count would compile again.
        remaining = (1 + jnp.cos(jnp.pi * jnp.minimum(step, self.steps) / self.steps)) / 2
        initial_step_size = self.step_size * jnp.where(self.relative_step, radius, 1)
        return initial_step_size * (self.final_step + (1 - self.final_step) * remaining)
