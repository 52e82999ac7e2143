"""A config with a trainable model that compiles in a second or two."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

import nerfool_jax as nj
from examples.own_model import Stereo
from nerfool_jax.config import defaults


@dataclass(frozen=True)
class ToyTrainableModel(Stereo):
    """Stereo on a learned color mixing matrix, with a learned gain that starts too low."""

    encodes_views_separately: ClassVar[bool] = True
    takes_key_per_ray: ClassVar[bool] = True

    samples: int = 8

    def encode(self, params, sources):
        return jnp.tanh(sources.images @ params["encoder"]["mix"])

    def render_rays(self, params, encoding, rays, key):
        outputs = super().render_rays({"sharpness": 200}, encoding, rays, key)
        return outputs.replace(rgb=outputs.rgb * params["gain"])


def load(weights=""):
    """Returns the model with the parameters in the directory `weights`, or the initial ones."""
    initial_params = {"encoder": {"mix": jnp.eye(3) + 0.1}, "gain": jnp.full(3, 0.7)}
    return nj.Model(ToyTrainableModel(), nj.load_params(weights) if weights else initial_params)


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "generated/1"
    config.scene.factor = 16
    config.model.loader = load
    config.attack.steps = 2
    config.train.steps = 6
    config.train.rays = 32
    config.train.crop = (32, 40)
    config.train.flip = True
    config.train.learning_rate = 0.02
    config.train.encoder_learning_rate = 0.01
    config.train.validate_every = 0
    return config
