"""IBRNet and GNT from a checkout of GATECH-EIC/NeRFool."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.reference.base import DEVICE, Reference, suppress_stdout
from nerfool_jax.config import Config

MOCKED_MODULES = [
    "tensorflow",
    "lpips_tensorflow",
    "lpips",
    "tensorboardX",
    "torchvision",
    "torchvision.transforms",
]
COMMON_FLAGS = ["--expname=peer", "--inv_uniform", "--det", "--use_pseudo_gt"]
MODEL_FLAGS = {
    "ibrnet": [],
    "gnt": ["--N_samples=192", "--N_importance=0", "--trans_depth=8", "--ret_alpha"],
}


class NeRFoolReference(Reference):
    def __init__(self, model: str, checkout: Path, *flags: str) -> None:
        super().__init__([checkout / "eval" / model, checkout], MOCKED_MODULES)
        self._eval_module: Any = importlib.import_module("eval_adv")
        parser = importlib.import_module("config").config_parser()
        self._args = parser.parse_args([*COMMON_FLAGS, *MODEL_FLAGS[model], *flags])
        self._args.rootdir = self._temporary_directory.name
        self._render_flags, self._step_flags = {}, {}
        self._eval_module.criterion = self._eval_module.Criterion()
        if model == "gnt":  # GNT's parser cannot turn --single_net off.
            self._args.single_net = not self._args.N_importance
            self._render_flags = {"ret_alpha": True, "single_net": self._args.single_net}
            self._step_flags = {"criterion": self._eval_module.criterion}
        model_class = (
            self._eval_module.GNTModel if model == "gnt" else self._eval_module.IBRNetModel
        )
        # The checkout hard-codes the CUDA device.
        with (
            mock.patch(f"{model}.model.torch", wraps=torch, device=lambda _: DEVICE),
            suppress_stdout(),
        ):
            self._model = model_class(self._args)
        self._model.switch_to_eval()
        self._projector = self._eval_module.Projector(DEVICE)
        names = ("net_coarse", "net_fine", "feature_net")
        self.parts = {name: part for name in names if (part := getattr(self._model, name))}

    def load_weights(self, file: Path, optimizer: bool = False) -> None:
        self._model.load_model(file, load_opt=optimizer, load_scheduler=optimizer)

    def load_view(self, config: Config, target: int) -> None:
        scene = config.scene
        scene_directory, factor = Path(scene.path), int(scene.factor)
        images = scene_directory / ("images" if factor == 1 else f"images_{factor}")
        self._args.rootdir = self.link_scene(
            scene_directory, images, "data", "nerf_llff_data"
        ).parents[2]
        self._args.num_source_views = scene.num_sources
        if target % 8:
            raise ValueError(
                f"target={target} must be a multiple of 8, as the reference's test views are."
            )
        dataset = self._eval_module.dataset_dict["llff_test"]
        loader: Any = sys.modules[dataset.__module__]
        load = loader.load_llff_data  # GNT's copy ignores --llff_factor.
        with (
            mock.patch.object(
                loader, "load_llff_data", lambda path, **_: load(path, factor, load_imgs=False)
            ),
            mock.patch("numpy.random.choice", _choose_in_order),
            suppress_stdout(),
        ):
            item = dataset(self._args, "test")[target // 8]
        self._view = torch.utils.data.default_collate([item])
        self._batch = self._eval_module.RaySamplerSingleImage(self._view, DEVICE).get_all()
        self.images = self._batch["src_rgbs"][0]

    def encode(self, images: torch.Tensor) -> Any:
        return self._model.feature_net(images.permute(0, 3, 1, 2))

    def get_rays(self, stride: int) -> torch.Tensor:
        rays = torch.cat([self._batch["ray_o"], self._batch["ray_d"]], dim=-1)
        return rays.reshape(*self.images.shape[1:3], 6)[::stride, ::stride]

    def render_rays(self, images: torch.Tensor, features: Any, rays: torch.Tensor) -> Any:
        batch = self._batch | {"ray_o": rays[:, :3], "ray_d": rays[:, 3:], "src_rgbs": images[None]}
        outputs = self._eval_module.render_rays(
            batch, self._model, features, self._projector, self._args.N_samples, inv_uniform=True,
            N_importance=self._args.N_importance, det=True, **self._render_flags,
        )  # fmt: skip
        final = outputs["outputs_fine"] or outputs["outputs_coarse"]
        return final["rgb"], final["depth"]

    def make_attack_step(self, ray_count: int, epsilon: float = 8 / 255) -> Callable[[], float]:
        """Returns a function that takes one step of the paper's attack and returns its loss."""
        self._args.N_rand = ray_count
        self.delta = delta = self._eval_module.init_adv_perturb(
            self._args, self._batch, epsilon, 1, 0
        )
        adam = torch.optim.Adam([delta], lr=1e-3, maximize=True)

        def run_step() -> float:
            loss, _ = self._eval_module.optimize_adv_perturb(
                self._args, delta, self._model, self._projector, self._batch, self._view,
                **self._step_flags,
            )  # fmt: skip
            adam.zero_grad()
            loss.backward()
            adam.step()
            delta.data = delta.data.clamp(-epsilon, epsilon).clamp(-self.images, 1 - self.images)
            return loss.item()

        return run_step

    def make_training_step(self, ray_count: int, adversarial: bool) -> Callable[[], float]:
        """Returns a function that runs one iteration of the checkout's training loop."""
        self._model.switch_to_train()
        flags = self._render_flags and self._render_flags | {"ret_alpha": False}
        self._model.net_coarse.ret_alpha = False  # GNT trains without its depth maps.

        def compute_gradients(batch: Any, images: torch.Tensor) -> torch.Tensor:
            outputs = self._eval_module.render_rays(
                batch, self._model, self.encode(images), self._projector, self._args.N_samples,
                inv_uniform=True, N_importance=self._args.N_importance, **flags,
            )  # fmt: skip
            passes = filter(None, (outputs["outputs_coarse"], outputs["outputs_fine"]))
            loss = sum(self._eval_module.criterion(part, batch, {})[0] for part in passes)
            self._model.optimizer.zero_grad()
            loss.backward()
            return loss

        def run_step() -> float:
            batch = self._eval_module.RaySamplerSingleImage(self._view, DEVICE).random_sample(
                ray_count, "uniform"
            )
            images, epsilon = batch["src_rgbs"][0], 8 / 255
            if adversarial:
                delta = self._eval_module.init_adv_perturb(self._args, batch, epsilon, 1, 0)
                compute_gradients(batch, images + delta[0])
                delta = (delta.data + delta.grad.sign() * 2 / 255).clamp(-epsilon, epsilon)
                images = (images + delta[0]).clamp(0, 1)
            loss = compute_gradients(batch, images)
            self._model.optimizer.step()
            return loss.item()

        return run_step


def _choose_in_order(options: Any, size: int | None = None, **_: Any) -> Any:
    """Replaces the loader's shuffle of the source views, whose order does not affect a render."""
    return options[0] if size is None else options[:size]
