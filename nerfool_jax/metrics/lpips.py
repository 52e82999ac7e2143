"""LPIPS with VGG16: Zhang et al., "The Unreasonable Effectiveness of Deep Features", CVPR 2018."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from safetensors import SafetensorError, safe_open

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.metrics.image import Image
from nerfool_jax.runtime.compilation import Program
from nerfool_jax.runtime.sharding import is_traced
from nerfool_jax.storage.downloads import (
    DownloadError,
    PublishedFile,
    fetch_published_file,
    list_missing_files,
)
from weights_convert import CheckpointError, read_torch_file

MIN_SIDE = 16  # Four poolings must leave a pixel.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # torchvision's layer indices.
SHIFT, SCALE = np.array([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]], np.float32)
DOWNLOAD_ALTERNATIVE = "Or go without LPIPS: --config.metrics=psnr,ssim"

PUBLISHED = {
    "lpips/vgg16": PublishedFile(
        "https://huggingface.co/timm/vgg16.tv_in1k/resolve/main/model.safetensors",
        sha256="57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        suffix=".safetensors",
    ),
    "lpips/linear": PublishedFile(  # The authors' package, as a zip. None of its code is run.
        "https://files.pythonhosted.org/packages/9b/13/"
        "1df50c7925d9d2746702719f40e864f51ed66f307b20ad32392f1ad2bb87/lpips-0.1.4-py3-none-any.whl",
        "v0.1/vgg.pth",
    ),
}

# Per VGG stage: the (kernel, bias) of each convolution, and the per-channel LPIPS weights.
Weights = list[tuple[list[tuple[Any, Any]], Any]]
Images = Float[Array, "batch height width 3"]


def lpips(render: Image, photograph: Image, weights: Weights | None = None) -> Float[Array, ""]:
    """Returns the LPIPS distance of `render` from the ground truth `photograph`, both in [0, 1].

    `weights` defaults to the published weights, which are downloaded on first use.
    """
    check_size(render.shape[:2])
    compute = compute_distances if is_traced(render, photograph, weights) else _run_distances
    return compute(weights or load_published_weights(), render[None], photograph[None])[0]


def check_size(size: tuple[int, ...]) -> None:
    """Raises a `UserError` if images of that (height, width) are too small."""
    if min(size) < MIN_SIDE:
        raise UserError(f"LPIPS needs at least {MIN_SIDE} pixels per side, not {size}.")


def load_published_weights() -> Weights:
    """Returns the published LPIPS weights, downloading them if they are not cached."""
    try:
        return read_weights(
            *(fetch_published_file(name, source) for name, source in PUBLISHED.items())
        )
    except DownloadError as error:
        files = error.files | list_missing_files(PUBLISHED)
        raise DownloadError(error.cause, files, DOWNLOAD_ALTERNATIVE) from error


@functools.lru_cache(1)
def read_weights(vgg: Path, linear: Path) -> Weights:
    """Reads VGG16 from the safetensors file `vgg`, and the channel weights from `linear`."""
    try:
        channel_weights = read_torch_file(linear)[""]
        with safe_open(vgg, "numpy") as tensors:

            def read_layer(index: int) -> tuple[Any, Any]:
                kernel, bias = (
                    tensors.get_tensor(f"features.{index}.{n}") for n in ("weight", "bias")
                )
                return kernel.transpose(2, 3, 1, 0), bias

            return [
                (
                    list(map(read_layer, layer_indices)),
                    channel_weights[f"lin{stage}.model.1.weight"].ravel(),
                )
                for stage, layer_indices in enumerate(STAGES)
            ]
    except (CheckpointError, SafetensorError, KeyError) as error:
        raise UserError(
            f"{vgg} or {linear} is damaged. Delete them to download them again."
        ) from error


def compute_distances(
    weights: Weights, renders: Images, ground_truths: Images
) -> Float[Array, " batch"]:
    """Returns the LPIPS distance of each pair of images, in float32 on every device."""
    # Separately, so that the ground truth's pass is not differentiated.
    pairs = zip(
        *(_list_features(weights, x) for x in (renders.clip(0, 1), ground_truths)), strict=True
    )
    distances = [
        ((actual - expected) ** 2 * channel_weights).sum(axis=-1).mean(axis=(1, 2))
        for (actual, expected), (_, channel_weights) in zip(pairs, weights, strict=True)
    ]
    return jnp.stack(distances).sum(axis=0)


_run_distances = Program(compute_distances)


def _list_features(weights: Weights, images: Images) -> list[Array]:
    """Returns each VGG stage's activations, normalized along the channels."""
    x, features = (2 * images - 1 - SHIFT) / SCALE, []
    for layers, _ in weights:
        for kernel, bias in layers:
            x = jax.nn.relu(ops.conv2d_float32(x, kernel) + bias)
        # The norm's gradient would be NaN where all channels are 0.
        features.append(x / (jnp.sqrt((x**2).sum(axis=-1, keepdims=True).clip(1e-30)) + 1e-10))
        height, width = (side // 2 for side in x.shape[1:3])
        x = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, x.shape[-1])
        x = ops.max_over_views(ops.max_over_views(jnp.moveaxis(x, (2, 4), (0, 1))))
    return features
