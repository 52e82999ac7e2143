"""Compares MVSGaussian with its PyTorch network, in accuracy or in speed.

    python -m benchmarks.splatting parity MVSGaussian llff_mvsgaussian --config.scene.size=128,192
    python -m benchmarks.splatting speed MVSGaussian llff_mvsgaussian

The second argument is a checkout. `model.weights` must be a PyTorch file, and both sides of the
image multiples of 32. Each timing runs in its own process.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.cases import load_config_from_flags
from benchmarks.timing import RETAIN_FREED_MEMORY, measure_in_subprocess, measure_median_seconds
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.models.mvsgaussian import network
from tests.helpers.splatting import composite_gaussians


def load_view(config):
    inputs = load_inputs(config)
    target, indices = next(iter(inputs.sources.items()))
    return inputs.model, inputs.scene.views(indices), inputs.scene.camera(target)


def open_reference(checkout, config, model, sources, camera):
    from benchmarks.reference.mvsgaussian import MVSGaussianReference

    reference = MVSGaussianReference(Path(checkout).resolve(), model.network.near_depth)
    reference.load_weights(Path(config.model.weights))
    reference.load_view(*jax.device_get((sources, camera)))
    return reference


def compute_reference_outputs(reference):
    """Returns the blended and the final colors, the depth, and the blended colors' gradient."""
    import torch

    images = reference.images.clone().requires_grad_()
    blended, depth, fields = reference.render(images)
    (gradient,) = torch.autograd.grad(blended.square().mean(), images)
    depth = torch.nn.functional.interpolate(
        depth[None, None], scale_factor=2, mode="bilinear", align_corners=True
    )[0, 0]
    blended, depth, gradient, *fields = (
        tensor.detach().cpu().numpy() for tensor in (blended, depth, gradient, *fields)
    )
    # The checkout's Gaussians and its rasterizer both have pixel centers at half-integers.
    camera = reference.camera.replace(principal_point=reference.camera.principal_point - 0.5)
    splatted = composite_gaussians(nj.Gaussians(*fields), camera, network.NEAR_PLANE)[..., :3]
    rgb = (splatted + 4 * blended) / 5
    return {"blended": blended, "rgb": rgb, "depth": depth, "gradient": gradient}


def compare_outputs(expected, model, sources, camera):
    """Returns the agreement in dB, with depth relative to its peak, and the gradients' cosine."""

    def render_blended(images, model):
        blender = model.replace(network=replace(model.network, splat_weight=0))
        rgb = nj.render_view(blender, sources.replace(images=images), camera).rgb
        return (rgb**2).mean(), rgb

    gradient, blended = jax.jit(jax.grad(render_blended, has_aux=True))(sources.images, model)
    actual = vars(nj.render_view(model, sources, camera)) | {"blended": blended}
    peaks = {"blended": 1, "rgb": 1, "depth": expected["depth"].max()}
    norms = np.linalg.norm(gradient) * np.linalg.norm(expected["gradient"])
    return {"cosine": float(np.vdot(np.asarray(gradient), expected["gradient"]) / norms)} | {
        name: float(-10 * np.log10(np.mean(((actual[name] - expected[name]) / peak) ** 2)))
        for name, peak in peaks.items()
    }


def time_reference(reference):
    import torch

    def render_outputs(images):
        blended, _, (means, scales, _, opacities, colors) = reference.render(images)
        return sum(x.square().mean() for x in (blended, means, scales, opacities, colors))

    images = reference.images.clone().requires_grad_()
    with torch.no_grad():
        image = measure_median_seconds(lambda: render_outputs(images).item())
    step = measure_median_seconds(
        lambda: torch.autograd.grad(render_outputs(images), images)[0].cpu()
    )
    return {"image": image, "step": step}


def time_port(model, sources, camera):
    clean = nj.render_view(model, sources, camera)
    image = measure_median_seconds(
        lambda: nj.render_view(model, sources, camera).rgb.block_until_ready()
    )
    times, target = {}, nj.OneView(camera, clean_render=clean)
    nj.run_attack(
        model, sources, target, jax.random.key(0), recipe=nj.Recipe(steps=3), encode_result=False,
        progress=lambda done, _: times.setdefault(done, time.perf_counter()),
    )  # fmt: skip
    return {"image": image, "step": (times[3] - times[1]) / 2}


def skip_rasterizer(camera, means, scales, opacities, colors):
    """Reads every field, so that all of the network still runs in both passes."""
    return 1e-3 * means + scales + opacities * colors


def main(task, checkout, *flags):
    if task == "speed":
        for side in ("reference", "network", "whole"):
            environment = RETAIN_FREED_MEMORY if side == "reference" else {}
            command = "benchmarks.splatting", side, checkout, *flags
            print(side, measure_in_subprocess(*command, environment=environment), flush=True)
        return
    nj.configure()
    config = load_config_from_flags(list(flags))
    view = load_view(config)
    if task == "parity":
        expected = compute_reference_outputs(open_reference(checkout, config, *view))
        result = compare_outputs(expected, *view)
    elif task == "reference":
        result = time_reference(open_reference(checkout, config, *view))
    else:
        splat = skip_rasterizer if task == "network" else network.splat_pixels
        with mock.patch.object(network, "splat_pixels", splat):
            result = time_port(*view)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
