"""Copies a directory of photographs into a scene, converting the formats that scenes lack."""

import hashlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from nerfool_jax.errors import UserError
from nerfool_jax.reconstruction.unposed_images import JPEG_OPTIONS
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.image_io import (
    IMAGE_SUFFIXES,
    MAX_PIXELS,
    PRIMARY_SUFFIXES,
    convert_to_rgb,
    read_image_size,
)

MAX_PHOTOGRAPH_COUNT = 1000
HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
PHOTOGRAPH_SUFFIXES = IMAGE_SUFFIXES | HEIF_SUFFIXES | {".avif"}
CONVERTED_FORMATS = ("AVIF",)
# Hidden directories, file managers' thumbnails, and the derived images of an existing scene.
IGNORED_DIRECTORY = re.compile(r"\..*|__MACOSX|@eaDir|images_\d+|(masks?|depths?)(_\d+)?", re.I)
# Backslashes, which scene readers take for separators, control characters and undecodable bytes.
UNSAFE_CHARACTER = re.compile(r"[\\\x00-\x1f\x7f\udc80-\udcff]")


def list_photographs(directory: Path, marker_name: str) -> tuple[list[Path], dict[str, str]]:
    """Returns the sorted photographs below `directory`, and {name: reason} for the other entries.

    A subdirectory that contains the file `marker_name` is an earlier output, and is skipped.
    """
    files, skipped = [], {}
    for parent, directory_names, file_names in os.walk(directory, onerror=_raise_error):
        for path in [Path(parent, name) for name in directory_names]:
            if IGNORED_DIRECTORY.fullmatch(path.name) or (path / marker_name).exists():
                directory_names.remove(path.name)
                skipped[_get_safe_name(path, directory)] = "directory of derived or hidden files"
            elif path.is_symlink():
                skipped[_get_safe_name(path, directory)] = "symbolic link to a directory"
        for path in (Path(parent, name) for name in file_names if not name.startswith(".")):
            if path.suffix.lower() in PHOTOGRAPH_SUFFIXES and path.is_file():
                files.append(path)
            else:
                skipped[_get_safe_name(path, directory)] = "not a supported image file"
        if len(files) > MAX_PHOTOGRAPH_COUNT:
            raise UserError(
                f"{directory} has over {MAX_PHOTOGRAPH_COUNT:,} photographs. Select fewer, or run "
                "COLMAP itself and pass its output as scene.path."
            )
    if not files:
        raise UserError(
            f"{directory} has no photographs ({' '.join(sorted(PHOTOGRAPH_SUFFIXES))}). "
            "For a video, pass the file itself."
        )
    return sorted(files), dict(sorted(skipped.items()))


def import_photographs(
    files: list[Path], directory: Path, image_directory: Path, listener: Listener
) -> tuple[dict[str, str], dict[str, str]]:
    """Copies `files` to `image_directory`, under their paths relative to `directory`.

    Returns:
        {name: original name} for the written images, and {original name: reason} for the others.
    """
    formats = _load_converted_formats(files)
    original_names, skipped, digests, stems = {}, {}, set(), set()
    # PNG and JPEG come first, so that an export of both IMG.HEIC and IMG.JPG keeps the JPEG.
    files = sorted(files, key=lambda file: file.suffix.lower() not in PRIMARY_SUFFIXES)
    for index, file in enumerate(files):
        listener.task("Copying photographs", index, len(files))
        original_name = _get_safe_name(file, directory)
        copy = image_directory / original_name
        copy.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
        if digest in digests:  # A test view's duplicate would be its own source view.
            skipped[original_name] = "duplicate of another file"
            continue
        is_scene_image = _is_scene_image(file)
        is_primary = is_scene_image and file.suffix.lower() in PRIMARY_SUFFIXES
        if not is_primary and copy.with_suffix("") in stems:
            skipped[original_name] = "same name as a file in another format"
            continue
        if is_scene_image:
            shutil.copyfile(file, copy)
        elif not _convert_to_jpeg(file, copy := copy.with_suffix(".jpg"), formats):
            skipped[original_name] = f"damaged, or over {MAX_PIXELS:,} pixels"
            continue
        digests.add(digest)
        stems.add(copy.with_suffix(""))
        original_names[copy.relative_to(image_directory).as_posix()] = original_name
    return dict(sorted(original_names.items())), skipped


def _raise_error(error: OSError) -> None:
    raise error


def _get_safe_name(path: Path, directory: Path) -> str:
    name = path.relative_to(directory).as_posix()
    return UNSAFE_CHARACTER.sub(lambda match: quote(os.fsencode(match[0])), name)


def _load_converted_formats(files: list[Path]) -> tuple[str, ...]:
    """Returns Pillow's names of the formats to convert. HEIF data may be named .jpg, too."""
    try:
        import pillow_heif
    except ImportError as error:
        for file in (file for file in files if file.suffix.lower() in HEIF_SUFFIXES):
            raise UserError(
                f"{file} needs pillow-heif, which is not installed. Run pip install pillow-heif."
            ) from error
        return CONVERTED_FORMATS
    pillow_heif.register_heif_opener()
    return (*CONVERTED_FORMATS, "HEIF")


def _is_scene_image(file: Path) -> bool:
    try:
        return file.suffix.lower() in IMAGE_SUFFIXES and bool(read_image_size(file))
    except UserError:
        return False


def _convert_to_jpeg(file: Path, copy: Path, formats: tuple[str, ...]) -> bool:
    """Writes `copy` with the EXIF and color profile of `file`. Returns False if unreadable."""
    try:
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                return False
            rgb = convert_to_rgb(image, white_background=False)
            metadata = {
                key: image.info[key] for key in ("exif", "icc_profile") if image.info.get(key)
            }
    except OSError, EOFError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError:
        return False
    rgb.save(copy, **metadata, **JPEG_OPTIONS)
    return True
