"""`attack.load`: a saved perturbation, to be scored on other views, weights, models or sizes."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from nerfool_jax.config import Config, SceneConfig
from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.quantization import to_uint8
from nerfool_jax.runs.manifest import read_description
from nerfool_jax.runs.records import SHARED_RECORD_FILE, read_record
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runs.source_images import read_source_images
from nerfool_jax.scenes.image_io import Size, format_size
from nerfool_jax.scenes.perturbation_resampling import resize_perturbation
from nerfool_jax.scenes.scene import Scene

MIN_EDGE_FRACTION = 0.5


def read_saved_source_indices(config: Config, target: int) -> tuple[int, ...]:
    """Returns the saved source views of `target`: the first `scene.num_sources` of them."""
    record_file, count = _find_record(config, target), config.scene.num_sources
    indices = tuple(read_record(record_file)["sources"])
    if count > len(indices):
        raise UserError(
            f"scene.num_sources is {count}, but {record_file.parent} holds {len(indices)}. "
            "Lower it."
        )
    return indices[:count]


def load_adversarial_views(
    config: Config, inputs: Inputs, open_scene: Callable[[SceneConfig], Scene]
) -> dict[int, AdversarialViews]:
    """Returns the saved views by target view, after checking that they are of this scene.

    Views of another size are converted: their perturbation is resampled, and added to this size's
    clean images. `open_scene` supplies the clean images at the saved size.
    """
    scene = inputs.scene

    @functools.cache
    def open_scene_at(size: Size) -> Scene:
        return scene if size == scene.cameras.size else open_scene(replace(config.scene, size=size))

    @functools.cache
    def load_views(record_file: Path, indices: tuple[int, ...]) -> AdversarialViews:
        directory = record_file.parent
        views = read_source_images(directory, indices)
        size = views.images.shape[1], views.images.shape[2]
        try:
            clean = _stack_images(open_scene_at(size), indices)
        except SceneTooSmallError as error:
            raise UserError(
                f"attack.load: {directory} holds images of {format_size(size)}, which are larger "
                f"than the files of {scene.name}. Set scene.path to the attacked scene."
            ) from error
        run = (
            directory if record_file.name == SHARED_RECORD_FILE else directory.resolve().parents[1]
        )
        if not _is_perturbation_of(views.images.astype(np.float32), clean, _read_epsilon(run)):
            raise UserError(
                f"attack.load: {directory} holds images of another scene than {scene.name}."
            )
        return views if size == scene.cameras.size else _resize_views(views, clean, scene)

    return {
        t: load_views(_find_record(config, t), indices) for t, indices in inputs.sources.items()
    }


def _stack_images(scene: Scene, indices: tuple[int, ...]) -> np.ndarray:
    return np.array([scene.images_uint8[index] for index in indices], np.float32)


def _resize_views(views: AdversarialViews, clean: np.ndarray, scene: Scene) -> AdversarialViews:
    """Moves the perturbation of `views`, whose originals are `clean`, to the size of `scene`."""

    def resize_images(levels: np.ndarray) -> np.ndarray:
        resized = [resize_perturbation(x, scene.cameras.size) for x in levels - clean]
        return ((_stack_images(scene, views.sources) + resized) / np.float32(255)).clip(0, 1)

    unrounded = None if views.unrounded is None else resize_images(255 * views.unrounded)
    return replace(views, images=to_uint8(resize_images(views.images)), unrounded=unrounded)


def _find_record(config: Config, target: int) -> Path:
    path = Path(config.attack.load).expanduser()
    view_directory = ResultStore(path).get_view_directory(target)
    for file in (path / SHARED_RECORD_FILE, path / "view.json", view_directory / "view.json"):
        if file.is_file() and file.with_name("sources").is_dir():
            return file
    raise UserError(
        f"attack.load: {path} holds no perturbation for view {target}.\n"
        "Give an attack's output_dir, or one directory in its views/ to use for all targets."
    )


def _read_epsilon(run_directory: Path) -> float | None:
    """Returns None if the view was copied without its run, or that run's epsilon is unused."""
    match read_description(run_directory):
        case {"attack": {"epsilon": int() | float() as epsilon} as attack} if not (
            attack.get("load") or attack.get("custom_threat")
        ):
            return epsilon
    return None


def _is_perturbation_of(images: np.ndarray, clean: np.ndarray, epsilon: float | None) -> bool:
    """Without a budget to compare with, `images` must keep the edges of `clean`."""
    if epsilon is not None:
        return bool(np.sqrt(((images - clean) ** 2).mean()) <= epsilon + 1)
    edges, clean_edges = (ndimage.laplace(x, axes=(1, 2)) for x in (images, clean))
    return bool((edges * clean_edges).sum() >= MIN_EDGE_FRACTION * (clean_edges**2).sum())
