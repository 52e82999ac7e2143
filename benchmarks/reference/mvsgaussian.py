"""MVSGaussian's network from a checkout of TQTQliu/MVSGaussian, without its CUDA rasterizer."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from ml_collections import ConfigDict

import nerfool_jax as nj
from benchmarks.reference.base import DEVICE, prepare_imports
from benchmarks.reference.mvsnerf import create_meshgrid

MOCKED_MODULES = ["kornia", "kornia.utils", "torchvision", "torchvision.transforms"]
MOCKED_MODULES += ["imp", "lib.config", "lib.gaussian_renderer"]


class MVSGaussianReference:
    """Renders by the checkout's LLFF settings, in a world whose near depth is `near_depth`."""

    def __init__(self, checkout: Path, near_depth: float) -> None:
        prepare_imports([checkout], MOCKED_MODULES)
        settings = ConfigDict(type_safe=False)
        for name in ("dtu_pretrain", "llff_eval"):
            settings.update(yaml.safe_load((checkout / f"configs/mvsgs/{name}.yaml").read_text()))
        sys.modules["lib.config"].cfg = settings
        sys.modules["kornia.utils"].create_meshgrid = create_meshgrid
        self._module = importlib.import_module("lib.networks.mvsgs.network")
        self.network = self._module.Network().to(DEVICE).eval().requires_grad_(False)
        self._near_depth = near_depth

    def load_weights(self, file: Path) -> None:
        self.network.load_state_dict(torch.load(file, map_location=DEVICE)["net"])

    def load_view(self, sources: nj.Views, camera: nj.Camera) -> None:
        """Sets `images`, and `camera`, which is the target camera in the network's units."""
        ranges = np.vstack([sources.cameras.depth_range, camera.depth_range])
        self.scale = self._near_depth / ranges[:, 0].min()
        poses = np.concatenate([camera.camera_to_world[None], sources.cameras.camera_to_world])
        poses[:, :3, 3] *= self.scale
        intrinsics = np.tile(np.eye(3), (len(poses), 1, 1))
        intrinsics[:, [0, 1], [0, 1]] = np.vstack([camera.focal, sources.cameras.focal])
        intrinsics[:, :2, 2] = np.vstack([camera.principal_point, sources.cameras.principal_point])
        self.camera = camera.replace(camera_to_world=poses[0])
        pixels = np.indices(camera.size)[::-1].reshape(2, -1).T
        directions = np.c_[pixels, np.ones(len(pixels))] @ np.linalg.inv(intrinsics[0]).T
        origins = np.broadcast_to(poses[0, :3, 3], directions.shape)
        arrays = {
            "tar_ext": np.linalg.inv(poses[0]),
            "tar_ixt": intrinsics[0],
            "src_exts": np.linalg.inv(poses[1:]),
            "src_ixts": intrinsics[1:],
            "near_far": self.scale * np.array([ranges[:, 0].min(), ranges[:, 1].max()]),
            "rays_1": np.c_[origins, directions @ poses[0, :3, :3].T, pixels],
        }
        self._batch = {n: torch.tensor(x[None], device=DEVICE).float() for n, x in arrays.items()}
        self.images = torch.tensor(np.asarray(sources.images), device=DEVICE)

    def render(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """Returns the blended colors, the half-resolution depth and the Gaussians' five fields."""
        inputs = (2 * images - 1).permute(0, 3, 1, 2).contiguous()[None]
        gaussians = []

        def record_gaussians(_, __, means, colors, rotations, scales, opacities, bg_color):
            gaussians.extend([means, scales, rotations, opacities[:, 0], colors])
            return 0

        # The checkout detaches the fine sweep's bounds, so its gradient is not the true one.
        with (
            mock.patch.object(self._module, "render", record_gaussians),
            mock.patch.object(torch.Tensor, "detach", lambda tensor: tensor),
        ):
            outputs = self.network(self._batch | {"src_inps": inputs, "novel_view1": None})
        blended = outputs["rgb_level1"].reshape(*self.camera.size, 3) * 5 / 4
        return blended, outputs["depth_mvs_level1"][0] / self.scale, gaussians
