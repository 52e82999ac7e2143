"""Resumes runs whose config.json has fingerprint version 1, with their original behavior."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nerfool_jax.builders.dataset import hash_collection, list_scene_names
from nerfool_jax.builders.inputs import open_model
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.runs.directory import find_difference
from nerfool_jax.runs.fingerprint import compute_training_fingerprint, get_default_directory
from nerfool_jax.runs.manifest import read_version_1
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.storage.paths import parse_local_path, parse_path

HASHED_VIEW_COUNT = 64


def restore_paper_recipe(config: Config, listener: Listener) -> Config:
    """Returns `config` with version 1's `:paper` settings if `output_dir` has a version 1 run.

    In version 1, the `:paper` variant sampled 512 rays without jitter.
    """
    preset = config.origin[1]["attack"] if config.origin else {}
    if not (config.output_dir and config.attack.jitter and preset.get("jitter")):
        return config
    if not read_version_1(parse_local_path(config.output_dir, "output_dir")):
        return config
    ray_count = 512 if config.attack.rays == preset["rays"] == 800 else config.attack.rays
    listener.note(
        f"The run in {config.output_dir} keeps attack.jitter=False and attack.rays={ray_count}."
    )
    return replace_fields(config, {"attack.jitter": False, "attack.rays": ray_count})


def find_version_1_training_run(
    config: Config, inputs: Inputs, group: Path | None
) -> tuple[Path, Any] | None:
    """Returns the directory and fingerprint of the version 1 run that `config` resumes, or None.

    Without an `output_dir`, it searches `group`, which defaults to results/.
    """
    directories = (
        [parse_path(config.output_dir, "output_dir")]
        if config.output_dir
        else Path(group or "results").glob("train-*")
    )
    runs = {directory: run for directory in directories if (run := read_version_1(directory))}
    if not runs:
        return None
    version_1_inputs = restore_version_1_sampling(config, inputs)
    hashed_data = _list_hashed_data(config, inputs)
    for candidate in _list_version_1_configs(config):
        fingerprint = compute_training_fingerprint(candidate, version_1_inputs, hashed_data)
        directory = next(iter(runs))
        if not config.output_dir:
            directory = Path(get_default_directory(inputs.scene, fingerprint, group))
        if directory in runs and not find_difference(runs[directory], fingerprint, config):
            break
    else:
        return None
    stored_settings = runs[directory]["train"]
    if not config.output_dir and stored_settings["steps"] != config.train.steps:
        return None
    has_same_data = all(
        _is_same_collection(stored[0], current[0])
        for stored, current in zip(stored_settings["data"], config.train.data, strict=True)
    )
    return (directory, fingerprint) if has_same_data else None


def restore_version_1_sampling(config: Config, inputs: Inputs) -> Inputs:
    """Reloads the model as version 1 did, where `model.samples` did not adjust the parameters."""
    if config.model.samples < 0 or not config.model.weights:
        return inputs
    model_config = replace(config.model, trained_samples=config.model.samples)
    return replace(inputs, model=open_model(model_config, config.seed))


def _list_version_1_configs(config: Config) -> list[Config]:
    """In version 1, the `pretrain_*` configs left `train.batch` at 0. A checkpoint has its own."""
    is_preset = config.origin and config.train.batch == config.origin[1]["train"]["batch"]
    return [config, replace_fields(config, {"train.batch": 0})] if is_preset else [config]


def _list_hashed_data(config: Config, inputs: Inputs) -> list[Any]:
    """Returns what version 1 hashed: the names of a collection's scenes, or the first images."""
    if config.train.data:
        return [list_scene_names(path) for path, _, _ in config.train.data]
    views = inputs.scene.known_views()[:HASHED_VIEW_COUNT].tolist()
    return [inputs.scene.images_uint8[view] for view in views]


def _is_same_collection(stored_path: str, path: str) -> bool:
    """Compares the contents at both paths, since version 1 stored no content hash."""
    try:
        return stored_path == path or hash_collection(stored_path) == hash_collection(path)
    except UserError:  # The collection was moved.
        return True
