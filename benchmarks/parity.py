"""Compares color, depth and the image gradient with the reference's, on every `stride`-th pixel.

With --attacked, the reference instead renders from that attack's adversarial images.
"""

from pathlib import Path

import jax
import numpy as np
import torch

import nerfool_jax as nj
from benchmarks.arguments import make_parser, parse_arguments
from benchmarks.reference import load_reference
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.metrics.image import crop_margins
from nerfool_jax.runs.result_store import ResultStore


def compare_outputs(reference, inputs, target, stride, gradient):
    """Prints the color PSNR, the relative depth error and, if `gradient`, the gradient cosine."""
    sources, camera = inputs.scene.views(inputs.sources[target]), inputs.scene.camera(target)

    def compute_loss(images, model):
        pixels = camera.pixels()[::stride, ::stride]
        render = nj.render_view(model, sources.replace(images=images), camera, pixels)
        return (render.rgb**2).mean(), render

    expected = reference.outputs(stride, gradient)
    if gradient:
        compute_gradient = jax.jit(jax.grad(compute_loss, has_aux=True))
        image_gradient, render = compute_gradient(sources.images, inputs.model)
        actual_gradient = np.array(image_gradient, float).ravel()
        expected_gradient = np.array(expected["gradient"], float).ravel()
        norms = np.linalg.norm(actual_gradient) * np.linalg.norm(expected_gradient)
        print(f"gradient cosine {actual_gradient @ expected_gradient / norms:.6f}")
    else:
        _, render = compute_loss(sources.images, inputs.model)
    print(f"color {-10 * np.log10(np.mean((render.rgb - expected['rgb']) ** 2)):.1f} dB")
    print(
        f"depth {np.mean(np.abs(render.depth - expected['depth'])) / expected['depth'].mean():.1e}"
    )


def replay_attack(reference, inputs, target, config, store):
    """Prints the attacked PSNR in `store`, and that of the reference on the same images."""
    record, stride = store.read_view(target), config.stride
    adversarial_images = store.read_adversarial_views(target).images
    max_delta = np.abs(adversarial_images - np.round(reference.images.cpu().numpy() * 255)).max()
    reference.images = torch.tensor(adversarial_images / np.float32(255)).to(reference.images)
    images = (
        reference.outputs(stride, gradient=False)["rgb"],
        inputs.scene.image(target)[::stride, ::stride],
    )
    psnr = nj.psnr(*(crop_margins(image, config.crop) for image in images))
    print(f"largest perturbation {max_delta:g}/255")
    print(f"attacked PSNR: reported {record['attacked']['psnr']:.3f}, reference {psnr:.3f}")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--gradient", action="store_true", help="needs a stride of 16 or more")
    parser.add_argument(
        "--attacked", type=Path, help="the output_dir of an attack with this config"
    )
    arguments, config = parse_arguments(parser)
    nj.configure()
    reference = load_reference(arguments.model, arguments.checkout, config)
    inputs = load_inputs(config)
    (target,) = config.scene.targets
    if arguments.attacked:
        replay_attack(reference, inputs, target, config, ResultStore(arguments.attacked))
    else:
        compare_outputs(reference, inputs, target, config.stride, arguments.gradient)


if __name__ == "__main__":
    main()
