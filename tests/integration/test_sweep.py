"""The `sweep` command on a toy model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import nerfool_jax as nj
from examples.own_model import load
from nerfool_jax.attacks import pgd
from nerfool_jax.builders import inputs
from nerfool_jax.cli.main import main
from nerfool_jax.commands import attack, planner
from tests.helpers.commands import (
    CUSTOM_MODEL_CONFIG,
    TaskRecorder,
    make_flags,
    run_expecting_error,
)
from tests.helpers.stored_runs import read_csv
from tests.helpers.synthetic import write_planar_scene

pytestmark = pytest.mark.slow

# No other test compiles an attack with this ray count.
SETTINGS = ("scene.factor=1", "attack.steps=2", "attack.rays=46", "metrics=('psnr',)")
ARGUMENTS = ("sweep", "--config", CUSTOM_MODEL_CONFIG, *make_flags(*SETTINGS))


class ScoreRecorder(TaskRecorder):
    def __init__(self):
        super().__init__()
        self.records = []

    def log_scores(self, scores, labels):
        self.records.append(labels | scores)


def make_config(scene, output_directory):
    flags = make_flags(*SETTINGS, f"scene.path={scene}", f"output_dir={output_directory}")
    return nj.load_config(CUSTOM_MODEL_CONFIG, flags).replace({"model.loader": load})


@pytest.fixture(scope="module", autouse=True)
def skip_pose_check_and_run_reports():
    """They have their own tests, and take longer than these attacks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "list_pose_warnings", lambda _: [])
        patch.setattr(attack, "write_report", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def sweep(planar_scene_directory, tmp_path_factory):
    """The output directory, the two scenes and the number of compiled attack programs."""
    root = tmp_path_factory.mktemp("sweep")
    scenes = planar_scene_directory, write_planar_scene(root / "wall, denser", views=12)
    grid = f"scene.path={scenes[0]},'{scenes[1]}'", "attack.epsilon=4,16", "seed=0,1"
    before = pgd._run_steps_on_mesh.jitted._cache_size()
    main([*ARGUMENTS, *(f"--grid={axis}" for axis in grid), f"--output-dir={root}/out"])
    return root / "out", scenes, pgd._run_steps_on_mesh.jitted._cache_size() - before


def test_sweep_compiles_once_and_shares_clean_renders(sweep):
    directory, _, program_count = sweep
    assert program_count == 1 and len(list(directory.glob("runs/clean/*.npz"))) == 4


def test_sweep_tables_match_stored_runs(sweep):
    directory, scenes, _ = sweep
    rows, means = read_csv(directory / "results.csv"), {}
    assert len(rows) == 16 and {row["scene.path"] for row in rows} == set(map(str, scenes))
    for row in rows:
        config, metrics = (
            json.loads((directory / row["run"] / f"{name}.json").read_text())
            for name in ("config", "metrics")
        )
        stored = config["scene"]["path"], str(config["attack"]["epsilon"]), str(config["seed"])
        assert (row["scene.path"], row["attack.epsilon"], row["seed"]) == stored
        (view,) = (view for view in metrics["views"] if view["index"] == int(row["view"]))
        assert float(row["attacked_psnr"]) == view["attacked"]["psnr"]
        means.setdefault(stored[:2], {})[row["seed"]] = metrics["mean"]["attacked"]["psnr"]
    actual = [
        (float(row["attacked_psnr_mean"]), float(row["attacked_psnr_std"]))
        for row in read_csv(directory / "summary.csv")
    ]
    values = np.array([list(by_seed.values()) for by_seed in means.values()])
    np.testing.assert_allclose(actual, np.c_[values.mean(axis=1), values.std(axis=1, ddof=1)])
    assert sorted(nj.load_results(directory).attacked_psnr) == sorted(
        float(row["attacked_psnr"]) for row in rows
    )


def test_sweep_resumes_extended_grid_and_reports_only_new_scores(sweep, tmp_path):
    directory, recorder = shutil.copytree(sweep[0], tmp_path / "out"), ScoreRecorder()
    config = make_config(sweep[1][0], directory)
    nj.run_sweep(config, {"attack.epsilon": [4, 8]}, listener=recorder)
    rows = read_csv(directory / "results.csv")
    assert [row["attack.epsilon"] for row in rows] == ["4.0", "4.0", "8.0", "8.0"]
    names = "attack.epsilon", "view", "attacked_psnr"
    assert [[record[name] for name in names] for record in recorder.records] == [
        [float(row[name]) for name in names] for row in rows[2:]
    ]
    assert "View 0: clean render" not in recorder.tasks


@pytest.mark.extended
def test_sweep_over_functions_keeps_equally_named_ones_apart(sweep, tmp_path):
    defenses = [lambda images, key: images * 0.9, lambda images, key: images * 0.8]
    summary = nj.run_sweep(make_config(sweep[1][0], tmp_path), {"defense.custom": defenses}).summary
    assert len(summary.rows) == 2 and "fingerprint.defense.custom" in summary.header


def test_sweep_shards_partition_grid_and_last_writes_full_tables(sweep, tmp_path):
    config, recorders = make_config(sweep[1][0], tmp_path), [ScoreRecorder(), ScoreRecorder()]
    summaries = [
        nj.run_sweep(config, {"attack.epsilon": [4, 16]}, shard=(i, 2), listener=recorder).summary
        for i, recorder in enumerate(recorders, start=1)
    ]
    assert [{r["attack.epsilon"] for r in recorder.records} for recorder in recorders] == [
        {16},
        {4},
    ]
    assert "1 of the grid's 2 runs" in summaries[0].notes[0] and not summaries[1].notes
    expected = [row for row in read_csv(sweep[0] / "results.csv")[:8] if row["seed"] == "0"]
    assert read_csv(tmp_path / "results.csv") == expected


def test_sweep_continues_after_failed_run(sweep, tmp_path, monkeypatch):
    def fail_at_seed_0(command, config, **options):
        if config.seed == 0:
            raise nj.UserError("The loss is not finite.")
        return nj.run_job(command, config, **options)

    monkeypatch.setattr(planner, "run_job", fail_at_seed_0)
    with pytest.raises(nj.UserError, match="1 of 2 runs failed, first at seed=0"):
        nj.run_sweep(make_config(sweep[1][0], tmp_path), {"seed": [0, 1]})
    assert {row["seed"] for row in read_csv(tmp_path / "results.csv")} == {"1"}
    assert "not finite" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    "axis", ["model.weights='',missing", "scene.targets=0,99", "attack.mask='',missing.png"]
)
def test_sweep_validates_last_point_before_any_work(planar_scene_directory, tmp_path, capsys, axis):
    flags = f"--config.scene.path={planar_scene_directory}", f"--output-dir={tmp_path}/out"
    message = run_expecting_error(capsys, *ARGUMENTS, *flags, f"--grid={axis}")
    assert f"At {axis.partition('=')[0]}=" in message and not (tmp_path / "out").exists()


@pytest.mark.extended
def test_sweep_shards_run_concurrently(planar_scene_directory, tmp_path, start_process):
    flags = f"--config.scene.path={planar_scene_directory}", f"--output-dir={tmp_path}"
    arguments = *ARGUMENTS, *flags, "--grid=attack.epsilon=4,16", "--grid=seed=0,1,2"
    processes = [start_process([*arguments, f"--shard={index}/3"]) for index in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [row["seed_count"] for row in read_csv(tmp_path / "summary.csv")] == ["3", "3"]


@pytest.mark.parametrize("command", ["sweep", "compare"])
def test_study_help_does_not_import_jax(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"nerfool_jax.{command}", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--x-field" in result.stdout and "argparse" in modules and "jax" not in modules
