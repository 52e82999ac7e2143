"""No command deletes or corrupts the files of a user or of another run."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.config import replace_fields
from nerfool_jax.storage import orbax_io
from tests.helpers import toy_density_model, toy_trainable_model
from tests.helpers.commands import CUSTOM_MODEL_CONFIG, make_flags
from tests.helpers.disks import snapshot_directory
from tests.helpers.synthetic import FIXTURES, write_planar_scene


def train_toy_model(*settings, **options):
    return nj.run_training(
        nj.load_config(toy_trainable_model.__file__, make_flags(*settings)), **options
    )


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "setting", "user_directories"),
    [
        ("attack", "attack.scope=view", ["views", "views/008", "views/008/sources"]),
        ("attack", "attack.scope=universal", ["views", "sources"]),
        ("train", "train.validate_every=3", ["validation", "weights", "checkpoints/000000006"]),
    ],
)
@pytest.mark.slow
def test_overwrite_deletes_only_files_of_previous_run(
    planar_scene_directory, tmp_path, command, setting, user_directories
):
    def run_command(directory, scene, *settings):
        settings += f"scene.path={scene}", "scene.factor=1", f"output_dir={directory}", setting
        main(
            [command, "--config", toy_density_model.__file__, *make_flags(*settings), "--overwrite"]
        )

    run = tmp_path / "run"
    run_command(run, planar_scene_directory)
    scenes = [
        shutil.copytree(planar_scene_directory, run / name / "scene") for name in user_directories
    ]
    before = [snapshot_directory(scene) for scene in scenes]
    run_command(run, scenes[0], "scene.targets=8")
    assert [snapshot_directory(scene) for scene in scenes] == before
    run_command(tmp_path / "fresh", planar_scene_directory, "scene.targets=8")
    actual, expected = (
        {f for f in list_files(d) if not {"scene", "d", "tensorboard"} & set(f.parts)}
        for d in (run, tmp_path / "fresh")
    )
    assert actual == expected


@pytest.mark.slow
@pytest.mark.extended
def test_overwritten_audit_keeps_other_runs_in_its_directory(planar_scene_directory, tmp_path):
    settings = (
        f"scene.path={planar_scene_directory}",
        "scene.factor=1",
        "scene.targets=8",
        "attack.steps=2",
    )
    overrides = make_flags(
        *settings, "audit.epsilons=()", "audit.steps=0", f"output_dir={tmp_path}"
    )
    nj.run_audit(nj.load_config(toy_density_model.__file__, overrides))
    earlier_runs = set((tmp_path / "runs").glob("attack-*"))
    before = snapshot_directory(
        training_run := train_toy_model(f"output_dir={tmp_path}/runs/user_run").folder
    )
    nj.run_audit(
        nj.load_config(toy_density_model.__file__, [*overrides, "--config.seed=1"]), overwrite=True
    )
    assert snapshot_directory(training_run) == before
    assert earlier_runs and not any(run.exists() for run in earlier_runs)


@pytest.mark.slow
def test_directory_lock_is_held_until_process_exits(planar_scene_directory, tmp_path):
    overrides = make_flags(
        f"scene.path={planar_scene_directory}", "scene.factor=1", f"output_dir={tmp_path}"
    )
    code = f"""
import sys, nerfool_jax as nj
class BlockingListener(nj.Listener):
    def task(self, *_):
        print("running", flush=True)
        sys.stdin.read()
config = nj.load_config({CUSTOM_MODEL_CONFIG!r}, {overrides!r})
nj.run_job("render", config, listener=BlockingListener())
"""
    config, pipe = (
        nj.load_config(CUSTOM_MODEL_CONFIG, [*overrides, "--config.stride=2"]),
        subprocess.PIPE,
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            with pytest.raises(nj.UserError, match="in use by another running command"):
                nj.run_job("render", config, overwrite=True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert len(nj.run_job("render", config, overwrite=True).metrics["views"]) == 2
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["a\\b", "a%20b#c|d", "é [1]"])
@pytest.mark.slow
def test_training_saves_and_resumes_under_any_directory_name(tmp_path, name):
    train_toy_model(f"output_dir={tmp_path / name}", "train.steps=2")
    result = train_toy_model(f"output_dir={tmp_path / name}", "train.steps=3")
    assert [path.name for path in tmp_path.iterdir()] == [name]
    renamed_directory = (tmp_path / name).rename(tmp_path / "plain")
    stored = nj.load_params(renamed_directory / "weights")
    jax.tree.map(np.testing.assert_array_equal, stored, result.model.params)


@pytest.mark.slow
def test_checkpoint_failing_verification_keeps_older_checkpoints(tmp_path, monkeypatch):
    train_toy_model(f"output_dir={tmp_path}", "train.steps=2", "train.save_every=1")
    before, write = snapshot_directory(tmp_path / "checkpoints"), orbax_io._write_checkpoint

    def write_without_data(directory, tree):
        write(directory, tree)
        shutil.rmtree(directory / "ocdbt.process_0")
        shutil.rmtree(directory / "d")

    monkeypatch.setattr(orbax_io, "_write_checkpoint", write_without_data)
    with pytest.raises(OSError, match="do not read back"):
        train_toy_model(f"output_dir={tmp_path}", "train.steps=3")
    assert snapshot_directory(tmp_path / "checkpoints") == before


@pytest.mark.slow
def test_extended_training_keeps_and_records_earlier_weights(tmp_path):
    first_run = train_toy_model(f"output_dir={tmp_path}", "train.steps=2", "train.halve_every=0")
    for _ in range(2):
        train_toy_model(f"output_dir={tmp_path}", "train.steps=4", "train.halve_every=0")
    assert {path.name for path in tmp_path.glob("weights*")} == {"weights", "weights-000000002"}
    earlier_params = nj.load_params(tmp_path / "weights-000000002")
    jax.tree.map(np.testing.assert_array_equal, earlier_params, first_run.model.params)
    assert json.loads((tmp_path / "config.json").read_text())["earlier_steps"] == [2]


@pytest.mark.slow
def test_step_count_selects_the_default_training_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, longer, repeated = (
        train_toy_model(f"train.steps={steps}").folder for steps in (2, 4, 2)
    )
    assert first == repeated != longer


def load_version_1_config(*settings):
    """Returns the config of fixtures/training_v1, with `settings` added."""
    settings += "scene.path=generated/1", "scene.factor=16", "train.rays=32", "train.crop=()"
    settings += "train.data=(('generated/2-3',1,16),)", "train.validate_every=0", "train.batch=1"
    return nj.load_config(CUSTOM_MODEL_CONFIG, make_flags(*settings))


@pytest.mark.slow
def test_version_1_training_run_is_found_and_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (run,) = shutil.copytree(FIXTURES / "training_v1", Path("results")).iterdir()
    before = snapshot_directory(run / "weights")
    assert nj.run_training(load_version_1_config("train.steps=2")).folder == run
    assert snapshot_directory(run / "weights") == before
    for steps in (3, 4):
        nj.run_training(load_version_1_config(f"train.steps={steps}", f"output_dir={run}"))
    logged = [json.loads(line)["step"] for line in (run / "log.jsonl").read_text().splitlines()]
    assert logged == [2, 3, 4]
    names = {"weights", "weights-000000003", "weights-earlier"}
    assert {path.name for path in run.glob("weights*")} == names


@pytest.mark.slow
def test_version_1_training_run_keeps_its_batch_size_under_a_new_preset(tmp_path):
    (run,) = shutil.copytree(FIXTURES / "training_v1", tmp_path / "results").iterdir()
    description = run / "config.json"
    description.write_text(description.read_text().replace('"batch": 1', '"batch": 0'))
    config = load_version_1_config("train.steps=3", f"output_dir={run}")
    config = replace_fields(config, {"train.batch": 8})
    with pytest.raises(nj.UserError, match="different run"):
        nj.run_training(config)
    config.origin[1]["train"]["batch"] = 8  # As if the config file, not a flag, had set it.
    nj.run_training(config)
    record = json.loads((run / "checkpoints" / "000000003" / "checkpoint.json").read_text())
    assert record["position"] == {"step": 3, "examples": 3, "batch": 1}


@pytest.mark.parametrize(
    ("variant", "stored_settings", "settings"),
    [
        (
            ":paper",
            ["attack.jitter=False", "attack.rays=512", "attack.steps=2"],
            ["attack.steps=2"],
        ),
        ("", ["attack.optimizer=fgsm"], ["attack.optimizer=fgsm"]),
    ],
    ids=["earlier_paper_recipe", "setting_without_effect"],
)
@pytest.mark.slow
def test_version_1_attack_run_resumes(tmp_path, variant, stored_settings, settings):
    (tmp_path / "custom.py").write_text(
        "from examples.own_model import load\n"
        "from nerfool_jax.config import start_from\n"
        "def get_config(variant=''):\n"
        "    config = start_from('llff_gnt', variant)\n"
        "    config.model.weights, config.model.loader, config.metrics = '', load, ('psnr',)\n"
        "    return config\n"
    )
    scene, run = write_planar_scene(tmp_path / "scene"), tmp_path / "run"

    def run_attack_job(settings):
        overrides = make_flags(
            f"scene.path={scene}", "scene.factor=1", f"output_dir={run}", *settings
        )
        return nj.run_job("attack", nj.load_config(f"{tmp_path}/custom.py{variant}", overrides))

    expected = run_attack_job(stored_settings).metrics["mean"]
    description = json.loads((run / "config.json").read_text())
    del description["fingerprint_version"]
    del description["identity"]["model"]["code"]
    if not variant:
        description["identity"]["attack"]["steps"] = 10
    (run / "config.json").write_text(json.dumps(description))
    for _ in range(2):
        shutil.rmtree(run / "views" / "008")
        assert run_attack_job(settings).metrics["mean"] == expected
