"""Attacks the PyTorch MVSNeRF through `wrap_torch_model`, beside the JAX port.

    python -m benchmarks.torch_bridge mvsnerf llff_mvsnerf --config.scene.size=32,64 ...

The first argument is a checkout. The flags must select one target view and PyTorch weights.
"""

import math
import sys
from pathlib import Path

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.cases import load_config_from_flags
from benchmarks.reference import load_reference
from nerfool_jax.builders.inputs import load_inputs


def main(checkout, *flags):
    nj.configure()
    config = load_config_from_flags(list(flags))
    inputs, (target,) = load_inputs(config), config.scene.targets
    sources, camera = inputs.scene.views(inputs.sources[target]), inputs.scene.camera(target)
    reference = load_reference("mvsnerf", Path(checkout), config)

    def render(images, *_):  # The checkout's loader has read the same cameras.
        return reference.render(images, reference.encode(images), reference.get_rays(1), 1024)

    def compute_mean_square(images, model):
        return (nj.render_view(model, sources.replace(images=images), camera).rgb ** 2).mean()

    recipe, gradients = nj.Recipe(steps=config.attack.steps, rays=math.prod(camera.size)), []
    for name, model in (("port", inputs.model), ("wrapped", nj.wrap_torch_model(render))):
        gradient = np.ravel(jax.jit(jax.grad(compute_mean_square))(sources.images, model))
        gradients.append(gradient / np.linalg.norm(gradient))
        clean = nj.render_view(model, sources, camera)
        attack = nj.run_attack(
            model, sources, nj.OneView(camera, clean_render=clean), jax.random.key(config.seed),
            objective=nj.ColorError(transparency=0.0), recipe=recipe,
        )  # fmt: skip
        renders = clean, nj.render_view(model, attack.encoding, camera)
        print(name, *(f"{nj.psnr(x.rgb, inputs.scene.image(target)):.2f} dB" for x in renders))
    print(f"Gradient cosine similarity: {np.dot(*gradients):.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
