"""Renders with the density of one encoding and the colors of another (paper, 4.3)."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import PRNGKeyArray

from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Rays, Views
from nerfool_jax.models.protocol import Encoding, Model, RayOutputs


def mix(model: Model, *, density: Encoding, color: Encoding) -> tuple[Model, Encoding]:
    """Returns a model and an encoding for `render_view` that combine two encodings.

    Args:
        model: A model whose network has `sample_colors`.
        density: The encoding that determines the densities and the sample depths.
        color: The encoding that determines the sample colors.
    """
    check_has_density(model)
    return model.replace(network=_MixedNetwork(model.network)), Encoding(
        (density, color), color.sources
    )


def check_has_density(model: Model) -> None:
    """Raises `UserError` unless `model` predicts density and color separately."""
    if not hasattr(model.network, "sample_colors"):
        raise UserError(
            f"{type(model.network).__name__} gives no density output, so density and color "
            "cannot be perturbed separately. Set attack.components=False."
        )


@dataclass(frozen=True)
class _MixedNetwork:
    network: Any

    @property
    def ray_cost(self) -> float:
        return getattr(self.network, "ray_cost", 1)

    def encode(self, params: Any, sources: Views) -> Any:
        return (Model(self.network, params).encode(sources),) * 2

    def render_rays(
        self, params: Any, encoding: Encoding, rays: Rays, key: PRNGKeyArray | None
    ) -> RayOutputs:
        density, color = encoding.features
        outputs = self.network.render_rays(params, density, rays, key)
        samples = outputs.samples
        color_delta = self.network.sample_colors(params, color, rays, samples.depths) - samples.rgb
        # Adding a difference preserves the model's background color.
        return outputs.replace(
            rgb=outputs.rgb + (samples.shares[..., None] * color_delta).sum(axis=1)
        )
