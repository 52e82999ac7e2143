"""Matches the image names in a camera file to files on disk. Ambiguous matches are errors."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.scenes.capture import check_view_count
from nerfool_jax.scenes.image_io import (
    IMAGE_FORMAT_NAMES,
    IMAGE_SUFFIXES,
    PRIMARY_SUFFIXES,
    list_images,
    prefer_primary_images,
)

# Formats that a camera file may still name after the images were converted from them.
CONVERTED_SUFFIXES = (IMAGE_SUFFIXES - PRIMARY_SUFFIXES) | {
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".exr", ".gif", ".tga", ".ppm", ".pgm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
}


@dataclass(frozen=True)
class ImageMatches:
    """The result of `match_images_by_name`."""

    indices: list[int]  # Indices of the names that have an image file.
    image_sets: list[list[Path]]  # The matched files, then each complete downscaled set.
    missing_image_notes: list[str]  # At most one warning, about names without a file.
    missing_pose_notes: list[str]  # At most one warning, about files without a name.

    @property
    def notes(self) -> list[str]:
        """All warnings about skipped views and images."""
        return self.missing_image_notes + self.missing_pose_notes


def list_image_directories(directory: Path) -> list[Path]:
    """Returns `images/` and each `images_N/` in `directory`, by increasing downscale factor N."""
    matches = (
        re.fullmatch(r"images(?:_(\d+))?", child.name, re.I) for child in directory.iterdir()
    )
    by_factor = sorted((int(match[1] or 0), directory / match[0]) for match in matches if match)
    return [path for _, path in by_factor if path.is_dir()]


def find_image_directory(directory: Path, names: Sequence[str]) -> Path:
    """Returns the first of the subdirectories `names` that exists, or else the first."""
    return next(filter(Path.is_dir, (directory / name for name in names)), directory / names[0])


def match_images_by_name(
    directory: Path, names: Sequence[str], camera_file: Path, sort: bool = True
) -> ImageMatches:
    """Finds the image file of each name, and skips the names that have none.

    Args:
        directory: Scene directory.
        names: Image paths relative to `directory`, in POSIX or Windows syntax. Case, Unicode
            normalization and the suffix may differ from the file's.
        camera_file: File that lists `names`, for messages.
        sort: Whether to order the matches by file path. Otherwise they keep the order of `names`.

    Raises:
        UserError: If no name matches, a name is ambiguous or outside `directory`, or two names
            match the same file.
    """
    check_view_count(camera_file, len(names))
    resolver = _ImageResolver(directory, camera_file)
    paths = [PureWindowsPath(name) for name in names]
    candidate_sets = [[resolver.resolve_image(path) for path in paths]]
    if not any(candidate_sets[0]):
        candidate_sets = [[resolver.resolve_image(path, strip_prefix=True) for path in paths]]
    for downscaled_directory in list_image_directories(directory):
        if "_" in downscaled_directory.name:
            redirected = (_redirect_path(path, downscaled_directory.name) for path in paths)
            candidate_sets.append([resolver.resolve_image(path) for path in redirected])
    files = max(candidate_sets, key=any)  # The first set with at least one match.
    indices = [i for i, file in enumerate(files) if file]
    if not indices:
        raise SceneTooSmallError(
            f"{camera_file}: none of its {len(names)} images is in {directory}, as "
            f"{IMAGE_FORMAT_NAMES}. The first is {names[0]!r:.120}."
        )
    if sort:
        indices.sort(key=lambda i: str(files[i]))
    _check_distinct_files([files[i] for i in indices], [names[i] for i in indices], camera_file)
    image_sets = [
        [file for i in indices if (file := candidates[i])] for candidates in candidate_sets
    ]
    image_sets = [image_set for image_set in image_sets if len(image_set) == len(indices)]

    missing = [name for name, file in zip(names, files, strict=True) if not file]
    suffixes = PRIMARY_SUFFIXES | {file.suffix.lower() for file in image_sets[0]}
    sibling_images = {
        file
        for parent in {f.parent for f in image_sets[0]}
        for file in list_images(parent)
        if file.suffix.lower() in suffixes
    }
    unposed = sorted(file.name for file in sibling_images - set(image_sets[0]))
    return ImageMatches(
        indices,
        image_sets,
        _format_skip_notes(
            missing, f"of the {len(names)} views in {camera_file.name} (no image file)"
        ),
        _format_skip_notes(unposed, "of the images (no pose)"),
    )


def _format_skip_notes(skipped: Sequence[str], description: str) -> list[str]:
    return [f"Skipped {len(skipped)} {description}, such as {skipped[0]:.120}."] if skipped else []


def _redirect_path(path: PureWindowsPath, directory_name: str) -> PureWindowsPath | None:
    """Returns `path` with `images/` replaced by `directory_name`; None without `images/`."""
    parts = [part.lower() for part in path.parts]
    if "images" not in parts:
        return None
    return PureWindowsPath(directory_name, *path.parts[parts.index("images") + 1 :])


def _check_distinct_files(
    files: Sequence[Path | None], names: Sequence[str], camera_file: Path
) -> None:
    first_indices: dict[Path | None, int] = {}
    for i, file in enumerate(files):
        if first_indices.setdefault(file, i) != i:
            raise UserError(
                f"{camera_file} has two poses for {file}: {names[first_indices[file]]!r:.80} and "
                f"{names[i]!r:.80}. Remove one."
            )


def normalize_image_path(name: str) -> str:
    """Returns a key for `name` that ignores separator style, case, Unicode form and suffix."""
    return _fold_name(_strip_image_suffix(PureWindowsPath(name).as_posix()))


def _fold_name(name: str) -> str:
    """Normalizes case, which Windows ignores, and accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def _get_suffix(name: str) -> str:
    return f".{name.rpartition('.')[2].lower()}" if "." in name else ""


def _strip_image_suffix(name: str) -> str:
    """Returns "a" for "a.jpg", "a.HEIC" and "a.HEIC.jpg", but "a.jpg" for the mask "a.jpg.png"."""
    for suffixes in (PRIMARY_SUFFIXES, CONVERTED_SUFFIXES):
        if _get_suffix(name) in suffixes:
            name = name.rpartition(".")[0]
    return name


def _group_by_normalized_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[normalize_image_path(path.name)].append(path)
    return groups


class _ImageResolver:
    """Resolves image paths under `root`. Each directory listing is read once and cached."""

    def __init__(self, root: Path, camera_file: Path) -> None:
        self._root, self._listed_in = root, camera_file
        self._get_subdirectories = cache(
            lambda directory: _group_by_normalized_name(filter(Path.is_dir, directory.iterdir()))
        )
        self._get_images = cache(self._list_images)

    def resolve_image(
        self, path: PureWindowsPath | None, strip_prefix: bool = False
    ) -> Path | None:
        """Returns the image file that `path` refers to, or None.

        `strip_prefix` also tries `path` without its leading components, which may come from
        another machine or working directory.
        """
        if path is None:
            return None
        suffix = _get_suffix(path.name)
        prefers_primary = suffix in PRIMARY_SUFFIXES or suffix not in IMAGE_SUFFIXES
        images, has_duplicate_stems = self._get_images(path.parent, strip_prefix, prefers_primary)
        candidates = images.get(normalize_image_path(path.name), [])
        # With duplicate stems, a file with a different suffix may be a depth map.
        if has_duplicate_stems and suffix in IMAGE_SUFFIXES:
            candidates = [
                file for file in candidates if _fold_name(file.name) == _fold_name(path.name)
            ]
        return self._select_unique(candidates, path.name)

    def _list_images(
        self, path: PureWindowsPath, strip_prefix: bool, prefers_primary: bool
    ) -> tuple[dict[str, list[Path]], bool]:
        directory = self._resolve_directory(path, strip_prefix)
        files = list_images(directory) if directory else []
        images = _group_by_normalized_name(
            prefer_primary_images(files) if prefers_primary else files
        )
        return images, any(len(files) > 1 for files in images.values())

    def _resolve_directory(self, path: PureWindowsPath, strip_prefix: bool) -> Path | None:
        literal_path = self._root / path.as_posix()
        if (path.anchor or ".." in path.parts) and literal_path.is_dir():
            if not literal_path.resolve().is_relative_to(self._root.resolve()):
                raise UserError(
                    f"{self._listed_in} names images in {literal_path}, outside its scene. Move or "
                    "symlink their directory into the scene directory, and use relative paths."
                )
            return self._root / literal_path.resolve().relative_to(self._root.resolve())
        trailing_parts = (
            path.parts[start:] for start in range(len(path.parts) + 1 if strip_prefix else 1)
        )
        return next(filter(None, map(self._resolve_parts, trailing_parts)), None)

    def _resolve_parts(self, parts: Sequence[str]) -> Path | None:
        directory = self._root
        for part in parts:
            candidates = self._get_subdirectories(directory).get(normalize_image_path(part), [])
            if not (child := self._select_unique(candidates, part)):
                return None
            directory = child
        return directory

    def _select_unique(self, candidates: list[Path], name: str) -> Path | None:
        exact = [path for path in candidates if path.name == name]
        best = (
            exact
            or [path for path in candidates if _fold_name(path.name) == _fold_name(name)]
            or candidates
        )
        if len(best) > 1:
            raise UserError(
                f"{self._listed_in} names {name!r}, which could be {best[0]} or {best[1].name}. "
                "Remove one."
            )
        return best[0] if best else None
