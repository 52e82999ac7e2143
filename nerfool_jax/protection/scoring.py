"""Scores the written files as a victim would: it loads, resizes and compresses them."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from nerfool_jax.config import Config
from nerfool_jax.defenses.transformations import Defense
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.scoring import Scorer
from nerfool_jax.evaluation.victim import Victim
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.geometry.trajectories import average_cameras
from nerfool_jax.metrics import lpips
from nerfool_jax.metrics.image import SSIM_WINDOW, crop_margins, psnr
from nerfool_jax.models.protocol import Model
from nerfool_jax.quantization import to_uint8
from nerfool_jax.runs.records import Record
from nerfool_jax.scenes.image_io import MIN_SIDE, Size, format_size
from nerfool_jax.scenes.preprocessing import resample_scene
from nerfool_jax.scenes.scene import Scene

Previews = dict[str, np.ndarray]  # 8-bit images by caption.


@dataclass(frozen=True)
class ProtectionScorer:
    """Renders each target from the original files, from those with noise, and from the copy.

    The optimization has seen the targets' poses. So each victim also renders the pose halfway to
    the nearest source view, which has no photograph and is compared with its clean render.

    Attributes:
        config: Supplies the metrics, the budget and the seed.
        scene: The original capture at the working resolution, which is the ground truth.
        sources: Source view indices by target view.
        models: By the name of their weights, the ensemble and then `protect.transfer`.
        defense: What the victim does to its resized images.
    """

    config: Config
    scene: Scene
    sources: Mapping[int, tuple[int, ...]]
    models: Mapping[str, Model]
    defense: Defense | None

    def list_sizes(self) -> dict[float, Size]:
        """Returns the resolution of each of `protect.score_scales` that the images can supply."""
        assert self.scene.stored
        config, sizes, largest = self.config, {}, self.scene.stored.largest_size
        min_scored_side = lpips.MIN_SIDE if "lpips" in config.metrics else SSIM_WINDOW
        for scale in config.protect.score_scales:
            height, width = (round(side * scale) for side in self.scene.cameras.size)
            stride = self._get_stride(scale)
            scored = crop_margins(np.empty((height, width))[::stride, ::stride], config.crop)
            is_stored = MIN_SIDE <= height <= largest[0] and MIN_SIDE <= width <= largest[1]
            if is_stored and (scale == 1 or min(scored.shape) >= min_scored_side):
                sizes[scale] = height, width
        if not sizes:
            raise UserError(
                f"protect.score_scales={config.protect.score_scales} gives no resolution that the "
                f"metrics accept, up to the images' {format_size(largest)}. Add the scale 1.0."
            )
        return sizes

    def score_models(
        self, protected: Scene, progress: Callable[[int, int], None]
    ) -> Iterator[tuple[Record, Previews]]:
        """Yields the scores of each resolution and model, and the first target's images."""
        sizes, counter = self.list_sizes(), itertools.count()
        for scale, size in sizes.items():
            clean, copy = (resample_scene(scene, size) for scene in (self.scene, protected))
            stride = self._get_stride(scale)
            for name in self.models:
                results = []
                for target in self.sources:
                    progress(next(counter), len(sizes) * len(self.models) * len(self.sources))
                    results.append(self._score_view(name, clean, copy, target, stride))
                views = [view for view, _ in results]
                record = {
                    "weights": name,
                    "in_ensemble": name not in self.config.protect.transfer,
                    "size": list(size),
                    "stride": stride,
                    "mean": jax.tree.map(_average_scores, *(view["scores"] for view in views)),
                    "views": views,
                }
                yield record, results[0][1]

    def _get_stride(self, scale: float) -> int:
        """Keeps the number of rendered pixels about constant."""
        return self.config.stride * max(1, round(scale))

    def _score_view(
        self, name: str, clean: Scene, copy: Scene, target: int, stride: int
    ) -> tuple[Record, Previews]:
        config, indices, renders = self.config, self.sources[target], {}
        inputs = {
            "clean": (clean, clean.views(indices)),
            "noise": (clean, self._add_noise(clean.views(indices), target)),
            "protected": (copy, copy.views(indices)),
        }
        for kind, (scene, sources) in inputs.items():
            model = self.models[name]
            victim = Victim(model, indices, sources, self.defense, "images", stride, config.seed)
            between = average_cameras(scene.cameras[np.array([target, indices[0]])])
            cameras = scene.camera(target), between
            renders[kind] = np.array([victim.render("clean", camera).rgb for camera in cameras])
            if not np.isfinite(renders[kind]).all():
                raise UserError(
                    f"The {kind} render of view {target} with {name} is not finite. "
                    "Check those weights and the scene's poses."
                )
        scorer = Scorer(clean, config.metrics, stride, config.crop)
        scores = {kind: scorer(target, pair[0]) for kind, pair in renders.items()}
        for kind in ("noise", "protected"):
            images = (crop_margins(renders[k][1].clip(0, 1), config.crop) for k in (kind, "clean"))
            scores[kind]["novel_psnr"] = float(psnr(*images))
        previews = {kind: to_uint8(pair[0]) for kind, pair in renders.items()}
        previews["protected, novel pose"] = to_uint8(renders["protected"][1])
        return {"index": target, "sources": list(indices), "scores": scores}, previews

    def _add_noise(self, views: Views, target: int) -> Views:
        """Adds the full budget to each color after resizing, which would average noise out."""
        rng = np.random.default_rng([self.config.seed, target])
        signs = 2 * rng.integers(2, size=views.images.shape) - 1
        images = np.asarray(views.images) + signs * int(self.config.attack.epsilon) / 255
        return views.replace(images=jax.device_put(images.clip(0, 1).astype(np.float32)))


def _average_scores(*values: float) -> float:
    return statistics.fmean(values)
