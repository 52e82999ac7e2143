"""When one download fails, the message lists every file that the config still needs."""

import contextlib
from collections.abc import Iterator

from nerfool_jax.config import Config
from nerfool_jax.metrics import lpips
from nerfool_jax.models.registry import PUBLISHED as WEIGHTS
from nerfool_jax.scenes.published import PUBLISHED as SCENES
from nerfool_jax.storage.downloads import DownloadError, PublishedFile, list_missing_files


@contextlib.contextmanager
def report_missing_downloads(config: Config, command: str) -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        is_training = command == "train"
        weights = (command == "audit" and config.audit.weights) or [config.model.weights]
        names = [config.scene.path, *(path for path, _, _ in config.train.data if is_training)]
        names += [] if config.model.loader else [*weights, *config.attack.ensemble]
        names += config.audit.surrogates if command == "audit" else ()
        names += config.protect.transfer if command == "protect" else ()
        catalog: dict[str, PublishedFile] = {
            name: entry for name, entry in (SCENES | WEIGHTS).items()
            if name in names and isinstance(entry, PublishedFile)
        }  # fmt: skip
        is_scored = not is_training or config.train.validate_every
        needs_lpips = is_scored and "lpips" in (*config.metrics, config.attack.loss)
        lpips_files = list_missing_files(lpips.PUBLISHED) if needs_lpips else {}
        files = error.files | list_missing_files(catalog) | lpips_files
        raise DownloadError(
            error.cause, files, lpips.DOWNLOAD_ALTERNATIVE * bool(lpips_files)
        ) from error
