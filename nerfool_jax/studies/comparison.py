"""Finds the fields in which runs differ, and averages over the seeds of otherwise equal runs."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nerfool_jax.runs.records import RENDER_KINDS
from nerfool_jax.studies.stored_runs import StoredRun, describe_omitted

DIGEST_PREFIX = "fingerprint."
# By path field, the digest of what it names.
PATH_DIGESTS = {"scene.path": "scene.contents", "model.weights": "model.weights"}
# By a digest's section, the prefixes of the settings that determine it. The default is all.
DIGEST_INPUTS = {"scene": ("scene.", "attack.scope", "attack.load"), "model": ("model.",)}
PIXEL_FIELDS = ("scene.targets", "scene.size", "scene.factor", "stride", "crop")


@dataclass(frozen=True)
class Statistic:
    """The mean and the sample standard deviation over seeds, which one seed does not have."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `scores` are of each run's mean over its views."""

    values: dict[str, Any]
    runs: list[StoredRun]
    scores: dict[str, Statistic]


@dataclass(frozen=True)
class Comparison:
    """Runs, the `fields` other than the seed that distinguish them, and their groups."""

    runs: list[StoredRun]
    fields: list[str]
    score_names: list[str]
    groups: list[Group]
    notes: list[str]

    def list_view_records(self) -> list[dict[str, Any]]:
        """Returns one record per run and view. A missing score is None."""
        fields = dict.fromkeys([*self.fields, "scene.path", "seed"])
        return [
            {name: run.settings.get(name) for name in fields}
            | {"view": index}
            | {name: scores.get(name) for name in self.score_names}
            | {"run": run.directory}
            for run in self.runs
            for index, scores in run.scores.items()
        ]

    def get_common_settings(self) -> dict[str, Any]:
        """Returns the settings that have an effect, and the same value in all runs."""
        return {
            name: values[0]
            for name in self.runs[0].settings
            if len(values := _list_values(self.runs, name)) == 1
            and not name.startswith(DIGEST_PREFIX)
        }


def compare_runs(
    runs: Sequence[StoredRun], fields: Iterable[str] = (), notes: Iterable[str] = ()
) -> Comparison:
    """Groups `runs` by `fields`, and by every other setting or input in which they differ."""
    fields, notes = [name for name in fields if name != "seed"], list(notes)
    runs = _unify_paths(runs, PATH_DIGESTS.keys() - fields)
    names = dict.fromkeys(name for run in runs for name in run.settings if name != "seed")
    differing = [name for name in names if len(_list_values(runs, name)) > 1]
    if not _varies_within(runs, "scene.targets", ["scene.path"]):  # Each scene has its own views.
        differing = [name for name in differing if name != "scene.targets"]
    runs = [
        replace(run, settings=run.settings | {DIGEST_PREFIX + n: v for n, v in run.digests.items()})
        for run in runs
    ]
    digest_fields = _find_digest_fields(runs, list(names))
    fields = list(dict.fromkeys([*fields, *differing, *digest_fields]))
    notes += (
        f"Runs with the same settings differ in {name.removeprefix(DIGEST_PREFIX)}, since a file "
        f"or code has changed. The column {name} keeps them apart."
        for name in digest_fields
    )
    if pixel_fields := [n for n in PIXEL_FIELDS if _varies_within(runs, n, ["scene.path"])]:
        notes.append(f"Rows that differ in {', '.join(pixel_fields)} score different pixels.")
    score_names = _list_score_names(runs)
    groups = [
        _summarize_group(dict(zip(fields, key, strict=True)), members, score_names)
        for key, members in group_runs(runs, fields).items()
    ]
    notes += _list_group_notes(runs, groups)
    notes += (warning for run in runs for warning in run.warnings)
    return Comparison(runs, fields, score_names, groups, list(dict.fromkeys(notes)))


def sort_runs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Sorts by the settings in the order of the config's fields, and last by the seed."""
    names = [name for name in runs[0].settings if len(_list_values(runs, name)) > 1]
    names.sort(key=lambda name: name == "seed")
    return sorted(runs, key=lambda run: [_make_sort_key(run.settings.get(n)) for n in names])


def group_runs(runs: Iterable[StoredRun], fields: Sequence[str]) -> dict[tuple, list[StoredRun]]:
    """Returns the runs by their values of `fields`."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.settings.get(name) for name in fields)].append(run)
    return groups


def _make_sort_key(value: Any) -> tuple:
    if isinstance(value, tuple):
        return 2, [*map(_make_sort_key, value)]
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _list_values(runs: Iterable[StoredRun], name: str) -> list[Any]:
    """Returns the distinct values of a setting, among the runs in which it has an effect."""
    return [v for v in dict.fromkeys(run.settings.get(name) for run in runs) if v is not None]


def _varies_within(runs: Sequence[StoredRun], name: str, fields: Sequence[str]) -> bool:
    """Returns whether any runs that agree in `fields` differ in `name`."""
    return any(len(_list_values(group, name)) > 1 for group in group_runs(runs, fields).values())


def _unify_paths(runs: Sequence[StoredRun], fields: Collection[str]) -> list[StoredRun]:
    """Gives equal contents the first run's path, since each machine may have its own."""
    first_paths: dict[tuple[str, Any], str] = {}

    def get_paths(run: StoredRun) -> dict[str, str]:
        return {
            name: first_paths.setdefault((name, digest), run.settings[name])
            for name in fields
            if (digest := run.digests.get(PATH_DIGESTS[name]))
        }

    return [replace(run, settings=run.settings | get_paths(run)) for run in runs]


def _find_digest_fields(runs: Sequence[StoredRun], setting_names: list[str]) -> list[str]:
    """Returns the digests that differ though the settings that determine them do not."""
    fields: list[str] = []
    for name in dict.fromkeys(name for run in runs for name in run.digests):
        prefixes = DIGEST_INPUTS.get(name.partition(".")[0], ("",))
        inputs = [setting for setting in setting_names if setting.startswith(prefixes)]
        if _varies_within(runs, DIGEST_PREFIX + name, [*inputs, *fields]):
            fields.append(DIGEST_PREFIX + name)
    return fields


def _list_score_names(runs: Sequence[StoredRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for view in run.scores.values() for name in view)
    metrics = dict.fromkeys(name.partition("_")[2] for name in names)
    return [name for m in metrics for kind in RENDER_KINDS if (name := f"{kind}_{m}") in names]


def _summarize_group(
    values: dict[str, Any], runs: list[StoredRun], score_names: list[str]
) -> Group:
    """A repeated seed is no independent sample, so only its first run counts."""
    seed_runs = [repeats[0] for repeats in group_runs(runs, ["seed"]).values()]
    scores = {}
    for name in score_names:
        means = [
            statistics.fmean(view[name] for view in run.scores.values())
            for run in seed_runs
            if all(name in view for view in run.scores.values())
        ]
        if len(means) == len(seed_runs):
            std = statistics.stdev(means) if len(means) > 1 else None
            scores[name] = Statistic(statistics.fmean(means), std)
    return Group(values, seed_runs, scores)


def _list_group_notes(runs: Sequence[StoredRun], groups: Sequence[Group]) -> list[str]:
    averaged_ids = {id(run) for group in groups for run in group.runs}
    repeats = [str(run.directory) for run in runs if id(run) not in averaged_ids]
    notes = describe_omitted("Not averaged, as a repeat of another run's seed", repeats)
    if len({frozenset(run.settings["seed"] for run in group.runs) for group in groups}) > 1:
        notes.append("The rows are not all over the same seeds.")
    return notes + [
        f"{name} is left empty where only some of a row's runs have it."
        for group in groups
        for name in _list_score_names(group.runs)
        if name not in group.scores
    ]
