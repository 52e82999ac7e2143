"""A run's directory: its lock, and what may be resumed or replaced in it."""

import contextlib
import functools
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
from flax.traverse_util import flatten_dict

from nerfool_jax.config import Config
from nerfool_jax.config.ineffective import find_ineffective_fields
from nerfool_jax.errors import UserError
from nerfool_jax.runs.manifest import (
    get_family,
    list_run_files,
    read_description,
    remove_model_code,
)
from nerfool_jax.runs.records import FORMAT_VERSION, Record, write_record
from nerfool_jax.storage.atomic_write import (
    STAGING_PREFIX,
    move_into,
    remove_files,
    staging_directory,
    write_bytes_atomically,
)
from nerfool_jax.storage.paths import is_remote, parse_path

LOCK_FILE = ".nerfool.lock"
# What a resumed run keeps of its config.json, however this release would compute them.
FINGERPRINT_KEYS = ("fingerprint_version", "identity")


@dataclass
class RunDirectory(ABC):
    """An output directory. Subclasses name the entries that their command writes."""

    path: Path

    @property
    @abstractmethod
    def owned(self) -> tuple[str, ...]:
        """The top-level names that the run writes, beside config.json."""

    @property
    def reserved(self) -> tuple[str, ...]:
        """Names that this run will write, though not every earlier run here owns them."""
        return ()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Excludes other runs. The operating system releases the lock when a process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"output_dir={self.path} is in use by another running command. "
                "Wait until that ends, or set a different output_dir."
            ) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # `filelock` retries if it locked an unlinked file.
                (self.path / LOCK_FILE).unlink()
            lock.release()

    def check_run(
        self, description: Record, overwrite: bool, config: Config | None = None
    ) -> Record | None:
        """Returns the stored run's config.json, if any, or raises what `open_run` would raise."""
        earlier = read_description(self.path)
        names = {*self.owned, *self.reserved, "config.json"}
        new_names = set(self.reserved) - set(self.owned) if earlier else names
        if conflicts := sorted(name for name in new_names if (self.path / name).exists()):
            raise UserError(
                f"output_dir: {self.path} holds a {conflicts[0]} that is not from a run of this "
                "program. Set a different output_dir."
            )
        if earlier and get_family(earlier) != get_family(description):
            raise UserError(
                f"output_dir: {self.path} holds a run of {earlier['identity']['command']!r:.20}. "
                "Training, audits, protection and results need separate directories."
            )
        if not earlier or overwrite:
            return earlier
        if difference := find_difference(earlier, description["identity"], config):
            raise UserError(
                f"output_dir: {self.path} holds a different run ({difference}).\n"
                "Set a different output_dir, or give --overwrite to replace its results."
            )
        return earlier

    def open_run(self, description: Record, overwrite: bool, config: Config | None = None) -> None:
        """Starts a run here, or resumes one with the same `description["identity"]`.

        Call it under `lock`. Fields that have no effect in `config` may differ.
        """
        earlier = self.check_run(description, overwrite, config)
        self._write_lock_token()
        if earlier and not overwrite:
            description = {k: v for k, v in description.items() if k not in FINGERPRINT_KEYS}
            description |= {key: earlier[key] for key in FINGERPRINT_KEYS if key in earlier}
        if not is_remote(self.path):
            for directory in (self.path, *(self.path / name for name in self.owned)):
                for temporary_directory in directory.glob(f"{STAGING_PREFIX}*/"):
                    shutil.rmtree(temporary_directory)
        if earlier and overwrite:
            self._overwrite_run(description)
        else:
            self.write_json("config.json", description)

    def check_inputs_outside(self, config: Config, scene_files: Iterable[Path] = ()) -> None:
        """Refuses inputs among the files of the run that is here, which may be replaced."""

        @functools.cache
        def list_replaced_paths() -> set[Path]:
            files = (file.resolve() for file in list_run_files(self.path))
            return {path for file in files for path in (file, *file.parents)}

        root, attack = self.path.resolve(), config.attack
        inputs: dict[str, Iterable[str | Path]] = {
            "model.weights": [
                config.model.weights,
                *config.audit.weights,
                *config.audit.surrogates,
            ],
            "protect.transfer": config.protect.transfer,
            "attack.ensemble": attack.ensemble,
            "attack.load": [attack.load],
            "attack.mask": [attack.mask],
            "attack.goal": [attack.goal],
            "attack.goal_mask": [attack.goal_mask],
            "scene.path": scene_files,
        }
        for field, names in inputs.items():
            for name in filter(None, names):
                try:
                    path = parse_path(name, field).resolve()
                except UserError:  # A URL that only a custom loader can read.
                    continue
                if root in (path, *path.parents) and path in list_replaced_paths():
                    raise UserError(
                        f"output_dir holds {field} ({name}), which it would replace. "
                        "Set a different output_dir."
                    )

    def write_json(self, name: str, record: Record) -> None:
        """Writes `record` atomically, with its format version."""
        write_record(self.path / name, record)

    def write_text(self, name: str, text: str) -> None:
        """Writes `text` atomically, as UTF-8."""
        write_bytes_atomically(self.path / name, text.encode(errors="replace"))

    def _write_lock_token(self) -> None:  # noqa: B027 (Only object storage needs it.)
        """Called once `open_run` has accepted the run, before it changes any file."""

    def _overwrite_run(self, description: Record) -> None:
        with self._replace_run(description):
            pass

    @contextlib.contextmanager
    def _replace_run(self, description: Record) -> Iterator[Path]:
        """Yields a directory for a new run's first files, which then replace the earlier run."""
        with staging_directory(self.path, self.path) as staged:
            write_record(staged / "config.json", description)
            yield staged
            remove_files(list_run_files(self.path), self.path)
            # Records first: they identify the run that owns the directories beside them.
            for entry in sorted(staged.iterdir(), key=lambda entry: (entry.is_dir(), entry.name)):
                move_into(entry, self.path / entry.name)


def find_difference(earlier: Record, identity: Record, config: Config | None) -> str | None:
    """Describes the first field in which the stored run `earlier` differs from `identity`."""
    if earlier["format_version"] != FORMAT_VERSION:
        return f"its format version is {earlier['format_version']!r:.20}"
    if "fingerprint_version" not in earlier:
        identity = remove_model_code(identity)
    ignored_fields = find_ineffective_fields(config) if config else {}
    old = flatten_dict(earlier["identity"], sep=".")
    new = flatten_dict(json.loads(json.dumps(identity)), sep=".")
    differences = (
        f"{name:.40} was {old.get(name)!r:.80}, now {new.get(name)!r:.80}"
        for name in new | old
        if old.get(name) != new.get(name) and name not in ignored_fields
    )
    return next(differences, None)
