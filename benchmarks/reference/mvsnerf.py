"""MVSNeRF from a checkout of apchenstu/mvsnerf."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from benchmarks.reference.base import DEVICE, Reference, suppress_stdout
from nerfool_jax.config import Config

MOCKED_MODULES = [
    "inplace_abn",
    "kornia",
    "kornia.utils",
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.functional",
    "warmup_scheduler",
]
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class InPlaceABN(torch.nn.BatchNorm1d):
    """A pure PyTorch equivalent of the `inplace_abn` extension in training mode."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.batch_norm(x, None, None, self.weight.abs() + self.eps, self.bias, True)
        return functional.leaky_relu(x, 0.01, inplace=True)


def create_meshgrid(
    height: int, width: int, normalized_coordinates: bool, device: Any = None
) -> Any:
    grid = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    return torch.stack(grid, dim=-1)[None].float().to(device)


class MVSNeRFReference(Reference):
    def __init__(self, checkout: Path) -> None:
        super().__init__([checkout], MOCKED_MODULES)
        modules: Any = sys.modules
        modules["inplace_abn"].InPlaceABN = InPlaceABN
        modules["kornia"].create_meshgrid = modules["kornia.utils"].create_meshgrid = (
            create_meshgrid
        )
        transforms = modules["torchvision"].transforms
        transforms.ToTensor = lambda: (
            lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) / 255
        )
        transforms.Compose = lambda _: lambda image: image  # `encode` normalizes instead.
        self._models, self._renderer, self._utils, self._data = (
            importlib.import_module(name) for name in ("models", "renderer", "utils", "data.llff")
        )
        torch.autograd.set_detect_anomaly(False)  # The checkout turns it on, which is slow.
        options = "--net_type v0 --use_viewdirs --N_samples 128 --netchunk 1000000"
        self._args = importlib.import_module("opt").config_parser(options.split())
        self._args.feat_dim = 20
        self._pairs = torch.load(checkout / "configs" / "pairs.th", weights_only=False)
        self.load_weights(None)

    def load_weights(self, file: Path | None, optimizer: bool = False) -> None:
        self._args.ckpt = file
        load = torch.load
        with (
            suppress_stdout(),
            mock.patch("torch.load", lambda file: load(file, map_location=DEVICE)),
        ):
            self._render_arguments = self._models.create_nerf_mvs(
                self._args, use_mvs=True, dir_embedder=False
            )[0]
        self._encoder = self._render_arguments.pop("network_mvs").train()
        self.parts = {
            "network_fn_state_dict": self._render_arguments["network_fn"],
            "network_mvs_state_dict": self._encoder,
        }

    def load_view(self, config: Config, target: int) -> None:
        scene = config.scene
        scene_directory = Path(scene.path)
        linked_scene = self.link_scene(scene_directory, min(scene_directory.glob("images*")))
        settings = SimpleNamespace(datadir=str(linked_scene), imgScale_test=1)
        with suppress_stdout():
            dataset = self._data.LLFFDataset(settings, split="val", load_ref=True)
            dataset.img_wh, dataset.img_idx = scene.size[::-1], [target]
            dataset.read_meta()
            default_sources = [view for view in range(len(dataset.poses)) if view % 8]
            candidates = np.array(self._pairs.get(f"{scene_directory.name}_train", default_sources))
            positions = dataset.poses[..., 3]
            distances = np.abs(positions[candidates] - positions[target]).sum(axis=1)
            sources = candidates[distances.argsort()[:3]]
            images, self._projections, self._depth_range, self._poses = dataset.read_source_views(
                sources, DEVICE
            )
        self.images = images[0].permute(0, 2, 3, 1)
        self._rays = dataset.all_rays.reshape(*scene.size, -1).to(DEVICE)
        self._pad = 24 if config.model.pad < 0 else config.model.pad

    def encode(self, images: torch.Tensor) -> Any:
        normalized = ((images - MEAN.to(DEVICE)) / STD.to(DEVICE)).permute(0, 3, 1, 2)[None]
        # The checkout leaves the volume's padding uninitialized.
        with mock.patch("torch.empty", torch.zeros):
            return self._encoder(
                normalized.contiguous(), self._projections, self._depth_range, self._pad
            )[0]

    def get_rays(self, stride: int) -> torch.Tensor:
        return self._rays[::stride, ::stride]

    def render_rays(self, images: torch.Tensor, features: Any, rays: torch.Tensor) -> Any:
        points, origins, directions, depths = self._data.ray_marcher(rays, N_samples=128)
        normalized_positions = self._utils.get_ndc_coordinate(
            self._poses["w2cs"][0], self._poses["intrinsics"][0], points,
            torch.tensor(images.shape[2:0:-1], device=DEVICE) - 1, *self._depth_range,
            pad=self._pad,
        )  # fmt: skip
        rgb, _, _, depth, *_ = self._renderer.rendering(
            self._args, self._poses, points, normalized_positions, depths, origins, directions,
            features, images.permute(0, 3, 1, 2)[None], **self._render_arguments,
        )  # fmt: skip
        return rgb, depth
