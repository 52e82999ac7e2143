"""The benchmark cases: each task for each model at three resolutions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import nerfool_jax as nj
from nerfool_jax.config import PAPER_ATTACK

MODELS = ("ibrnet", "gnt", "mvsnerf")
TARGET_VIEW = 8
TASKS = {
    "render": "image",
    "bfloat16": "image, bfloat16",
    "step": "attack step",
    "universal": "universal step",
    "attack": "whole attack",
    "plain": "training step",
    "adversarial": "adversarial step",
}
RENDERING_TASKS, TRAINING_TASKS = ("render", "bfloat16"), ("plain", "adversarial")


@dataclass(frozen=True)
class Case:
    """A model, a resolution (height, width) and a source view count."""

    model: str
    size: tuple[int, int]
    sources: int
    training_size: tuple[int, int] | None = None  # The crop size, if the reference crops.
    # Ray counts (attack, training) on a CPU: the most that the reference fits in 23 GB.
    cpu_rays: tuple[int, int] = (512, 512)

    def has_task(self, task: str) -> bool:
        """Returns whether to measure `task`. One size suffices for bfloat16's per-ray speedup."""
        return task != "bfloat16" or self is CASES[f"{self.model}-paper"]

    def get_size(self, task: str) -> tuple[int, int]:
        """Returns the (height, width) at which `task` runs."""
        return (task in TRAINING_TASKS and self.training_size) or self.size

    def make_flags(
        self, task: str, scene: Path, weights: Path, work_directory: Path, on_cpu: bool
    ) -> list[str]:
        """Returns the config name and overrides of `task`. Caches scenes in `work_directory`."""
        is_training = task in TRAINING_TASKS
        size = self.get_size(task)
        rays = self.cpu_rays[is_training] if on_cpu else PAPER_ATTACK.rays
        settings = {
            "scene.path": resize_scene(scene, size, work_directory),
            "scene.factor": 1,
            "scene.size": size,
            "scene.targets": TARGET_VIEW,
            "scene.num_sources": self.sources,
            "model.weights": weights,
            "model.bfloat16": task == "bfloat16",
            "metrics": ("psnr",),
            "attack.rays": 0 if task == "attack" and rays == PAPER_ATTACK.rays else rays,
            "attack.scope": "universal" if task == "universal" else "view",
        }
        if is_training:
            settings |= {"train.rays": rays, "train.batch": 1, "train.crop": ()}
            settings |= {
                "train.validate_every": 0,
                "train.adversarial_steps": TRAINING_TASKS.index(task),
            }
        config_name = f"{'finetune' if is_training else 'llff'}_{self.model}"
        return [config_name, *(f"--config.{name}={value}" for name, value in settings.items())]


CASES = {
    "ibrnet-small": Case("ibrnet", (189, 252), 4),
    "ibrnet-paper": Case("ibrnet", (756, 1008), 4, (400, 600)),
    "ibrnet-untuned": Case("ibrnet", (330, 470), 10),
    "gnt-small": Case("gnt", (189, 252), 4, cpu_rays=(512, 256)),
    "gnt-paper": Case("gnt", (756, 1008), 4, (400, 600), cpu_rays=(512, 256)),
    "gnt-untuned": Case("gnt", (330, 470), 10, cpu_rays=(192, 96)),
    "mvsnerf-small": Case("mvsnerf", (128, 192), 3),
    "mvsnerf-paper": Case("mvsnerf", (640, 960), 3, (512, 640)),
    "mvsnerf-untuned": Case("mvsnerf", (288, 480), 3),
}


def resize_scene(scene: Path, size: tuple[int, int], work_directory: Path) -> Path:
    """Returns a cached copy of the LLFF `scene`, cropped and scaled to `size` (height, width).

    The references support only integer downsampling factors.
    """
    copy = work_directory / "scenes" / "{}x{}".format(*size) / scene.name
    if not (copy / "poses_bounds.npy").exists():
        (copy / "images").mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(sorted(min(scene.glob("images*")).iterdir())):
            image = ImageOps.fit(Image.open(file), size[::-1], Image.Resampling.LANCZOS)
            image.save(copy / "images" / f"{index:03d}.png", compress_level=1)
        poses_bounds = np.load(scene / "poses_bounds.npy")
        # Columns 4, 9 and 14 are the height, the width and the focal length.
        poses_bounds[:, 14] *= (size / poses_bounds[0, [4, 9]]).max()
        poses_bounds[:, [4, 9]] = size
        np.save(copy / "poses_bounds.npy", poses_bounds)
    return copy


def load_config_from_flags(flags: list[str]):
    """Returns the config named by `flags[0]`, with the overrides `flags[1:]`."""
    return nj.load_config(flags[0], flags[1:])
