"""End-to-end training runs. Subprocesses cover SIGKILL."""

import shutil
import signal
import threading
from dataclasses import dataclass, replace

import chex
import jax.numpy as jnp
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.runtime.profile import get_profile, use_profile
from nerfool_jax.training import checkpoints as checkpoints_module
from tests.helpers import toy_trainable_model
from tests.helpers.commands import make_flags, run_expecting_error
from tests.helpers.synthetic import write_planar_scene
from tests.helpers.training_processes import (
    COMMAND,
    CONFIG,
    assert_checkpoints_close,
    make_argv,
    read_log,
    wait_for_exit_codes,
)

# Kills itself in the second save, after writing the arrays and before the atomic rename.
KILLED_WHILE_SAVING = f"""
import signal
from nerfool_jax.training import checkpoints
save, calls = checkpoints.save_arrays, iter([False, True])
checkpoints.save_arrays = lambda *a: (save(*a), next(calls) and signal.raise_signal(signal.SIGKILL))
{COMMAND}
"""


@pytest.mark.slow
def test_train_reduces_loss_logs_validates_and_exports_weights(tmp_path):
    settings = (
        "train.steps=20",
        "train.log_every=5",
        "train.validate_every=10",
        "train.halve_every=10",
    )
    main(make_argv(tmp_path / "run", *settings))
    log = read_log(tmp_path / "run")
    losses = {line["step"]: line["loss"] for line in log if "loss" in line}
    scores = {line["step"]: line for line in log if "clean/psnr" in line}
    assert list(losses) == [5, 10, 15, 20] and losses[20] < 0.7 * losses[5]
    assert list(scores) == [10, 20] and scores[20]["attacked/psnr"] < scores[20]["clean/psnr"]
    assert {line["learning_rate"] for line in log if "loss" in line} == {0.02, 0.01}
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(list(losses.values()))
    assert events.Images("photograph_clean_attacked/view_7")[-1].width == 3 * 48

    weights = f"model.weights={tmp_path}/run/weights"
    config = nj.load_config(CONFIG, make_flags(weights, f"output_dir={tmp_path}/attack"))
    assert nj.run_job("attack", config).metrics["mean"]["clean"]["psnr"] == scores[20]["clean/psnr"]


@pytest.mark.slow
def test_sharding_an_example_over_devices_matches_one_device(tmp_path):
    main(make_argv(tmp_path / "sharded", "train.batch=1"))
    with use_profile(replace(get_profile(), max_gradient_devices=1)):
        main(make_argv(tmp_path / "one", "train.batch=1"))
    assert_checkpoints_close(tmp_path / "sharded", tmp_path / "one", rtol=2e-3)


@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(start_process, tmp_path):
    settings = "train.steps=20", "train.save_every=4", "train.log_every=1"
    interrupted = make_argv(tmp_path / "interrupted", *settings)
    process = start_process(interrupted, device_count=2, code=KILLED_WHILE_SAVING)
    assert wait_for_exit_codes(process) == [-signal.SIGKILL]
    checkpoints = tmp_path / "interrupted" / "checkpoints"
    assert [path.name[:9] for path in sorted(checkpoints.iterdir())] == [".unfinish", "000000004"]
    # What a kill leaves between deleting an older checkpoint's files and its directories.
    (checkpoints / "000000002" / "arrays" / "d").mkdir(parents=True)
    main(interrupted)
    main(make_argv(tmp_path / "uninterrupted", *settings))

    assert_checkpoints_close(tmp_path / "interrupted", tmp_path / "uninterrupted", rtol=0)
    logs = [
        [(r["step"], r["loss"]) for r in read_log(tmp_path / n)]
        for n in ("interrupted", "uninterrupted")
    ]
    assert logs[0] == logs[1]
    assert [path.name for path in sorted(checkpoints.iterdir())] == ["000000016", "000000020"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_sigterm_and_sigint_save_checkpoint(tmp_path, signal_number):
    class SignalingListener(nj.Listener):
        def overall(self, text, done, total):
            if done == 3:
                signal.raise_signal(signal_number)

    original_handler = signal.getsignal(signal_number)
    config = nj.load_config(CONFIG, make_flags(f"output_dir={tmp_path}"))
    with pytest.raises(KeyboardInterrupt):
        nj.run_training(config, listener=SignalingListener())
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert int(checkpoint.name) == 3
    assert (
        signal.getsignal(signal_number) == original_handler and not (tmp_path / "weights").exists()
    )


@pytest.mark.slow
def test_signal_during_final_validation_is_not_a_success(tmp_path):
    class SignalingListener(nj.Listener):
        def task(self, name, done, total):
            signal.raise_signal(signal.SIGTERM)

    config = nj.load_config(CONFIG, make_flags(f"output_dir={tmp_path}", "train.validate_every=6"))
    with pytest.raises(KeyboardInterrupt):
        nj.run_training(config, listener=SignalingListener())
    assert (tmp_path / "weights").exists() and "clean/psnr" not in read_log(tmp_path)[-1]


@pytest.mark.slow
def test_steps_continue_during_a_save_which_stores_its_own_step(tmp_path, monkeypatch):
    later_step_ended, save = threading.Event(), checkpoints_module.Checkpoints.save

    class StepListener(nj.Listener):
        def overall(self, text, done, total):
            if done == 6:
                later_step_ended.set()

    def save_after_last_step(*arguments):
        assert later_step_ended.wait(30)
        save(*arguments)

    main(make_argv(tmp_path / "expected", "train.steps=4"))
    monkeypatch.setattr(checkpoints_module.Checkpoints, "save", save_after_last_step)
    flags = make_flags(f"output_dir={tmp_path}/actual", "train.save_every=4")
    nj.run_training(nj.load_config(CONFIG, flags), listener=StepListener())
    shutil.rmtree(tmp_path / "actual" / "checkpoints" / "000000006")
    assert_checkpoints_close(tmp_path / "actual", tmp_path / "expected", rtol=0)


@pytest.mark.slow
def test_dry_run_describes_the_run_and_writes_nothing(tmp_path, capsys):
    settings = "train.batch=6", "train.warmup_steps=3", "train.clip_norm=0.5"
    main([*make_argv(tmp_path / "run", *settings), "--dry-run"])
    lines = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert not list(tmp_path.iterdir())
    assert lines["Devices"] == "2 of 2 devices (cpu)"
    assert lines["Global batch size"] == "6, with 3 per device"
    assert lines["Learning rates"] == (
        "0.02, and 0.01 for the encoder; warm-up over 3 steps; halved every 20,000 steps; "
        "gradient norm clipped at 0.5"
    )
    input_bytes = 3 * 4 * 32 * 40 * 3  # Three examples of four source views.
    assert input_bytes < 1e9 * float(lines["Memory per device"].split()[0]) < 1000 * input_bytes

    main(make_argv(tmp_path / "run", *settings, "train.log_every=1"))
    log = read_log(tmp_path / "run")
    assert [line["learning_rate"] / 0.02 for line in log] == pytest.approx([1 / 3, 2 / 3, *[1] * 4])
    capsys.readouterr()
    main([*make_argv(tmp_path / "run", *settings, "train.steps=9"), "--dry-run"])
    assert "from step 6 to 9" in capsys.readouterr().out
    assert "different run" in run_expecting_error(capsys, *make_argv(tmp_path / "run"), "--dry-run")


@dataclass(frozen=True)
class NaNModel(toy_trainable_model.ToyTrainableModel):
    """Produces NaN for flipped examples, or for all examples if `always` is set."""

    always: bool = False

    def encode(self, params, sources):
        is_nan = self.always | (sources.cameras.focal[0, 0] < 0)
        return super().encode(params, sources) * jnp.where(is_nan, jnp.nan, 1)


@pytest.mark.slow
def test_non_finite_updates_are_skipped_logged_and_abort_at_limit(tmp_path):
    def train_network(name, network):
        config = nj.load_config(
            CONFIG, make_flags(f"output_dir={tmp_path / name}", "train.steps=25")
        )
        model = replace(
            config.model, loader=lambda _: toy_trainable_model.load().replace(network=network)
        )
        return nj.run_training(replace(config, model=model))

    result = train_network("sometimes", NaNModel())
    assert 5 < read_log(result.folder)[-1]["skipped"] < 20
    chex.assert_tree_all_finite(result.model.params)
    assert (result.model.params["gain"] > 0.8).all()
    with pytest.raises(nj.UserError, match="last 20 updates were not finite"):
        train_network("always", NaNModel(always=True))
    assert not (tmp_path / "always" / "weights").exists()


@pytest.mark.slow
def test_finished_run_rejects_conflicting_commands(tmp_path, capsys):
    command = make_argv(tmp_path)
    main(command)
    original_params = nj.load_params(tmp_path / "weights")
    assert "train.rays was 32" in run_expecting_error(
        capsys, *command, *make_flags("train.rays=16")
    )
    assert "has completed 6 steps" in run_expecting_error(
        capsys, *command, *make_flags("train.steps=5")
    )
    assert "separate directories" in run_expecting_error(
        capsys, "attack", *command[1:], "--overwrite"
    )
    own_weights_flags = make_flags(f"model.weights={tmp_path}/weights")
    assert "would replace" in run_expecting_error(
        capsys, *command, *own_weights_flags, "--overwrite"
    )
    (tmp_path / "checkpoints" / "000000006" / "checkpoint.json").write_text("{")
    assert "000000006 is corrupt" in run_expecting_error(capsys, *command)
    chex.assert_trees_all_equal(nj.load_params(tmp_path / "weights"), original_params)


@pytest.mark.slow
def test_corrupt_scene_saves_checkpoint_before_failing(tmp_path, capsys):
    for name in ("bad", "c", "d", "e"):
        write_planar_scene(tmp_path / "scenes" / name)
    (tmp_path / "scenes" / "bad" / "poses_bounds.npy").write_bytes(b"")
    data = f"train.data=(('{tmp_path}/scenes',1,1),('generated/1',3,16))"
    with pytest.raises(SystemExit, match="2"):
        main(make_argv(tmp_path / "run", data, "train.steps=500"))
    assert "bad/poses_bounds.npy is truncated" in capsys.readouterr().err
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--config.train.steps=0", "train.steps must be from 1"),
        ("--config.train.data=(('generated/1',0,1),)", "weights above 0"),
        ("--config.train.data=(('nowhere',1,1),)", "train.data: nowhere does not exist"),
        ("--config.train.data=(('generated/1',1,24),)", "scene.factor gives"),
        ("--config.scene.num_sources=18", "only 18 training views"),
        ("--coordinator=127.0.0.1:1", "needs --hosts"),
    ],
)
def test_invalid_train_config_fails_before_writing_output(flag, expected_message, tmp_path, capsys):
    assert expected_message in run_expecting_error(capsys, *make_argv(tmp_path / "run"), flag)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", ["attack.patch=(0,0,0.5,0.5)", "defense.jpeg=75"])
def test_train_rejects_unsupported_settings(setting, capsys):
    command = "train", "--config", "finetune_demo:adversarial", *make_flags(setting)
    assert "the attack" in run_expecting_error(capsys, *command)
