"""Caches inputs from object storage on the local disk, where the readers can open them."""

import hashlib
import shutil
from pathlib import Path

import filelock

from nerfool_jax.errors import UserError
from nerfool_jax.storage.atomic_write import atomic_output, get_cache_directory
from nerfool_jax.storage.paths import is_remote, parse_path
from nerfool_jax.storage.remote import download_object, list_objects, run_transfers

# The keys under which Cloud Storage and S3 report an object's version.
VERSION_KEYS = ("generation", "md5Hash", "crc32c", "ETag")


def locate_path(location: str | Path, field: str) -> Path:
    """Returns the local path of `location`. For a remote file or directory, that is a cached copy.

    The copy is named after the version of every object, so it is never stale, and it does not
    change under a running job. `field` names `location` in error messages.
    """
    if not is_remote(source := parse_path(location, field)):
        return source
    objects = list_objects(source)
    if not objects:
        raise UserError(f"{field}: {source} does not exist.")
    root = get_cache_directory() / "remote"
    stored_files = {
        name: root
        / "objects"
        / _hash_text(str(source), name, info["size"], *map(info.get, VERSION_KEYS))
        for name, info in objects.items()
    }
    digest = _hash_text(sorted(file.name for file in stored_files.values()))
    copy = root / digest / (source.name or "bucket")

    def fetch_object(name: str) -> None:
        with atomic_output(stored_files[name]) as temporary_path:
            download_object(source / name if name else source, temporary_path)

    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / f".{digest}.lock"):  # A host may run one process per GPU.
        if copy.exists():
            return copy
        missing_names = [name for name, file in stored_files.items() if not file.exists()]
        byte_count = sum(objects[name]["size"] for name in missing_names)
        if byte_count > (free_byte_count := shutil.disk_usage(root).free):
            raise UserError(
                f"{field}: {source} needs {byte_count / 1e9:.1f} GB in {root}, which has "
                f"{free_byte_count / 1e9:.1f} GB free. Set NERFOOL_CACHE to a larger disk."
            )
        run_transfers(fetch_object, missing_names)
        with atomic_output(copy) as temporary_path:
            for name, file in stored_files.items():  # Links, so versions share unchanged objects.
                (temporary_path / name).parent.mkdir(parents=True, exist_ok=True)
                (temporary_path / name).hardlink_to(file)
    return copy


def _hash_text(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
