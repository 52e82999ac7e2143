"""Parses locations, which are local paths or storage URLs."""

import os
import re
from pathlib import Path
from typing import cast

from nerfool_jax.errors import UserError

# By URL scheme, the extra that installs its fsspec file system.
REMOTE_EXTRAS = {"gs": "gcs", "s3": "s3"}
# `Path` collapses the two slashes, so a known scheme is also recognized with one.
URL = re.compile(r"([a-zA-Z][\w+.-]+)://|(gs|s3|file):/")
# fsspec expands glob patterns when it deletes, and chains file systems at "::".
PLAIN_URL = re.compile(r"\w+://(?!.*(::|//|/\.\.?(/|$)))[^/*?\[\]#\\][^*?\[\]#\\]*")


def is_remote(path: object) -> bool:
    """Returns whether `path`, a result of `parse_path`, is in object storage."""
    return not isinstance(path, Path)


def parse_path(location: str | Path, field: str) -> Path:
    """Returns the path of `location`, without accessing it. `field` names it in error messages.

    A path in object storage is a `UPath`, which has `Path`'s methods. Its `mkdir` creates buckets
    and its `rmdir` is recursive, so write and delete only through `storage.atomic_write`.
    """
    text = str(location)
    if not (match := URL.match(text)):
        return Path(text).expanduser()
    scheme = match[1] or match[2]
    if scheme == "file":
        try:
            return Path.from_uri(text)
        except ValueError:
            raise UserError(f"{field}: {text} must have the form file:///ABSOLUTE/PATH.") from None
    if scheme not in REMOTE_EXTRAS:
        raise UserError(f"{field}: {text} must be a path, or a gs://, s3:// or file:// URL.")
    if not PLAIN_URL.fullmatch(text):
        raise UserError(
            f"{field}: {text} must have the form {scheme}://BUCKET/PATH, "
            "without empty or dot components, and without any of * ? [ ] # \\ ::"
        )
    from upath import UPath  # Slow to import, and not needed for local paths.

    # The default client adds gRPC calls for zonal buckets, which no emulator can test.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    try:
        # Cached listings would hide what another job writes.
        path = UPath(text.rstrip("/"), use_listings_cache=False)
        _ = path.fs
    except ImportError as error:
        raise UserError(
            f"{field}: {scheme}:// needs an extra. In the checkout, run: "
            f"pip install '.[{REMOTE_EXTRAS[scheme]}]'"
        ) from error
    return cast(Path, path)


def parse_local_path(location: str | Path, field: str) -> Path:
    """Like `parse_path`, for a `field` that does not support object storage."""
    if URL.match(str(location)) and not str(location).startswith("file:"):
        raise UserError(f"{field}: {location} is a URL, but this command needs a local path.")
    return parse_path(location, field)
