"""The output directory of `attack` and `render`. docs/results.md describes its files."""

import contextlib
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.models.protocol import Rendering
from nerfool_jax.quantization import to_uint8
from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runs.manifest import VIDEO
from nerfool_jax.runs.records import (
    RENDER_KINDS,
    SHARED_RECORD_FILE,
    Record,
    read_npz,
    read_record,
    write_npz,
    write_png,
    write_record,
)
from nerfool_jax.runs.source_images import (
    ARRAY_FILE,
    IMAGE_DIRECTORY,
    read_source_images,
    write_source_images,
)
from nerfool_jax.storage.atomic_write import atomic_output, staging_directory


@dataclass
class ResultStore(RunDirectory):
    """Each view is written atomically, so a resumed run skips those that are present."""

    is_shared: bool = False  # Whether the run makes one perturbation for all its views.
    # The description of a run that replaces the stored one as soon as it has its first result.
    _pending_description: Record | None = field(default=None, init=False)

    @property
    def owned(self) -> tuple[str, ...]:
        names = "views", "metrics.json", "report.html", f"{VIDEO}.gif", f"{VIDEO}.mp4"
        shared_names = IMAGE_DIRECTORY, ARRAY_FILE, SHARED_RECORD_FILE
        return names + shared_names * (self.path / SHARED_RECORD_FILE).exists()

    @property
    def reserved(self) -> tuple[str, ...]:
        return (IMAGE_DIRECTORY, ARRAY_FILE) if self.is_shared else ()

    def get_view_directory(self, index: int) -> Path:
        """Returns where the results of that target view are stored."""
        return self.path / "views" / f"{index:03d}"

    def has_view(self, index: int) -> bool:
        """Returns whether this run has stored that target view."""
        record_file = self.get_view_directory(index) / "view.json"
        return not self._pending_description and record_file.exists()

    def has_shared(self) -> bool:
        """Returns whether this run has stored a perturbation for all views."""
        names = SHARED_RECORD_FILE, IMAGE_DIRECTORY
        return not self._pending_description and all((self.path / n).exists() for n in names)

    def write_shared(self, record: Record, views: AdversarialViews) -> None:
        """Stores the perturbation that all target views share."""
        with self._open_for_writing() as store:
            store.write_json(SHARED_RECORD_FILE, record)
            write_source_images(store.path, views)

    def write_view(
        self, record: Record, renders: dict[str, Rendering], views: AdversarialViews | None
    ) -> None:
        """Creates a view's directory, or adds renders and scores to an existing one."""
        index = record["index"]
        if self.has_view(index):
            _write_view_files(self.get_view_directory(index), record, renders)
            return
        with (
            self._open_for_writing() as store,
            atomic_output(store.get_view_directory(index)) as directory,
        ):
            _write_view_files(directory, record, renders)
            if views:
                write_source_images(directory, views)

    def read_view(self, index: int) -> Record:
        """Returns that view's view.json."""
        return read_record(self.get_view_directory(index) / "view.json", index=index)

    def read_shared(self) -> Record:
        """Returns the record of the perturbation that all views share."""
        return read_record(self.path / SHARED_RECORD_FILE)

    def read_render(self, index: int, kind: str) -> Rendering:
        """Returns that view's render of a kind in `RENDER_KINDS`."""
        return read_render_file(self.get_view_directory(index) / f"{kind}.npz")

    def read_adversarial_views(self, index: int) -> AdversarialViews:
        """Returns the sources from which that target view's attacked render is made."""
        if self.has_shared():
            return read_source_images(self.path, self.read_shared()["sources"])
        return read_source_images(self.get_view_directory(index), self.read_view(index)["sources"])

    def write_metrics(
        self,
        records: list[Record],
        trained_views: Collection[int] = (),
        warnings: Sequence[str] = (),
    ) -> Record:
        """Writes and returns metrics.json, with the scores that all `records` have."""
        kinds = [kind for kind in RENDER_KINDS if all(kind in record for record in records)]
        all_scores = [record[kind] for record in records for kind in kinds]
        names = [name for name in all_scores[0] if all(name in scores for scores in all_scores)]
        timed = [*records, self.read_shared()] if self.has_shared() else records
        metrics: Record = {
            "mean": {
                kind: {name: statistics.fmean(r[kind][name] for r in records) for name in names}
                for kind in kinds
            },
            "views": [
                {key: r[key] for key in ("index", "sources", *kinds, "psnr_margin") if key in r}
                | ({"seen_in_training": True} if r["index"] in trained_views else {})
                for r in records
            ],
            "seconds": {n: sum(r["seconds"][n] for r in timed) for n in records[0]["seconds"]},
        }
        if all(set(kinds) <= record.get("psnr_margin", {}).keys() for record in records):
            metrics["psnr_margin"] = {  # The views' sampling errors are independent.
                kind: math.hypot(*(r["psnr_margin"][kind] for r in records)) / len(records)
                for kind in kinds
            }
        if warnings:
            metrics["warnings"] = list(warnings)
        self.write_json("metrics.json", metrics)
        return metrics

    def _overwrite_run(self, description: Record) -> None:
        with staging_directory(self.path, self.path) as directory:
            write_record(directory / "config.json", description)  # Fails early if unwritable.
        self._pending_description = description

    @contextlib.contextmanager
    def _open_for_writing(self) -> Iterator[ResultStore]:
        """Yields the store for the next result, which is staged if it replaces an earlier run."""
        if not self._pending_description:
            yield self
            return
        with self._replace_run(self._pending_description) as directory:
            yield ResultStore(directory)
        self._pending_description = None


def read_render_file(file: Path) -> Rendering:
    """Reads the `rgb` and `depth` of an .npz file."""
    try:
        arrays: Any = read_npz(file)
        return Rendering(arrays["rgb"], arrays["depth"])
    except (KeyError, ValueError) as error:
        raise UserError(f"{file} is damaged. Delete its directory and run again.") from error


def write_render_file(file: Path, render: Rendering) -> None:
    """Writes `render` atomically, as an .npz file."""
    write_npz(file, {"rgb": render.rgb, "depth": render.depth})


def _write_view_files(directory: Path, record: Record, renders: dict[str, Rendering]) -> None:
    """The record is written last, since it lists the renders that are complete."""
    for kind, render in renders.items():
        write_render_file(directory / f"{kind}.npz", render)
        write_png(directory / f"{kind}.png", to_uint8(render.rgb))
    write_record(directory / "view.json", record)
