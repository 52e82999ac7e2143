"""Downscaling and upscaling, which removes the high frequencies of a perturbation."""

import jax
from jaxtyping import PRNGKeyArray

from nerfool_jax.config import DefenseConfig
from nerfool_jax.config.validated import declare_field
from nerfool_jax.defenses.transformations import Defense, Images


class Resize(Defense):
    """Reduces the images to `scale` times their size and enlarges them again, bicubically."""

    scale: float = declare_field(DefenseConfig, "resize", static=True, required=True)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        view_count, *sides, _ = images.shape
        shape = view_count, *(max(1, round(side * self.scale)) for side in sides), 3
        reduced = jax.image.resize(images, shape, "cubic").clip(0, 1)
        return jax.image.resize(reduced, images.shape, "cubic").clip(0, 1)
