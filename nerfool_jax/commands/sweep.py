"""The `sweep` command: one attack per point of a grid of config fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nerfool_jax.commands.compare import StudyResult
from nerfool_jax.commands.planner import Planner, make_inputs_key
from nerfool_jax.config import Config
from nerfool_jax.errors import UserError
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.studies.comparison import compare_runs
from nerfool_jax.studies.directory import RUNS_DIRECTORY, StudyDirectory
from nerfool_jax.studies.grid import Grid, GridPoint, expand_grid
from nerfool_jax.studies.stored_runs import StoredRun, describe_omitted, read_run, to_hashable
from nerfool_jax.visualization.study_plot import check_x_field
from nerfool_jax.visualization.study_report import write_study


def run_sweep(
    config: Config,
    grid: Grid,
    *,
    shard: tuple[int, int] = (0, 1),
    x_field: str = "",
    listener: Listener | None = None,
    command_line: str = "",
) -> StudyResult:
    """Runs the `sweep` command in `config.output_dir`. A repeated call runs only what is missing.

    Args:
        config: The settings, as `load_config` returns them.
        grid: Values by field, such as {"attack.epsilon": [4, 8], "seed": range(3)}.
        shard: (index, count), to run only every `count`-th attack. Shards may run concurrently.
        x_field: The swept field on the plot's x-axis. It defaults to a numeric one.
        listener: Receives the progress and the scores.
        command_line: The command that the report shows.
    """
    shard_index, shard_count = shard
    if not 0 <= shard_index <= shard_count or shard_count < 1:
        raise UserError(f"shard is {shard_index}/{shard_count}, but must be I/N with 0 <= I <= N.")
    if not config.output_dir:
        raise UserError("A sweep needs an output directory. Give --output-dir or set output_dir.")
    directory = StudyDirectory(parse_local_path(config.output_dir, "output_dir"))
    points = expand_grid(config, grid)
    check_x_field(x_field, [name for name in grid if name != "seed"])
    planner = Planner(directory.path / RUNS_DIRECTORY, listener or Listener())
    run_directories = _validate_points(planner, points)
    # Points with the same fingerprint are one run, which two shards must not both start.
    indices_by_run: dict[Path, list[int]] = {}
    for index, run_directory in run_directories.items():
        indices_by_run.setdefault(run_directory, []).append(index)
    shard_runs = list(indices_by_run.values())[shard_index % shard_count :: shard_count]
    with directory.open_exclusively("sweep"):
        pass  # Rejects a foreign directory before any work.

    failures = []
    for point in planner.track_progress([points[i] for indices in shard_runs for i in indices]):
        try:
            planner.run_attack(point.config, point.values)
        except UserError as error:  # Such as a non-finite loss, which other points may not have.
            failures.append(f"{point!s:.200} ({str(error).splitlines()[0]})")
            planner.listener.note(f"Failed at {point}: {error}")

    # The runs are read under the lock, so the last shard to get it writes complete tables.
    with directory.open_exclusively("sweep"):
        runs, notes = _read_finished_runs(points, run_directories)
        summary = None
        if runs:
            comparison = compare_runs(runs, grid, notes + describe_omitted("Failed at", failures))
            summary = write_study(directory, comparison, "Sweep", x_field, command_line)
    if failures:
        raise UserError(f"{len(failures)} of {len(points)} runs failed, first at {failures[0]}")
    return StudyResult(directory.path, summary)


def _validate_points(planner: Planner, points: Sequence[GridPoint]) -> dict[int, Path]:
    """Returns each point's run directory by index, ordered so that inputs are loaded once."""
    indices_by_inputs: dict[str, list[int]] = {}
    for index, point in enumerate(points):
        indices_by_inputs.setdefault(make_inputs_key(point.config), []).append(index)
    directories: dict[int, Path] = {}
    for index in (index for indices in indices_by_inputs.values() for index in indices):
        planner.listener.task("Validating the grid", len(directories), len(points))
        try:
            directories[index] = planner.validate_attack(points[index].config)
        except UserError as error:
            raise UserError(f"At {points[index]!s:.200}: {error}") from error
    return directories


def _read_finished_runs(
    points: Sequence[GridPoint], run_directories: Mapping[int, Path]
) -> tuple[list[StoredRun], list[str]]:
    """Returns the finished runs in the grid's order, and a note if any are missing."""
    runs = []
    for index, point in enumerate(points):
        if run := read_run(run_directories[index]):
            # config.json has no value for a field without effect, and only a function's name.
            values = {n: to_hashable(v) for n, v in point.values.items() if not callable(v)}
            runs.append(replace(run, settings=run.settings | values))
    note = f"Partial results: {len(runs)} of the grid's {len(points)} runs are finished."
    return runs, [note] * (len(runs) < len(points))
