"""A config with a trainable model that has a density, and compiles in a second or two."""

from dataclasses import dataclass

import jax.numpy as jnp

import nerfool_jax as nj
from nerfool_jax.geometry.ray_sampling import sample_inverse_depth
from nerfool_jax.geometry.volume_rendering import composite
from nerfool_jax.models.epipolar import observe
from tests.helpers import toy_trainable_model


@dataclass(frozen=True)
class ToyDensityModel:
    """Density is high where the source features agree. Colors are sampled from the source images.

    The background is gray.
    """

    def encode(self, params, sources):
        return sources.images @ params["encoder"]["mix"]

    def render_rays(self, params, encoding, rays, key):
        depths = sample_inverse_depth(rays.depth_range, 8, key)
        features = observe(encoding.sources, encoding.features, rays, depths).features
        optical_depth = 2 * jnp.exp(-300 * features.var(axis=0).mean(axis=-1))
        colors = self.sample_colors(params, encoding, rays, depths)
        rgb, depth, sample_weights = composite(optical_depth, colors, depths)
        rgb += 0.5 * (1 - sample_weights.sum(axis=1, keepdims=True))
        samples = nj.Samples(depths, sample_weights, colors)
        return nj.RayOutputs(rgb, depth, depth >= 0, optical_depth.sum(axis=1), samples=samples)

    def sample_colors(self, params, encoding, rays, depths):
        observed = observe(encoding.sources, encoding.features, rays, depths)
        return observed.rgb.mean(axis=0) * params["gain"]


def load(weights=""):
    """Returns the model with the parameters saved in the directory `weights`, or initial ones."""
    initial_params = {"encoder": {"mix": jnp.eye(3)}, "gain": jnp.ones(3)}
    return nj.Model(ToyDensityModel(), nj.load_params(weights) if weights else initial_params)


def get_config(variant=""):
    config = toy_trainable_model.get_config(variant)
    config.model.loader = load
    config.attack.steps = 20
    config.attack.rays = 128
    return config
