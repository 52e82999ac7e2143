"""Builds the scene and the model that a config names, and selects target and source views."""

from collections.abc import Collection
from typing import Any

import jax

from nerfool_jax.builders.custom_parts import trace_custom_parts
from nerfool_jax.builders.transfer import read_saved_source_indices
from nerfool_jax.config import Config, ModelConfig, SceneConfig
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.evaluation.pose_check import list_pose_warnings
from nerfool_jax.metrics.image import SSIM_WINDOW, crop_margins
from nerfool_jax.models.protocol import Model
from nerfool_jax.models.serialization import load_model, new_model, read_training_record
from nerfool_jax.models.training_record import TrainingRecord
from nerfool_jax.rendering.api import check_sources
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.loading import load_scene
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.storage.remote_cache import locate_path


def open_scene(config: SceneConfig) -> Scene:
    """Loads the scene that `config` names."""
    return load_scene(
        config.path,
        config.factor,
        config.size or None,
        format=config.format,
        depth_range=config.depth_range,
        view_margins=config.view_margins,
        splits=config.splits,
    )


def open_model(config: ModelConfig, seed: int) -> Model:
    """Loads the model that `config` names, or initializes it from `seed`."""
    model = _load_or_initialize_model(config, seed)
    return model.replace(bfloat16=True) if config.bfloat16 else model


def load_inputs(config: Config, listener: Listener | None = None) -> Inputs:
    """Loads the scene and the model, selects the views, and checks that they are compatible."""
    scene = open_scene(config.scene)
    for note in scene.notes:
        (listener or Listener()).note(note)
    record = _read_record(config.model)
    trained_views = record.find_views(scene)
    targets = config.scene.targets or select_untrained_targets(scene, trained_views)
    sources = {target: _select_sources(config, scene, targets, target) for target in targets}
    scored = crop_margins(scene.image(targets[0])[:: config.stride, :: config.stride], config.crop)
    if "ssim" in config.metrics and min(scored.shape[:2]) < SSIM_WINDOW:
        raise UserError(
            f"stride={config.stride} and crop={config.crop} leave less than SSIM's window of "
            f"{SSIM_WINDOW} pixels. Lower them."
        )
    model = open_model(config.model, config.seed)
    check_sources(model, scene.views(sources[targets[0]]))
    warnings = list_pose_warnings(scene)
    if trained_targets := [target for target in targets if target in trained_views]:
        warnings.append(
            f"{config.model.weights} was trained on the target views {trained_targets}."
        )
    programs = trace_custom_parts(config, scene.views(sources[targets[0]]))
    return Inputs(scene, model, sources, record, tuple(warnings), programs)


def select_untrained_targets(scene: Scene, trained_views: Collection[int]) -> tuple[int, ...]:
    """Returns the default targets: the test views that the weights were not trained on."""
    if targets := tuple(view for view in scene.test_views if view not in trained_views):
        return targets
    untrained = tuple(view for view in range(len(scene)) if view not in trained_views)
    raise UserError(
        f"The weights were trained on every test view of {scene.name}. "
        f"Set scene.targets; the views that they were not trained on are {untrained!s:.200}."
    )


def _read_record(config: ModelConfig) -> TrainingRecord:
    """Published weights have none, and a custom loader's file may be of any format."""
    try:
        path = locate_path(config.weights, "model.weights")
    except UserError:  # A custom loader may read other URLs. `load_model` reports the error.
        return TrainingRecord()
    has_record = config.weights and (path.is_dir() or (path.is_file() and not config.loader))
    return read_training_record(path) if has_record else TrainingRecord()


def _select_sources(
    config: Config, scene: Scene, targets: tuple[int, ...], target: int
) -> tuple[int, ...]:
    count, norm, is_loaded = config.scene.num_sources, config.scene.source_norm, config.attack.load
    scene.check_view_index(target)
    indices = read_saved_source_indices(config, target) if is_loaded else config.scene.sources
    if not indices:
        if config.attack.scope == "view":
            return scene.nearest_sources(target, count, norm)
        return scene.central_sources(count, norm, exclude=targets)
    field = "attack.load" if is_loaded else "scene.sources"
    for index in indices:
        scene.check_view_index(index, field)
    if target in indices:
        raise UserError(f"{field}: view {target} is a target too. Choose other scene.targets.")
    if not is_loaded and (test_views := sorted(set(indices) & set(scene.test_views))):
        raise UserError(
            f"scene.sources has the test views {test_views}, which are never sources. "
            "Choose other views, or set another split in scene.splits."
        )
    if len(indices) != count:
        raise UserError(f"scene.sources must list scene.num_sources={count} views.")
    return indices


def _load_or_initialize_model(config: ModelConfig, seed: int) -> Model:
    options: dict[str, Any] = {
        "samples": config.samples,
        "pad": config.pad,
        "background": config.background,
    }
    options["trained_samples"] = config.trained_samples if config.weights else -1
    options = {name: value for name, value in options.items() if value >= 0}
    if config.loader is None and config.weights:
        return load_model(config.weights, **dict[str, Any](config.options) | options)
    if config.loader is None:
        return new_model(config.network, jax.random.key(seed), **dict(config.options) | options)
    if options:
        raise UserError(f"model.{min(options)} is set, but a model.loader takes only the weights.")
    model = config.loader(config.weights)
    if not isinstance(model, Model):
        raise UserError(
            f"model.loader must return a nerfool_jax.Model, not {type(model).__name__}."
        )
    return model
