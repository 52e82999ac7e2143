"""Times everything around the models, at the paper's size and at ten times the pixels.

    python -m benchmarks.supporting fern [NAME ...]

Compilation is excluded. The peak memory is that of the measurement's own process.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.cases import resize_scene
from benchmarks.timing import measure_in_subprocess, time_call
from nerfool_jax.builders.defense import make_defense
from nerfool_jax.config import DefenseConfig
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.runs.records import PHASES
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runtime.timing import Stopwatch
from nerfool_jax.visualization.report import write_report
from nerfool_jax.visualization.video import compose_frame, write_video

SIZES = (756, 1008), (2391, 3188)
VIEWS = 1, 2, 3, 4
FRAME_COUNT = 8


def prepare_metric(metric, scene_directory, _):
    scene = nj.load_scene(scene_directory, 1)
    return partial(metric, scene.image(1), scene.image(2))


def prepare_defenses(scene_directory, _):
    """All four in sequence, on four views."""
    defense = make_defense(DefenseConfig(noise=4, blur=1, bits=5, jpeg=75))
    return partial(
        defense, nj.load_scene(scene_directory, 1).views(VIEWS).images, jax.random.key(0)
    )


def prepare_loading(scene_directory, _):
    return lambda: nj.load_scene(scene_directory, 1).views(VIEWS)


def make_renders(scene):
    images = {"clean": scene.image(0), "attacked": scene.image(5)}
    return {kind: nj.Rendering(image, 1 + image[..., 0]) for kind, image in images.items()}


def prepare_report(scene_directory, output_directory):
    """Of one attacked view."""
    scene, store = nj.load_scene(scene_directory, 1), ResultStore(output_directory)
    scores = {"psnr": 0, "ssim": 0}
    record = {"index": 0, "sources": VIEWS, "clean": scores, "attacked": scores}
    record["seconds"] = dict.fromkeys(PHASES, 0)
    views = AdversarialViews(VIEWS, np.stack([scene.images_uint8[index] ^ 7 for index in VIEWS]))
    store.write_view(record, make_renders(scene), views)
    metrics = store.write_metrics([record])
    return partial(write_report, store, scene, nj.load_config("demo"), metrics, False)


def prepare_video(scene_directory, output_directory):
    """Composes and encodes `FRAME_COUNT` frames of a GIF."""
    renders = make_renders(nj.load_scene(scene_directory, 1))

    def generate_frames():
        for index in range(FRAME_COUNT):
            shifted = jax.tree.map(partial(np.roll, shift=index, axis=0), renders)
            yield compose_frame(shifted, np.asarray(renders["clean"].depth))

    return lambda: write_video(output_directory / "video.gif", generate_frames(), 12)


TASKS = {
    "lpips": partial(prepare_metric, nj.lpips),
    "ssim": partial(prepare_metric, nj.ssim),
    "defenses": prepare_defenses,
    "loading": prepare_loading,
    "report": prepare_report,
    "video": prepare_video,
}


def measure_task(name, scene_directory):
    nj.configure()
    with tempfile.TemporaryDirectory() as directory, Stopwatch() as stopwatch:
        run = TASKS[name](Path(scene_directory), Path(directory))
        stopwatch.finish_lap()
        seconds = time_call(lambda: jax.block_until_ready(run()))
        print(json.dumps({"seconds": seconds - stopwatch.finish_lap()["compile"]}))


def main(scene, *names):
    work_directory = Path(tempfile.gettempdir(), "nerfool-benchmarks")
    directories = [resize_scene(Path(scene), size, work_directory) for size in SIZES]
    for name in names or TASKS:
        results = (measure_in_subprocess(__spec__.name, "--task", name, d) for d in directories)
        print(name, *(f"{r['seconds']:.1f} s, {r['memory']:.1f} GB;" for r in results), flush=True)


if __name__ == "__main__":
    measure_task(*sys.argv[2:]) if sys.argv[1] == "--task" else main(*sys.argv[1:])
