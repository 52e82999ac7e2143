"""Compares `nj.lpips` with the reference `lpips` package, on the same weights.

python -m benchmarks.perceptual FIRST.png SECOND.png
"""

import sys
import time

import imageio.v3 as iio
import lpips
import numpy as np
import safetensors.torch
import torch

import nerfool_jax as nj
from nerfool_jax.metrics.lpips import PUBLISHED
from nerfool_jax.storage.downloads import fetch_published_file


def make_reference_lpips(vgg_file, linear_file):
    """Returns the `lpips` package's distance as a function of two (H, W, 3) images in [0, 1]."""
    network = lpips.LPIPS(net="vgg", pnet_rand=True, model_path=linear_file, verbose=False)
    tensors = safetensors.torch.load_file(vgg_file)
    names = network.net.state_dict()
    network.net.load_state_dict(
        {name: tensors["features." + name.partition(".")[2]] for name in names}
    )

    @torch.no_grad()
    def compute_distance(*images):
        batches = (torch.tensor(image).permute(2, 0, 1)[None] for image in images)
        return network(*batches, normalize=True)

    return compute_distance


if __name__ == "__main__":
    images = [iio.imread(file, mode="RGB") / np.float32(255) for file in sys.argv[1:]]
    reference_lpips = make_reference_lpips(
        *(fetch_published_file(name, source) for name, source in PUBLISHED.items())
    )
    for name, distance in (("nerfool_jax", nj.lpips), ("reference", reference_lpips)):
        float(distance(*images))
        start_time, value = time.perf_counter(), float(distance(*images))
        print(f"{name}: {value:.7f} in {time.perf_counter() - start_time:.2f} s")
