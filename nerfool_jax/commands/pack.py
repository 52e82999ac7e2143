"""The `pack` command: decodes and resizes the collections of `train.data` once."""

import functools
import hashlib
import os
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from nerfool_jax.builders.dataset import hash_collection, hash_collection_scenes
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.config import Config
from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes import packing
from nerfool_jax.scenes.loading import list_scenes, load_scene
from nerfool_jax.scenes.packing import PackedScene, PackIndex
from nerfool_jax.storage.atomic_write import atomic_output, write_bytes_atomically
from nerfool_jax.storage.listing import list_files
from nerfool_jax.storage.paths import parse_path


def pack_collections(
    config: Config, output_dir: str, overwrite: bool, listener: Listener
) -> tuple[tuple[str, float, float], ...]:
    """Packs each collection into a subdirectory, and returns the `train.data` that reads them.

    Args:
        config: Its `train.data` names the collections and their downscale factors.
        output_dir: A path or a storage URL. Scenes that are there already are not packed again.
        overwrite: Whether to replace the index of a different collection.
        listener: Receives the progress.
    """
    if not config.train.data:
        raise UserError("train.data is empty. Fine-tuning on one scene needs no packing.")
    root, packed_data = parse_path(output_dir, "--output-dir").absolute(), []
    with report_missing_downloads(config, "train"):
        for index, (collection, weight, factor) in enumerate(config.train.data):
            directory = root / f"{index}-{Path(collection).name}"
            _pack_collection(collection, factor, directory, overwrite, listener)
            packed_data.append((str(directory), weight, factor))
    return tuple(packed_data)


def _pack_collection(
    collection: str, factor: float, directory: Path, overwrite: bool, listener: Listener
) -> None:
    paths, scene_digests = list_scenes(collection), hash_collection_scenes(collection)
    source_digest = hash_collection(collection, scene_digests)
    stored_files, index_file = set(list_files(directory)), directory / packing.INDEX_FILE
    stored = None if overwrite else packing.read_pack_index(index_file)
    if stored and (stored.source_digest, stored.factor) != (source_digest, factor):
        raise UserError(
            f"{directory} was packed from other scenes than {collection}, or at another factor.\n"
            "Set a different --output-dir, or give --overwrite to update it."
        )
    entries: list[PackedScene] = []
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        pack_scene = functools.partial(_pack_scene, directory, stored_files, factor, executor)
        for path, scene_digest in zip(paths, scene_digests, strict=True):
            listener.overall(f"Packing {collection}", len(entries), len(paths))
            entries.append(pack_scene(path, scene_digest))
            if entries[-1].skip_reason:
                listener.note(f"Skipping a training scene: {entries[-1].skip_reason}")
    listener.overall(f"Packed {collection}", len(paths), len(paths))
    index = PackIndex(source_digest, factor, tuple(entries))
    write_bytes_atomically(index_file, index.to_json().encode())


def _pack_scene(
    directory: Path,
    stored_files: set[Path],
    factor: float,
    executor: Executor,
    path: str | Path,
    scene_digest: str,
) -> PackedScene:
    digest = hashlib.sha256(f"{scene_digest} {float(factor)}".encode()).hexdigest()[:16]
    try:
        scene = load_scene(path, factor)
    except SceneTooSmallError as error:
        return PackedScene(Path(path).name, digest, skip_reason=str(error))
    if directory / digest / packing.CAMERA_FILE not in stored_files:
        with atomic_output(directory / digest, packing.CAMERA_FILE) as temporary_path:
            packing.write_packed_scene(scene, temporary_path, executor)
    return PackedScene(scene.name, digest)
