"""Builds the training data loader from a config, and hashes the training data."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfool_jax.config import Config
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.hashing import hash_files, hash_scene_directory
from nerfool_jax.scenes.loading import apply_scene_options, list_scenes, load_scene
from nerfool_jax.scenes.packing import INDEX_FILE, PackIndex, read_pack_index, read_packed_scene
from nerfool_jax.scenes.procedural.generation import parse_scene_indices
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.scenes.signature import compute_signature, signatures_match
from nerfool_jax.storage.remote_cache import locate_path
from nerfool_jax.training.data_loader import READER_THREAD_COUNT, Collection, DataLoader
from nerfool_jax.training.example_sampler import ExampleSampler

SCENE_CACHE_SIZE = 1024  # Per collection. A cached scene holds its cameras, not its images.


def make_data_loader(
    config: Config, inputs: Inputs, listener: Listener | None = None
) -> DataLoader:
    """Returns a loader for `train.data`, or for `inputs.scene` if that is empty.

    One scene per collection is validated now, and the others when they are first sampled.
    `listener` is notified once of each scene that is skipped as too small.
    """
    size = inputs.scene.cameras.size
    height, width = config.train.crop or size
    if config.train.data:
        collections = [_open_collection(config, inputs, *entry) for entry in config.train.data]
    else:
        scene = _hold_out_validation_views(inputs.scene, inputs)
        collections = [Collection(1.0, 1, lambda _: scene)]
        height, width = min(height, size[0]), min(width, size[1])
    sampler = ExampleSampler(
        (height, width),
        config.train.rays,
        config.scene.num_sources,
        config.scene.source_norm,
        config.train.flip,
    )
    data_loader = DataLoader(collections, sampler, config.seed)
    for collection in collections:
        data_loader.sample_scene(collection, np.random.default_rng(0))
    report_once = functools.cache((listener or Listener()).note)
    return replace(data_loader, on_skip=report_once)


def hash_training_data(config: Config, inputs: Inputs) -> list[str]:
    """Returns one digest per collection, of its contents and independent of its path."""
    if config.train.data:
        return [hash_collection(path) for path, _, _ in config.train.data]
    scene = inputs.scene  # A generated scene has no files, and its cameras identify it.
    return [hash_files([scene.files[view] for view in scene.known_views() if scene.files])]


def hash_collection(collection: str, scene_digests: list[str] | None = None) -> str:
    """Returns a digest of the scenes of `collection`, which packing does not change.

    `scene_digests` is the result of `hash_collection_scenes`, if the caller has it already.
    """
    if scene_indices := parse_scene_indices(collection):
        return repr(scene_indices)
    if pack := _find_pack(collection):
        return pack[1].source_digest
    return "".join(scene_digests or hash_collection_scenes(collection))


def hash_collection_scenes(collection: str) -> list[str]:
    """Returns a digest for each path that `list_scenes` returns."""
    paths = list_scenes(collection)
    if parse_scene_indices(collection):
        return list(map(str, paths))
    with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
        return list(executor.map(hash_scene_directory, map(Path, paths)))


def list_scene_names(collection: str) -> list[str]:
    """Returns the last component of each scene's path, before any packing."""
    if pack := _find_pack(collection):
        return [entry.name.removeprefix("generated-") for entry in pack[1].scenes]
    return [Path(scene).name for scene in list_scenes(collection)]


def _find_pack(collection: str) -> tuple[Path, PackIndex] | None:
    if parse_scene_indices(collection):
        return None
    directory = locate_path(collection, "train.data")
    index = read_pack_index(directory / INDEX_FILE)
    return (directory, index) if index else None


def _open_collection(
    config: Config, inputs: Inputs, path: str, weight: float, factor: float
) -> Collection:
    if pack := _find_pack(path):
        directory, index = pack
        if index.factor != factor:
            raise UserError(
                f"train.data gives {path} the factor {factor:g}, but it was packed at "
                f"{index.factor:g}. Use that factor, or pack the collection again."
            )
        readers = [functools.partial(read_packed_scene, directory, entry) for entry in index.scenes]
    else:
        readers = [functools.partial(load_scene, scene, factor) for scene in list_scenes(path)]

    @functools.lru_cache(SCENE_CACHE_SIZE)
    def open_cached_scene(scene_index: int) -> Scene:
        scene = apply_scene_options(
            readers[scene_index](),
            view_margins=config.scene.view_margins,
            splits=config.scene.splits,
        )
        return _hold_out_validation_views(scene, inputs)

    return Collection(weight, len(readers), open_cached_scene)


def _hold_out_validation_views(scene: Scene, inputs: Inputs) -> Scene:
    """If `scene` is the validation scene, adds the validation targets to its test views."""
    if not signatures_match(compute_signature(scene), compute_signature(inputs.scene)):
        return scene
    test_views = *scene.test_views, *inputs.scene.test_views, *inputs.sources
    return replace(scene, test_views=test_views)
