"""The output directory of `protect`. docs/protect.md describes its files."""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runs.manifest import FILE_LIST, read_file_list
from nerfool_jax.runs.records import Record, write_record
from nerfool_jax.scenes.capture_listing import CaptureListing
from nerfool_jax.scenes.perturbation_resampling import map_to_file
from nerfool_jax.scenes.perturbed_files import perturb_file
from nerfool_jax.scenes.stored_files import StoredFiles
from nerfool_jax.storage.atomic_write import remove_files, staging_directory

WRITER_COUNT = 2  # Each holds about 45 bytes per pixel of its image.


class ProtectionDirectory(RunDirectory):
    """Only complete, perturbed images ever appear in scene/."""

    @property
    def owned(self) -> tuple[str, ...]:
        return "scene", "state", FILE_LIST, "protection.json", "report.html"

    @property
    def scene_directory(self) -> Path:
        """The copy of the capture's root."""
        return self.path / "scene"

    def write_scene(
        self,
        stored: StoredFiles,
        listing: CaptureListing,
        get_perturbation: Callable[[int], np.ndarray],
        epsilon: float,
        progress: Callable[[int, int], None],
    ) -> list[Record]:
        """Writes the files that are missing, and returns each image's measurements.

        Args:
            stored: The capture's files.
            listing: What to perturb and what to copy.
            get_perturbation: Maps a view's index to its perturbation in 8-bit levels.
            epsilon: The budget in 8-bit levels.
            progress: Called with the finished and the total number of views.
        """
        paths = [*listing.copied, *(path for paths in listing.images for path in paths)]
        current = {self.path / FILE_LIST, *(self.scene_directory / path for path in paths)}
        remove_files(set(read_file_list(self.path)) - current, self.path)
        self.write_json(FILE_LIST, {"files": [("scene" / path).as_posix() for path in paths]})
        for path in listing.copied:
            self._write_file(path, partial(shutil.copyfile, stored.root / path))

        def write_view(view: int) -> list[Record]:
            record_file, paths = self.path / "state" / f"{view:03d}.json", listing.images[view]
            if record_file.exists() and all((self.scene_directory / p).exists() for p in paths):
                return json.loads(record_file.read_bytes())["images"]
            records, resample = [], partial(map_to_file, get_perturbation(view), stored, view)
            for path in paths:
                record = perturb_file(stored.root / path, resample, epsilon)._asdict()
                data, original_size = record.pop("data"), (stored.root / path).stat().st_size
                self._write_file(path, partial(Path.write_bytes, data=data))
                sizes = {"bytes": len(data), "original_bytes": original_size}
                records.append({"file": path.as_posix(), "view": view} | record | sizes)
            write_record(record_file, {"images": records})
            return records

        records, view_count = [], len(listing.images)
        with ThreadPoolExecutor(WRITER_COUNT) as executor:
            results = executor.map(write_view, range(view_count), buffersize=WRITER_COUNT)
            for done_count, view_records in enumerate(results, start=1):
                records += view_records
                progress(done_count, view_count)
        return records

    def _write_file(self, path: Path, write: Callable[[Path], object]) -> None:
        """Stages the file outside scene/, so that an interruption leaves nothing there."""
        destination = self.scene_directory / path
        with staging_directory(self.path, destination) as directory:
            write(directory / "file")
            destination.parent.mkdir(parents=True, exist_ok=True)
            (directory / "file").replace(destination)
