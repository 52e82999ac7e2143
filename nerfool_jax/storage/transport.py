"""Transfers one file from the Hugging Face Hub, Google Drive or a plain URL, with retries."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from nerfool_jax.storage.atomic_write import DISK_FULL_ERRNOS

TIMEOUT_SECONDS = (4, 15)  # Seconds to connect, and between bytes.
RETRY_COUNT = 3
RETRY_STATUS_CODES = (429, 500, 502, 503, 504)
MAX_RETRY_DELAY = 120  # Seconds. A longer Retry-After ends the command instead.
HUB_URL = re.compile(r"https://huggingface\.co/(datasets/)?([^/]+/[^/]+)/resolve/main/(.+)")


class TransferError(Exception):
    """A failed transfer. The message gives the cause in one line."""


def download_file(url: str, directory: Path, label: str) -> Path:
    """Downloads `url` into `directory` and returns the file. `label` names the progress bar.

    An interrupted transfer leaves a partial file in `directory`, from which the next call resumes.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if match := HUB_URL.fullmatch(url):
        return _download_from_hub(match[2], match[3], "dataset" if match[1] else "model", directory)
    columns, console = (*Progress.get_default_columns(), DownloadColumn()), Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(f"Downloading {label}", total=None)
        return _download_with_gdown(
            url, directory, lambda done, total: bar.update(task, completed=done, total=total)
        )


def _download_from_hub(repository: str, name: str, repository_type: str, directory: Path) -> Path:
    """`huggingface_hub` retries and resumes, and sends HF_TOKEN to the Hub only."""
    from huggingface_hub import hf_hub_download  # Imported lazily: cached files do not need it.

    try:
        return Path(
            hf_hub_download(repository, name, repo_type=repository_type, local_dir=directory)
        )
    except Exception as error:  # Its own errors and its HTTP client's have no common base class.
        raise _convert_error(error) from error


def _download_with_gdown(
    url: str, directory: Path, progress: Callable[[int, int | None], None], attempt: int = 0
) -> Path:
    """gdown retries lost connections, but neither HTTP errors nor a refused byte range."""
    import gdown

    file = directory / "download"
    try:
        gdown.download(
            url, str(file), quiet=True, use_cookies=False, timeout=TIMEOUT_SECONDS,
            progress=progress, resume=True, retries=RETRY_COUNT,
        )  # fmt: skip
        return file
    except (OSError, ValueError, gdown.DownloadError) as error:
        response, delay = getattr(error, "response", None), None
        if "did not honor the requested byte range" in str(error):
            delay = 0
            for partial_file in directory.iterdir():
                partial_file.unlink()
        elif response is not None and response.status_code in RETRY_STATUS_CODES:
            retry_after = response.headers.get("Retry-After", "")
            delay = int(retry_after) if retry_after.isdecimal() else 2**attempt
        if delay is None or delay > MAX_RETRY_DELAY or attempt == RETRY_COUNT:
            raise _convert_error(error) from error
    time.sleep(delay)
    return _download_with_gdown(url, directory, progress, attempt + 1)


def _convert_error(error: BaseException) -> Exception:
    """Returns a `TransferError`, or an `OSError` if the cause is a full local disk."""
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return OSError(error.errno, error.strerror)
    if drive_message := re.search(r"retrieve file url:(.*?)You may still", str(error), re.S):
        return TransferError(f"Google Drive says: {' '.join(drive_message[1].split()):.400}")
    for cause in (error, error.__cause__):
        if (response := getattr(cause, "response", None)) is not None:
            return TransferError(f"HTTP {response.status_code}")
    return TransferError(type(error.__cause__ or error).__name__)
