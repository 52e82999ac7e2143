"""The `video` command: an attack, then clean beside attacked renders along an orbit."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nerfool_jax.builders.evaluator import make_victim
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.commands.attack import open_job
from nerfool_jax.config import Config
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.geometry.trajectories import generate_orbit_trajectory
from nerfool_jax.runs.manifest import VIDEO
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.visualization.video import check_video_encoder, compose_frame, write_video


def run_video(config: Config, *, overwrite: bool = False, listener: Listener | None = None) -> Path:
    """Returns the video file. Of a view-specific attack it shows the first target's sources."""
    listener = listener or Listener()
    check_video_encoder(config.video.format)
    parse_local_path(config.output_dir, "output_dir")  # Rejects a URL before any download.
    with report_missing_downloads(config, "video"):
        inputs = load_inputs(config, listener)
    with open_job("attack", config, overwrite, listener, inputs) as result:
        file = result.folder / f"{VIDEO}.{config.video.format}"
        frames = _render_frames(config, inputs, ResultStore(result.folder), listener)
        write_video(file, frames, config.video.rate)
    return file


def _render_frames(
    config: Config, inputs: Inputs, store: ResultStore, listener: Listener
) -> Iterator[np.ndarray]:
    (target, source_indices), frame_count = next(iter(inputs.sources.items())), config.video.frames
    victim = make_victim(config, inputs, source_indices)
    victim.set_adversarial_views(store.read_adversarial_views(target))
    cameras = generate_orbit_trajectory(inputs.scene.cameras[np.array(source_indices)], frame_count)
    reference_depth = np.asarray(store.read_render(target, "clean").depth)
    for index in range(frame_count):
        listener.overall(f"Frame {index + 1} of {frame_count}", index, frame_count)
        renders = {kind: victim.render(kind, cameras[index]) for kind in ("clean", "attacked")}
        yield compose_frame(renders, reference_depth)
