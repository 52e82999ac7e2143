"""A PyTorch model as the victim. It needs the extra `[torch]`. This file is also a config:

    nerfool attack --config examples/torch_model.py
    nerfool audit --config examples/torch_model.py

The model is plane-sweep stereo. Load your own network's weights in `load`, and call `.eval()`.
"""

import torch

import nerfool_jax as nj
from nerfool_jax.config import start_from


def render(images, cameras, target):
    """Returns (h, w, 3) colors and (h, w) depths, from (views, h, w, 3) images in [0, 1]."""
    y, x = torch.meshgrid(*map(torch.arange, target.size), indexing="ij")
    slopes = (torch.stack([x, y], dim=-1) - target.principal_point) / target.focal
    depths = 1 / torch.linspace(*(1 / target.depth_range), 32)[:, None, None, None]
    points = depths * torch.nn.functional.pad(slopes, (0, 1), value=1)
    colors = []
    for index, image in enumerate(images):
        pose = cameras.camera_to_world[index].inverse() @ target.camera_to_world
        local = points @ pose[:3, :3].T + pose[:3, 3]
        pixels = (
            local[..., :2] / local[..., 2:] * cameras.focal[index] + cameras.principal_point[index]
        )
        grid = 2 * pixels / (torch.tensor(cameras.size[::-1]) - 1) - 1
        planes = image.permute(2, 0, 1).expand(len(grid), -1, -1, -1)
        colors.append(torch.nn.functional.grid_sample(planes, grid, "bilinear", "border", True))
    variance, mean = torch.var_mean(torch.stack(colors), dim=0)
    weights = torch.softmax(-1000 * variance.mean(dim=1, keepdim=True), dim=0)
    return (weights * mean).sum(dim=0).permute(1, 2, 0), (weights * depths).sum(dim=(0, 1))


def load(weights=""):
    return nj.wrap_torch_model(render)


def get_config(variant=""):
    config = start_from("demo", variant)
    config.model.weights, config.model.loader = "", load
    return config
