"""Renders an image model's pixels, by sampling them from the whole image."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.models.protocol import Encoding, Model, Rendering
from nerfool_jax.runtime.compilation import Program


def render_image_pixels(
    model: Model, encoding: Encoding, camera: Camera, pixels: Float[Array, "*pixels 2"]
) -> Rendering:
    """Interpolates the image bilinearly at (x, y) `pixels`, which are clipped to it."""
    image = model.render_image(encoding, camera)
    x, y = jnp.unstack(jnp.clip(pixels, 0, np.array(camera.size[::-1]) - 1)[None], axis=-1)
    rgb, depth = (ops.interpolate(m[None], [y, x])[0] for m in (image.rgb, image.depth[..., None]))
    return Rendering(rgb, depth[..., 0])


run_image_program = Program(render_image_pixels)
