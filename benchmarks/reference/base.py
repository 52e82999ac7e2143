"""The base class of the PyTorch reference drivers."""

import contextlib
import io
import sys
import tempfile
import warnings
from abc import ABC, abstractmethod
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from nerfool_jax.config import Config

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


class Reference(ABC):
    """A model in PyTorch and, after `load_view`, one target view with its sources."""

    parts: dict[str, torch.nn.Module]  # Submodules by checkpoint key.
    images: torch.Tensor  # The sources, nearest first: (views, height, width, 3) in [0, 1].

    def __init__(self, paths: list[Path], mocked_modules: list[str]) -> None:
        prepare_imports(paths, mocked_modules)
        self._temporary_directory = tempfile.TemporaryDirectory()

    @abstractmethod
    def load_weights(self, file: Path, optimizer: bool = False) -> None:
        """Loads `file` with the checkout's loader; with its optimizer state if `optimizer`."""

    @abstractmethod
    def load_view(self, config: Config, target: int) -> None:
        """Loads view `target` and its source views with the checkout's LLFF loader."""

    @abstractmethod
    def encode(self, images: torch.Tensor) -> Any:
        """Returns the features of `images`, which are (views, height, width, 3) in [0, 1]."""

    @abstractmethod
    def get_rays(self, stride: int) -> torch.Tensor:
        """Returns the rays of every `stride`-th pixel, as (rows, columns, channels)."""

    @abstractmethod
    def render_rays(
        self, images: torch.Tensor, features: Any, rays: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the color (rays, 3) and the depth (rays,) of `rays` (rays, channels)."""

    def render(
        self, images: torch.Tensor, features: Any, rays: torch.Tensor, chunk_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the color (..., 3) and depth (...) of `rays`, rendered `chunk_size` at a time."""
        chunks = [
            self.render_rays(images, features, chunk)
            for chunk in rays.flatten(0, -2).split(chunk_size)
        ]
        rgb, depth = (torch.cat(parts).cpu() for parts in zip(*chunks, strict=True))
        return rgb.reshape(*rays.shape[:-1], 3), depth.reshape(rays.shape[:-1])

    def outputs(self, stride: int, gradient: bool) -> dict[str, np.ndarray]:
        """Returns color, depth and, if `gradient`, the image gradient of the mean squared color."""
        images = self.images.clone().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            rgb, depth = self.render(
                images, self.encode(images), self.get_rays(stride), chunk_size=256
            )
            outputs = {"rgb": rgb, "depth": depth}
            if gradient:
                outputs["gradient"] = torch.autograd.grad(rgb.square().mean(), images)[0]
        return {name: tensor.detach().cpu().numpy() for name, tensor in outputs.items()}

    def link_scene(self, scene: Path, images: Path, *parents: str) -> Path:
        """Returns a temporary tree of symlinks to `scene`, in the layout the loaders expect."""
        linked_scene = Path(tempfile.mkdtemp(dir=self._temporary_directory.name)).joinpath(
            *parents, scene.name
        )
        linked_scene.mkdir(parents=True)
        (linked_scene / "poses_bounds.npy").symlink_to(scene.resolve() / "poses_bounds.npy")
        for name in {"images", images.name}:
            (linked_scene / name).symlink_to(images.resolve())
        return linked_scene


def suppress_stdout() -> contextlib.AbstractContextManager:
    """Returns a context manager that discards what the checkout prints."""
    return contextlib.redirect_stdout(io.StringIO())


def prepare_imports(paths: list[Path], mocked_modules: list[str]) -> None:
    """Adds `paths` to `sys.path`, and mocks imports that the benchmarks do not need."""
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True
    sys.path[:0] = map(str, paths)
    sys.modules.update(
        {name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in mocked_modules}
    )
    if DEVICE == "cpu":
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    # IBRNet scripts one function of three lines, and PyTorch no longer has TorchScript.
    vars(torch.jit).setdefault("script", lambda function: function)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True  # As in JAX.
