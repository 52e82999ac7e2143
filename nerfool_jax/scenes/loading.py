"""Loads a `Scene` from a directory in any supported format, or by its published name."""

import mimetypes
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfool_jax.config import SceneConfig, Split
from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import wrap_parse_errors
from nerfool_jax.scenes.capture import Capture
from nerfool_jax.scenes.formats import FORMATS, colmap
from nerfool_jax.scenes.ignored_fields import describe_ignored_files
from nerfool_jax.scenes.image_io import MAX_SIDE, MIN_SIDE, format_size
from nerfool_jax.scenes.preprocessing import preprocess_capture
from nerfool_jax.scenes.procedural import generation
from nerfool_jax.scenes.published import PUBLISHED, SIGNATURES
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.scenes.signature import compute_signature, signatures_match
from nerfool_jax.storage.downloads import resolve_path

CAMERA_FILE_HINT = (
    "poses_bounds.npy, transforms.json, COLMAP's sparse/0, or another format of docs/scenes.md"
)


def load_scene(
    path: str | Path,
    factor: float | None = SceneConfig.factor,
    size: Sequence[int] | None = None,
    *,
    format: str = "",
    depth_range: Sequence[float] = (),
    view_margins: Sequence[float] = (),
    splits: Sequence[Split] = (),
) -> Scene:
    """Loads a scene's cameras. Images are decoded lazily, and the scene directory is not modified.

    Args:
        path: A directory, a published name such as "llff/fern", or "generated/INDEX".
        factor: Downscale factor relative to the resolution recorded with the poses. None selects
            the largest stored resolution.
        size: Exact (height, width) in pixels, or (maximum longer side,). Overrides `factor`.
        format: Format to read if the directory contains several. Defaults to the first detected.
        depth_range: (near, far) for all views, in the units of the camera file.
        view_margins: (near, far) multipliers. If given, each view's depth range is its bounds
            times these, instead of the format's default range.
        splits: (name, view_count, test_views, source_views) entries. One replaces the default
            split if `view_count` matches, and `name` is the scene's name or that of a published
            scene with the same poses.

    Raises:
        UserError: If an argument or a file of the scene is invalid.
    """
    if factor is not None and not factor >= 1:
        raise UserError(f"scene.factor must be at least 1, not {factor}.")
    if scene_indices := generation.parse_scene_indices(path):
        if len(scene_indices) > 1:
            raise UserError(f"scene.path: {path} is a collection. Give one of its scenes.")
        scene = generation.generate_scene(scene_indices[0], factor, size)
    else:
        scene = _read_directory(
            resolve_path(path, PUBLISHED, field="scene.path"), format, factor, size
        )
    if not all(MIN_SIDE <= side <= MAX_SIDE for side in scene.cameras.size):
        raise UserError(
            f"scene.{'size' if size else 'factor'} gives {format_size(scene.cameras.size)} for "
            f"{path}, but each side must be from {MIN_SIDE} to {MAX_SIDE} pixels."
        )
    return apply_scene_options(scene, depth_range, view_margins, splits)


def apply_scene_options(
    scene: Scene,
    depth_range: Sequence[float] = (),
    view_margins: Sequence[float] = (),
    splits: Sequence[Split] = (),
) -> Scene:
    """Returns `scene` with those arguments of `load_scene` applied."""
    if depth_range:
        if not 0 < depth_range[0] < depth_range[1]:
            raise UserError(f"scene.depth_range must have 0 < near < far, not {depth_range}.")
        scene = _replace_depth_range(scene, np.multiply(depth_range, scene.unit))
    elif view_margins:
        scene = _replace_depth_range(scene, scene.bounds * view_margins)
    if scene.depth_source and not depth_range:
        note = (
            f"Rendering depths {scene.format_depth_range()}, {scene.depth_source}. "
            "Set scene.depth_range to override them."
        )
        scene = replace(scene, notes=(*scene.notes, note))
    signature = compute_signature(scene)
    published_names = [n for n, known in SIGNATURES.items() if signatures_match(known, signature)]
    for name, view_count, test_views, source_views in splits:
        if name in (scene.name, *published_names) and view_count == len(scene):
            scene = replace(scene, test_views=test_views, source_views=source_views)
    return scene


def list_scenes(collection: str, field: str = "train.data") -> Sequence[str | Path]:
    """Returns the scene paths in a collection, each of which `load_scene` accepts.

    Args:
        collection: A directory of scenes, a range such as "generated/100-199", or a single scene.
        field: Config field that `collection` came from, for error messages.
    """
    if scene_indices := generation.parse_scene_indices(collection):
        return [f"{generation.PREFIX}{index}" for index in scene_indices]
    directory = resolve_path(collection, PUBLISHED, field)
    candidates = [directory] if detect_formats(directory) else sorted(directory.glob("[!.]*"))
    scenes = {
        path: next(iter(camera_files))
        for path in candidates
        if (camera_files := detect_formats(path))
    }
    if not scenes:
        raise UserError(
            f"{field}: {directory} is neither a scene nor a directory of scenes. "
            f"A scene contains {CAMERA_FILE_HINT}."
        )
    if any(format.startswith("colmap") for format in scenes.values()):
        colmap.import_pycolmap()  # Import on the main thread, before the loader threads need it.
    return list(scenes)


def detect_formats(directory: Path) -> dict[str, Path]:
    """Returns {format name: camera file} for the formats in `directory`, in priority order."""
    camera_files = {name: format.find(directory) for name, format in FORMATS.items()}
    return {name: file for name, file in camera_files.items() if file}


def _replace_depth_range(scene: Scene, ranges: np.ndarray) -> Scene:
    ranges = np.broadcast_to(ranges, (len(scene), 2)).astype(np.float32)
    return replace(scene, cameras=scene.cameras.replace(depth_range=ranges))


def _describe_non_scene(path: Path) -> str:
    """Returns why `path`, in which no format was detected, cannot be loaded, and the remedy."""
    hint = f"Set it to the directory that contains {CAMERA_FILE_HINT}."
    if path.is_dir() and not any(path.iterdir()):
        return f"{path} is empty. {hint}"
    children = (child for name in ("[!.]*/", "Rectified/*/") for child in sorted(path.glob(name)))
    if child := next(filter(detect_formats, children), None):
        hint = f"Set it to one of the scenes inside, such as {child}."
    for source in (path, path / "images"):
        # The media type covers formats that only `reconstruct` decodes, such as HEIC and video.
        media_type, files = (
            ("image/", source.glob("[!.]*")) if source.is_dir() else ("video/", [source])
        )
        if any((mimetypes.guess_file_type(file)[0] or "").startswith(media_type) for file in files):
            return (
                f"{path} is not a scene: it has no camera poses. {hint}\n"
                f"To estimate poses, run: nerfool reconstruct {shlex.quote(str(source))} "
                "--output-dir DIR"
            )
    return f"{path} is not a scene. {hint}"


def read_capture(directory: Path, format: str = "") -> tuple[Capture, str, Path]:
    """Returns the capture in `directory`, the name of its format, and its camera file.

    `format` selects among several formats, and defaults to the first detected.
    """
    camera_files = detect_formats(directory)
    if not camera_files:
        raise UserError(f"scene.path: {_describe_non_scene(directory)}")
    format = format or next(iter(camera_files))
    if format not in camera_files:
        raise UserError(
            f"scene.format is {format!r}, but {directory} contains {' and '.join(camera_files)}."
        )
    with wrap_parse_errors(camera_files[format]):
        capture = FORMATS[format].read(directory, camera_files[format])
        notes = describe_ignored_files(directory, capture.image_sets[0][0].parent)
    return replace(capture, notes=[*notes, *capture.notes]), format, camera_files[format]


def _read_directory(
    directory: Path, format: str, factor: float | None, size: Sequence[int] | None
) -> Scene:
    capture, format, camera_file = read_capture(directory, format)
    with wrap_parse_errors(camera_file):
        return replace(preprocess_capture(directory, capture, factor, size), format=format)
