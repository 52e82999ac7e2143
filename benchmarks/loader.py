"""Measures the data loader on one core, from image files and from a packed collection.

    python -m benchmarks.loader SCENE FACTOR [SCENE_COUNT ...]

The collection has SCENE_COUNT links to SCENE, and the examples are those of `pretrain_ibrnet`.
The files are in the page cache, so the disk's speed is not measured.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import nerfool_jax as nj
from benchmarks.accelerator.report import format_table
from benchmarks.timing import TIME_BUDGET_SECONDS, measure_in_subprocess
from nerfool_jax.builders.dataset import make_data_loader
from nerfool_jax.commands.pack import pack_collections
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.scenes.packing import INDEX_FILE, read_pack_index

BATCH_SIZE = 4  # One host of a TPU pod.


def load_config(collection, factor):
    flags = [f"--config.train.data={((str(collection), 1, float(factor)),)}"]
    return nj.load_config("pretrain_ibrnet", flags)


def measure_loader(collection, factor):
    """Returns the images per second in batches, after the first batch."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    config = load_config(collection, factor)
    loader = make_data_loader(config, Inputs(nj.load_scene("generated/0"), None, {}))
    with contextlib.closing(loader.iterate_batches(0, BATCH_SIZE, range(BATCH_SIZE))) as batches:
        next(batches)
        start_time, batch_count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start_time) < 5 * TIME_BUDGET_SECONDS:
            next(batches)
            batch_count += 1
    return {"rate": batch_count * BATCH_SIZE * (config.scene.num_sources + 1) / seconds}


def repeat_packed_scene(packed, directory, scene_count):
    """Makes a larger collection of hard links, without packing the same images again."""
    index = read_pack_index(packed / INDEX_FILE)
    scenes = [replace(index.scenes[0], digest=f"{i:016x}") for i in range(scene_count)]
    for scene in scenes:
        source = packed / index.scenes[0].digest
        shutil.copytree(source, directory / scene.digest, copy_function=os.link)
    (directory / INDEX_FILE).write_text(replace(index, scenes=tuple(scenes)).to_json())


def main(scene, factor, *scene_counts):
    rows = []
    with tempfile.TemporaryDirectory() as root:
        ((packed, *_),) = pack_collections(load_config(scene, factor), root, False, nj.Listener())
        for scene_count in map(int, scene_counts or (200, 2000)):
            directories = {
                kind: Path(root, f"{kind}-{scene_count}") for kind in ("files", "packed")
            }
            directories["files"].mkdir()
            for index in range(scene_count):
                (directories["files"] / str(index)).symlink_to(Path(scene).resolve())
            repeat_packed_scene(Path(packed), directories["packed"], scene_count)
            for kind, directory in directories.items():
                result = measure_in_subprocess("benchmarks.loader", "--measure", directory, factor)
                rows.append(
                    [kind, scene_count, f"{result['rate']:,.0f}", f"{result['memory']:.2f}"]
                )
    print(format_table(["From", "Scenes", "Images per second", "Peak memory, GB"], rows))


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure_loader(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
