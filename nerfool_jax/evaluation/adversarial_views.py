"""An attack's result in the form that is stored and scored: 8-bit images, and what they omit."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, UInt8

from nerfool_jax.attacks.api import AttackResult
from nerfool_jax.attacks.threat_models import MAX_LEVEL, ROUNDING_TOLERANCE, Threat, quantize_views
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.quantization import to_uint8


@dataclass(frozen=True)
class AdversarialViews:
    sources: tuple[int, ...]  # View indices, in the order in which the model takes them.
    images: UInt8[np.ndarray, "views height width 3"]
    unrounded: Float[np.ndarray, "views height width 3"] | None = None  # If `images` differ.
    camera_to_world: Float[np.ndarray, "views 4 4"] | None = None  # If the poses were perturbed.

    @classmethod
    def from_result(
        cls, result: AttackResult, threat: Threat, clean: Views, indices: tuple[int, ...]
    ) -> AdversarialViews:
        """Converts the result of attacking the `clean` views `indices`, under any threat model."""
        exact = jax.device_get(result.sources)
        images, unrounded = to_uint8(exact.images), None
        if np.abs(exact.images * MAX_LEVEL - images).max() > ROUNDING_TOLERANCE:
            images = to_uint8(quantize_views(threat, result.perturbation, clean).images)
            unrounded = exact.images
        poses = exact.cameras.camera_to_world
        has_moved = not np.array_equal(poses, clean.cameras.camera_to_world)
        return cls(indices, images, unrounded, poses if has_moved else None)

    def apply(self, clean: Views, surface: str) -> tuple[Views, Views]:
        """Returns the encoder's inputs and the views that colors are sampled from."""
        if self.camera_to_world is not None:
            cameras = clean.cameras.replace(camera_to_world=self.camera_to_world)
            clean = clean.replace(cameras=cameras)
        perturbed = clean.replace(images=self.images / np.float32(MAX_LEVEL))
        if surface == "images":
            return jax.device_put((perturbed, perturbed))
        if self.unrounded is not None:
            perturbed = perturbed.replace(images=self.unrounded)
        return jax.device_put((perturbed, clean))
