"""Threat models: the sets of perturbations that the attacker may choose from."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from nerfool_jax.config import AttackConfig
from nerfool_jax.config.rules import check_quantized_budget
from nerfool_jax.config.validated import ValidatedNode, declare_field, list_concrete_values
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Views

MAX_LEVEL = 255
ROUNDING_TOLERANCE = 1e-3  # In levels. It exceeds float32's error in a round trip from 8 bits.
BISECTION_COUNT = 20

ImagePerturbation = Float[Array, "views height width 3"]
PoseDelta = Float[Array, "views 2 3"]


class Threat(Protocol):
    """A set of allowed perturbations, each a pytree of arrays. The threat is a pytree too."""

    @property
    def radius(self) -> Any:
        """The size of the budget, in the perturbation's units."""

    def start(self, key: PRNGKeyArray, sources: Views) -> Any:
        """Returns a random perturbation."""

    def project(self, perturbation: Any, sources: Views) -> Any:
        """Returns the nearest allowed perturbation."""

    def apply(self, perturbation: Any, sources: Views) -> tuple[Views, Views]:
        """Returns the encoder's inputs and the views to sample colors from. Differentiable."""

    def finish(self, perturbation: Any, sources: Views) -> Any:
        """Returns the perturbation as the victim receives it, after any quantization."""


class _PixelThreat(ValidatedNode):
    """Colors move by `epsilon` levels of 255 in some norm, and stay within [0, 1].

    On the "images" surface the victim receives 8-bit files, and all that reads them is affected.
    The "features" surface is the paper's: only the encoder is affected, and nothing is rounded.
    """

    epsilon: float = declare_field(AttackConfig, "epsilon")
    surface: Literal["images", "features"] = declare_field(AttackConfig, "surface", static=True)
    norm: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        for epsilon in list_concrete_values(self.epsilon) if self.surface == "images" else ():
            check_quantized_budget(f"{type(self).__name__}'s epsilon", epsilon, self.norm)

    @property
    def radius(self) -> Float[Array, ""]:
        return jnp.asarray(self.epsilon / MAX_LEVEL)

    def start(self, key: PRNGKeyArray, sources: Views) -> ImagePerturbation:
        return self.radius * jax.random.uniform(key, sources.images.shape, minval=-1, maxval=1)

    def apply(self, perturbation: ImagePerturbation, sources: Views) -> tuple[Views, Views]:
        perturbed = sources.replace(images=sources.images + perturbation)
        return perturbed, perturbed if self.surface == "images" else sources

    def finish(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        if self.surface == "features":
            return perturbation
        return self.quantize(perturbation, sources) / MAX_LEVEL - sources.images

    @abstractmethod
    def quantize(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        """Returns the perturbed images in whole levels from 0 to 255, within the budget."""


class LInfinity(_PixelThreat):
    """The L-infinity threat model: each color of each pixel may change by `epsilon` levels.

    Attributes:
        epsilon: The budget, in levels of 255.
        surface: "images" perturbs the 8-bit files, and "features" only the encoder's input.
    """

    norm = "linf"

    @property
    def radius(self) -> Float[Array, ""]:
        # No fraction of a level survives in an 8-bit file.
        levels = jnp.floor(self.epsilon) if self.surface == "images" else self.epsilon
        return jnp.asarray(levels / MAX_LEVEL)

    def project(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        return _clip_to_color_range(perturbation.clip(-self.radius, self.radius), sources)

    def quantize(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        clean, budget = sources.images * MAX_LEVEL, jnp.floor(self.epsilon) + ROUNDING_TOLERANCE
        levels = jnp.round(clean + perturbation * MAX_LEVEL)
        return levels.clip(jnp.ceil(clean - budget), jnp.floor(clean + budget))


class L2(_PixelThreat):
    """The L2 threat model: each image may change by `epsilon` levels in root mean square.

    Attributes:
        epsilon: The budget, in levels of 255, at any resolution.
        surface: "images" perturbs the 8-bit files, and "features" only the encoder's input.
    """

    norm = "l2"

    def project(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        """By the KKT conditions, the nearest point of both ball and box is a clipped multiple."""
        return _bisect_l2_scale(
            lambda scale: _clip_to_color_range(scale * perturbation, sources), self.radius
        )

    def quantize(self, perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
        clean = sources.images * MAX_LEVEL
        change = _bisect_l2_scale(
            lambda scale: jnp.round(clean + scale * perturbation * MAX_LEVEL) - clean, self.epsilon
        )
        return jnp.round(clean + change)


class Poses(ValidatedNode):
    """The pose threat model: the images are unchanged, and their cameras are perturbed.

    Each camera may rotate by `rotation` degrees about any axis, and move by `translation` times its
    near depth. The perturbation holds the two as vectors in the unit ball.
    """

    rotation: float = declare_field(AttackConfig, "rotation")
    translation: float = declare_field(AttackConfig, "translation")

    @property
    def radius(self) -> float:
        return 0.5  # A step changes all three coordinates by this much.

    def start(self, key: PRNGKeyArray, sources: Views) -> PoseDelta:
        return jax.random.ball(key, 3, shape=(len(sources.images), 2))

    def project(self, perturbation: PoseDelta, sources: Views) -> PoseDelta:
        return perturbation / jnp.linalg.norm(perturbation, axis=-1, keepdims=True).clip(1)

    def apply(self, perturbation: PoseDelta, sources: Views) -> tuple[Views, Views]:
        perturbed = sources.replace(
            cameras=jax.vmap(self._move_camera)(perturbation, sources.cameras)
        )
        return perturbed, perturbed

    def finish(self, perturbation: PoseDelta, sources: Views) -> PoseDelta:
        return perturbation

    def _move_camera(self, delta: Float[Array, "2 3"], camera: Camera) -> Camera:
        # Rodrigues' formula in terms of axis * tan(angle / 2), which has a gradient at zero.
        tangent = delta[0] * jnp.tan(jnp.radians(self.rotation) / 2)
        axes = camera.camera_to_world[:3, :3].T
        cross_product = jnp.cross(tangent, axes)
        axes += 2 * (cross_product + jnp.cross(tangent, cross_product)) / (1 + (tangent**2).sum())
        position = camera.position + delta[1] * self.translation * camera.depth_range[0]
        pose = camera.camera_to_world.at[:3].set(jnp.column_stack([axes.T, position]))
        return camera.replace(camera_to_world=pose)


class Masked(ValidatedNode):
    """Another threat model, restricted to some views or pixels, as for an adversarial patch.

    Attributes:
        threat: The threat model to restrict.
        mask: Booleans of shape (views,) or (views, height, width). An axis of size 1 broadcasts.
    """

    threat: Threat
    mask: Bool[ArrayLike, "..."]

    def __post_init__(self) -> None:
        if isinstance(self.mask, jax.core.Tracer):
            return
        if np.ndim(self.mask) not in (1, 3) or not np.isin(self.mask, (0, 1)).all():
            raise UserError(
                f"Masked's mask has shape {np.shape(self.mask)}, but must hold booleans of shape "
                "(views,) or (views, height, width)."
            )
        if not np.any(self.mask):
            raise UserError("Masked's mask selects no view or pixel.")

    @property
    def radius(self) -> Any:
        return self.threat.radius

    def start(self, key: PRNGKeyArray, sources: Views) -> Array:
        return self._apply_mask(self.threat.start(key, sources))

    def project(self, perturbation: Array, sources: Views) -> Array:
        return self.threat.project(self._apply_mask(perturbation), sources)

    def apply(self, perturbation: Array, sources: Views) -> tuple[Views, Views]:
        return self.threat.apply(perturbation, sources)

    def finish(self, perturbation: Array, sources: Views) -> Array:
        return self._apply_mask(self.threat.finish(perturbation, sources))

    def _apply_mask(self, perturbation: Any) -> Any:
        def mask_array(array: Array) -> Array:
            shape = jnp.shape(self.mask)
            pairs = zip(shape, array.shape, strict=False)
            if len(shape) > array.ndim or any(m not in (1, n) for m, n in pairs):
                raise UserError(
                    f"The mask has shape {shape}, which does not match the leading axes of the "
                    f"perturbation, {array.shape}."
                )
            return jnp.where(jnp.expand_dims(self.mask, range(len(shape), array.ndim)), array, 0)

        return jax.tree.map(mask_array, perturbation)


def quantize_views(threat: Threat, perturbation: Any, sources: Views) -> Views:
    """Returns the perturbed views in 8 bits, within the budget even where `threat` never rounds."""

    def is_pixel_threat(node: Any) -> bool:
        return isinstance(node, _PixelThreat)

    def require_rounding(node: Any) -> Any:
        # Not `replace`, which would refuse a budget that is valid only without rounding.
        if is_pixel_threat(node):
            node = copy.copy(node)
            object.__setattr__(node, "surface", "images")
        return node

    threat = jax.tree.map(require_rounding, threat, is_leaf=is_pixel_threat)
    return threat.apply(threat.finish(perturbation, sources), sources)[0]


def _clip_to_color_range(perturbation: ImagePerturbation, sources: Views) -> ImagePerturbation:
    return perturbation.clip(-sources.images, 1 - sources.images)


def _bisect_l2_scale(
    change: Callable[[Array], ImagePerturbation], budget: ArrayLike
) -> ImagePerturbation:
    """Returns `change` at each view's largest scale in [0, 1] whose RMS is within `budget`."""

    def bisect(index: Array, scale: Array) -> Array:
        candidate = (scale + 0.5**index).clip(max=1)
        # Row by row: one long float32 sum would lose digits.
        mean_square = (
            (change(candidate) ** 2).mean(axis=(2, 3), keepdims=True).mean(axis=1, keepdims=True)
        )
        return jnp.where(jnp.sqrt(mean_square) <= budget * (1 - 1e-5), candidate, scale)

    view_count = jax.eval_shape(change, 1.0).shape[0]
    return change(jax.lax.fori_loop(0, BISECTION_COUNT, bisect, jnp.zeros((view_count, 1, 1, 1))))
