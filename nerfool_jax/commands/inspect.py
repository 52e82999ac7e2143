"""The `inspect` command: summarizes a scene, checks its poses and plots its cameras."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nerfool_jax.evaluation.pose_check import check_poses, compute_checked_size
from nerfool_jax.scenes.image_io import format_size
from nerfool_jax.scenes.loading import detect_formats, load_scene
from nerfool_jax.scenes.preprocessing import resample_scene
from nerfool_jax.storage.atomic_write import write_bytes_atomically
from nerfool_jax.visualization.camera_plot import plot_cameras

MAX_LISTED_VIEW_COUNT = 30


def inspect_scene(
    path: str, plot_file: Path | None, format: str = "", depth_range: Sequence[float] = ()
) -> list[tuple[str, str]]:
    """Writes the camera plot, and returns the scene's summary as (label, text) rows.

    Args:
        path: The scene's directory or published name.
        plot_file: The PNG to write. Defaults to results/cameras-NAME.png.
        format: The scene format. Detected if empty.
        depth_range: (near, far) in scene units. Taken from the scene if empty.
    """
    scene = load_scene(path, factor=None, format=format, depth_range=depth_range)
    size, formats = np.array(scene.cameras.size), detect_formats(Path(path).expanduser())
    # Undistorting at full resolution would take seconds per image.
    checked_scene = resample_scene(scene, compute_checked_size(scene)) if scene.stored else scene
    pose_diagnosis = check_poses(checked_scene).description

    plot_file = plot_file or Path("results") / f"cameras-{scene.name}.png"
    write_bytes_atomically(plot_file, plot_cameras(scene))
    other_formats = ", ".join(name for name in formats if name != scene.format)
    test_labels = [str(view) for view in scene.test_views[:MAX_LISTED_VIEW_COUNT]]
    test_labels += ["..."] * (len(scene.test_views) > MAX_LISTED_VIEW_COUNT)
    file_range = f", {scene.files[0].name} to {scene.files[-1].name}" if scene.files else ""
    fields_of_view = np.degrees(2 * np.arctan(size[1] / 2 / scene.cameras.focal[:, 0]))
    return [
        ("Format", scene.format + (f" (also detected: {other_formats})" if other_formats else "")),
        ("Views", f"{len(scene)}{file_range}"),
        ("Size", f"up to {format_size(scene.cameras.size)}, at scene.factor={scene.factor:.3g}"),
        ("Field of view", f"{np.median(fields_of_view):.0f} degrees horizontally"),
        ("Depths", scene.format_depth_range()),
        ("Test views", f"{len(scene.test_views)}: {' '.join(test_labels)}"),
        ("Source views", str(len(scene.source_views))),
        *(("Note", note) for note in scene.notes),
        ("Poses", pose_diagnosis),
        ("Camera plot", str(plot_file)),
    ]
