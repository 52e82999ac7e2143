"""Training on several hosts, which are processes that connect over loopback."""

import signal
import time

import numpy as np
import optax
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from tests.helpers.commands import make_flags
from tests.helpers.synthetic import SMALL_MODEL_OPTIONS
from tests.helpers.training_processes import (
    COMMAND,
    CONFIG,
    assert_checkpoints_close,
    list_host_flags,
    load_last_checkpoint,
    make_argv,
    read_log,
    wait_for_exit_codes,
    wait_for_path,
)

pytestmark = pytest.mark.slow

# Host 0 writes each report for longer than JAX's shutdown barrier waits.
SLOW_VALIDATION = f"""
import time
from nerfool_jax.commands import validation
from nerfool_jax.runtime import distributed
distributed.SHUTDOWN_TIMEOUT_SECONDS, write_report = 4, validation.write_report
delay = lambda: time.sleep(6 * distributed.is_primary_host())
validation.write_report = lambda *arguments: (delay(), write_report(*arguments))
{COMMAND}
"""
RAISES_IN_STEP = f"""
from nerfool_jax.training.loop import TrainingLoop
TrainingLoop._log_metrics = lambda _: 1 / 0
{COMMAND}
"""
# Like a host that waits in an accelerator's collective, which does not notice a closed connection.
BLOCKS_IN_STEP = RAISES_IN_STEP.replace("1 / 0", "__import__('time').sleep(1000)")


@pytest.fixture
def start_hosts(start_process):
    """Returns a function that starts a cluster. Only host 0 gets the real output directory."""

    def start_hosts(host_count, directory, *settings, device_count=1, codes=None, config=CONFIG):
        return [
            start_process(
                [*make_argv(f"{directory}{host or ''}", *settings, config=config), *flags],
                device_count,
                codes[host] if codes else COMMAND,
            )
            for host, flags in enumerate(list_host_flags(host_count))
        ]

    return start_hosts


def test_hosts_stop_together_validate_together_and_resume_on_one_host(start_hosts, tmp_path):
    run = tmp_path / "run"
    primary, secondary = start_hosts(2, run, "train.steps=100000", "train.save_every=3")
    wait_for_path(run / "checkpoints", primary)
    secondary.terminate()
    assert wait_for_exit_codes(primary, secondary) == [130, 130]

    step = int(max((run / "checkpoints").iterdir()).name) + 2
    settings = f"train.steps={step}", "train.validate_every=100000"
    hosts = start_hosts(2, run, *settings, codes=[SLOW_VALIDATION] * 2)
    assert wait_for_exit_codes(*hosts) == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    flags = make_flags(f"model.weights={run}/weights", f"output_dir={tmp_path}/attack")
    expected = nj.run_job("attack", nj.load_config(CONFIG, flags)).metrics["mean"]
    for kind in ("clean", "attacked"):
        assert read_log(run)[-1][f"{kind}/psnr"] == pytest.approx(expected[kind]["psnr"], abs=0.01)

    main(make_argv(run, f"train.steps={step + 2}"))
    main(make_argv(tmp_path / "uninterrupted", f"train.steps={step + 2}", "train.batch=2"))
    assert_checkpoints_close(run, tmp_path / "uninterrupted", rtol=2e-2)


def test_exception_on_one_host_ends_all_hosts(start_hosts, tmp_path):
    settings = "train.steps=100000", "train.log_every=1", "train.batch=1"
    primary, secondary = start_hosts(
        2, tmp_path / "run", *settings, codes=[COMMAND, RAISES_IN_STEP]
    )
    wait_for_path(tmp_path / "run" / "log.jsonl", primary)
    assert secondary.wait(200) == 1 and primary.wait(60) != 0


@pytest.mark.extended
@pytest.mark.parametrize("failing_host", [0, 1])
def test_exception_ends_a_host_that_is_blocked(start_hosts, tmp_path, failing_host):
    codes = [RAISES_IN_STEP if host == failing_host else BLOCKS_IN_STEP for host in (0, 1)]
    hosts = start_hosts(2, tmp_path / "run", "train.log_every=1", codes=codes)
    assert hosts[failing_host].wait(200) == 1 and hosts[1 - failing_host].wait(60) != 0


@pytest.mark.extended
def test_sigkill_of_any_host_resumes_on_any_host_count(start_hosts, tmp_path):
    """Every step saves, so host 0 is nearly always within a save."""
    run, rng = tmp_path / "run", np.random.default_rng(0)
    settings = "train.steps=150", "train.save_every=1", "train.batch=4"
    for host_count, killed_host, step in [(2, 0, 10), (4, 3, 40), (3, 0, 70), (2, 1, 100)]:
        hosts = start_hosts(host_count, run, *settings)
        while max((path.name for path in run.glob("checkpoints/0*")), default="") < f"{step:09d}":
            assert hosts[0].poll() is None
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.2))
        hosts[killed_host].kill()
        codes = wait_for_exit_codes(*hosts, timeout=60)
        assert codes[killed_host] == -signal.SIGKILL and all(codes)
    main(make_argv(run, *settings))
    main(make_argv(tmp_path / "uninterrupted", *settings))
    actual, expected = (
        load_last_checkpoint(d)["weights"] for d in (run, tmp_path / "uninterrupted")
    )
    assert optax.tree.norm(optax.tree.sub(actual, expected)) < 1e-3 * optax.tree.norm(expected)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "batch_size"), [("ibrnet", 8), ("mvsnerf", 8), ("mvsnerf", 2)])
def test_eight_devices_on_four_hosts_match_one_device(start_hosts, tmp_path, name, batch_size):
    settings = (
        *("scene.path=generated/1", "scene.factor=12", "scene.size=()", "scene.num_sources=3"),
        *("model.weights=", f"model.network={name}"),
        f"model.options={tuple(SMALL_MODEL_OPTIONS[name].items())}",
        *("train.steps=1", f"train.batch={batch_size}", "train.rays=37", "train.crop=(32,64)"),
        "train.validate_every=0",
    )
    config = f"finetune_{name}:adversarial"
    hosts = start_hosts(4, tmp_path / "cluster", *settings, device_count=2, config=config)
    assert wait_for_exit_codes(*hosts) == [0] * 4
    assert wait_for_exit_codes(*start_hosts(1, tmp_path / "one", *settings, config=config)) == [0]
    # After one step, Adam's first moment is proportional to the gradient.
    actual, expected = (load_last_checkpoint(tmp_path / n)["mean"] for n in ("cluster", "one"))
    error = optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected)
    print(f"Relative error of the gradient: {error:.1e}")
    assert error < 5e-3
