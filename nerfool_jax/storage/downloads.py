"""Published scenes and weights, downloaded by name into the user's cache on first use."""

import difflib
import hashlib
import os
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import filelock

from nerfool_jax.errors import UserError
from nerfool_jax.storage.atomic_write import (
    atomic_output,
    attribute_write_errors,
    get_cache_directory,
)
from nerfool_jax.storage.remote_cache import locate_path
from nerfool_jax.storage.transport import TransferError, download_file

MAX_UNPACKED_BYTES = 2**35
MAX_MEMBERS = 100_000


@dataclass(frozen=True)
class PublishedFile:
    """A downloadable zip archive or weights file."""

    url: str
    member: str | None = None  # For an archive, the path suffix of a file that it must contain.
    use_directory: bool = False  # Whether the name resolves to the parent directory of `member`.
    sha256: str | None = None  # Expected checksum of a weights file, if known.
    shared: str | None = None  # The cache name of an archive that several published names share.
    suffix: str = ".pth"  # The extension of a weights file.


class DownloadError(UserError):
    """A failed download. `files` maps the URL of each missing file to its path in the cache."""

    def __init__(self, cause: str, files: dict[str, Path], alternative: str = "") -> None:
        steps = "; ".join(f"{url} by hand and save it as {file}" for url, file in files.items())
        super().__init__(f"{cause}\nFetch {steps}\n{alternative}".rstrip("\n"))
        self.cause, self.files = cause, files


def resolve_path(name: str | Path, catalog: Mapping[str, PublishedFile | Path], field: str) -> Path:
    """Returns `name` if that path exists, or else the path of its `catalog` entry.

    Args:
        name: A path, a storage URL, which is copied into the cache, or a published name.
        catalog: {published name: file to download, or bundled path}.
        field: The config field, for the error message.
    """
    path = locate_path(name, field)
    if path.exists():
        return path
    if str(name) not in catalog:
        close_matches = difflib.get_close_matches(str(name), catalog, n=3, cutoff=0)
        raise UserError(
            f"{field}: {name} does not exist.\n"
            f"Give a path, or a published name such as {', '.join(close_matches)}."
        )
    entry = catalog[str(name)]
    if isinstance(entry, Path):
        return entry
    return fetch_published_file(entry.shared or str(name), entry)


def fetch_published_file(name: str, published: PublishedFile) -> Path:
    """Returns the cached path of `published`, after downloading and extracting it if necessary."""
    url, file = _get_location(name, published)
    directory = file.with_suffix("")
    if not (directory if published.member else file).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        # A concurrent process blocks on the lock, then finds the file in the cache.
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            if not file.exists() and not directory.exists():
                _download_to_cache(name, url, file, published)
            if published.member and not directory.exists():
                _verify_file(file, published, url, file)
                with zipfile.ZipFile(file) as archive, atomic_output(directory) as temporary_path:
                    archive.extractall(temporary_path)  # zipfile writes links as plain files.
    if not published.member:
        return file
    matches = sorted(directory.rglob(published.member))
    if not matches:
        raise UserError(f"{directory} lacks {published.member}. Delete it to extract it again.")
    return matches[0].parent if published.use_directory else matches[0]


def list_missing_files(catalog: Mapping[str, PublishedFile]) -> dict[str, Path]:
    """Returns {URL: path in the cache} for the entries that would have to be downloaded."""
    entries = ((name, entry) for name, entry in catalog.items() if not Path(name).exists())
    locations = (_get_location(entry.shared or name, entry) for name, entry in entries)
    return {url: f for url, f in locations if not f.exists() and not f.with_suffix("").exists()}


def _get_location(name: str, published: PublishedFile) -> tuple[str, Path]:
    """Returns the URL, and the path in the cache, where users may also put the file by hand."""
    suffix = ".zip" if published.member else published.suffix
    mirror = os.environ.get("NERFOOL_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}{suffix}" if mirror else published.url
    return url, get_cache_directory() / "published" / f"{name}{suffix}"


def _download_to_cache(name: str, url: str, file: Path, published: PublishedFile) -> None:
    partial_directory = file.with_name(f".{file.name}.partial")
    try:
        with attribute_write_errors(file):
            downloaded_file = download_file(url, partial_directory, name)
    except TransferError as error:
        raise DownloadError(f"Could not download {name} ({error}).", {url: file}) from error
    try:
        _verify_file(downloaded_file, published, url, file)
        downloaded_file.replace(file)
    finally:
        shutil.rmtree(partial_directory)


def _verify_file(file: Path, published: PublishedFile, url: str, destination: Path) -> None:
    defect = (
        _find_zip_defect(file, published.member)
        if published.member
        else _find_checkpoint_defect(file, published.sha256)
    )
    if defect:
        raise DownloadError(
            f"{destination.name} is not the published file: {defect}.", {url: destination}
        )


def _find_zip_defect(file: Path, member: str) -> str | None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            paths = [PureWindowsPath(member.filename) for member in members]  # Either separator.
            if any(path.anchor or ".." in path.parts for path in paths):
                return "it has paths outside its root directory"
            if len(members) > MAX_MEMBERS or sum(m.file_size for m in members) > MAX_UNPACKED_BYTES:
                return f"it exceeds {MAX_MEMBERS:,} files or {MAX_UNPACKED_BYTES // 2**30} GiB"
            if not any(path.match(member) for path in paths):
                return f"it contains no {member}"
            return "it is damaged" if archive.testzip() else None
    except Exception:  # zipfile raises many exception types on corrupt data.
        return "it is not a readable zip"


def _find_checkpoint_defect(file: Path, sha256: str | None) -> str | None:
    with file.open("rb") as data:
        if sha256:
            matches = hashlib.file_digest(data, "sha256").hexdigest() == sha256
            return None if matches else "its checksum differs"
        magic_bytes = data.read(2)
    # A zip or a pickle. A host that refuses a download may send a web page instead.
    return None if magic_bytes.startswith((b"PK", b"\x80")) else "it is not a PyTorch checkpoint"
