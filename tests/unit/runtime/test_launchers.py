"""The assignment of GPUs under Slurm and MPI, and the launcher scripts with mock commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nerfool_jax as nj
from nerfool_jax.runtime import distributed
from nerfool_jax.runtime.launchers import choose_local_gpus
from nerfool_jax.runtime.profile import GIB, make_gpu_profile
from tests.helpers.object_storage import find_free_port

ROOT = Path(__file__).parents[3]
EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
METACHARACTER_FLAG = """--config.train.data=(('gs://b/$(echo a) "b";',1,4),)"""
LOG_CALL = """
import json, os, pathlib, subprocess, sys
with open(os.environ["CALL_LOG"], "a") as log:
    print(json.dumps([pathlib.Path(sys.argv[0]).name, *sys.argv[1:]]), file=log)
"""
# Each training command consumes one of OUTCOMES, and runs in a shell as it would over ssh.
MOCK_GCLOUD = """
state, outcomes = (pathlib.Path(os.environ["HOME"], name) for name in ("state", "outcomes"))
verb = sys.argv[4]
if verb == "describe":
    print(state.read_text()) if state.exists() else sys.exit("NOT_FOUND")
elif verb == "create":
    state.write_text("READY")
elif verb == "delete":
    state.unlink()
elif "--cluster" in sys.argv[-1]:
    command = sys.argv[-1].removeprefix("--command=")
    subprocess.run(["bash", "-c", command], cwd=state.parent, check=True)
    outcome, *remaining = outcomes.read_text().split()
    outcomes.write_text(" ".join(remaining))
    state.write_text("PREEMPTED" if outcome == "preempted" else "READY")
    sys.exit(outcome != "finished")
"""


def make_slurm_environment(task_count, node_count, local_rank):
    names = "SLURM_NTASKS", "SLURM_STEP_NUM_NODES", "SLURM_LOCALID"
    return dict(zip(names, map(str, (task_count, node_count, local_rank)), strict=True))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_slurm_environment(4, 4, 0) | EIGHT_GPUS, []),
        (make_slurm_environment(16, 2, 5) | EIGHT_GPUS, [5]),
        (make_slurm_environment(4, 2, 1) | EIGHT_GPUS, [4, 5, 6, 7]),
        (make_slurm_environment(16, 2, 5) | {"CUDA_VISIBLE_DEVICES": "0"}, []),
        (make_slurm_environment(2, 1, 1) | EIGHT_GPUS | {"SLURM_GPUS_PER_TASK": "8"}, []),
        (make_slurm_environment(4, 4, 0) | {"JAX_LOCAL_DEVICE_IDS": "0,1"}, None),
        (
            EIGHT_GPUS | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3"},
            [6, 7],
        ),
        (EIGHT_GPUS, None),
    ],
)
def test_processes_divide_all_gpus_of_their_node(environment, expected):
    assert choose_local_gpus(environment) == expected


@pytest.mark.parametrize(("task_count", "node_count"), [(3, 1), (3, 2)])
def test_uneven_placement_is_rejected(task_count, node_count):
    with pytest.raises(nj.UserError, match=r"per.node"):
        choose_local_gpus(make_slurm_environment(task_count, node_count, 0) | EIGHT_GPUS)


@pytest.mark.slow
def test_jax_keeps_all_gpus_visible_for_one_slurm_task_per_node():
    port = str(find_free_port())
    environment = os.environ | make_slurm_environment(1, 1, 0) | EIGHT_GPUS
    environment |= {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
    environment |= {
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    code = f"""
import jax, {distributed.__name__} as distributed
distributed.initialize_distributed(None, None, None)
assert jax.config.values["jax_cuda_visible_devices"] == "all" """
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("compute_capability", [7.0, 9.0])
def test_gpu_programs_do_not_shard_their_autotuning(compute_capability):
    options = dict(make_gpu_profile(16 * GIB, compute_capability).compiler_options)
    assert options["xla_gpu_shard_autotuning"] is False


@pytest.fixture
def run_launcher(tmp_path):
    """Returns a function that runs a launcher, and returns its status and the mocks' calls."""

    def run_launcher(script, arguments, mocks, **variables):
        for name, code in mocks.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!{sys.executable} -S\n{LOG_CALL}{code}")
            (tmp_path / name).chmod(0o755)
        log = tmp_path / "calls.jsonl"
        log.write_text("")
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": tmp_path, "CALL_LOG": log}
        process = subprocess.run([ROOT / "launchers" / script, *arguments], env=variables)
        return process.returncode, list(map(json.loads, log.read_text().splitlines()))

    return run_launcher


@pytest.mark.parametrize(("status", "requeue_count"), [(0, 0), (2, 0), (130, 1)])
def test_slurm_script_requeues_only_an_interrupted_job(run_launcher, status, requeue_count):
    mocks = {"srun": f"sys.exit({status})", "scontrol": ""}
    variables = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    actual_status, (srun, *others) = run_launcher(
        "slurm.sh", [METACHARACTER_FLAG], mocks, **variables
    )
    assert actual_status == status and others == [["scontrol", "requeue", "7"]] * requeue_count
    assert srun[2:] == ["nerfool", "train", "--cluster", METACHARACTER_FLAG]
    assert run_launcher("slurm.sh", ["--overwrite"], mocks, **variables) == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outcomes", "has_pod", "expected_status", "create_count", "delete_count"),
    [
        ("failed preempted failed finished", False, 0, 2, 2),
        ("failed failed", False, 1, 1, 1),
        ("finished", True, 0, 0, 0),
    ],
)
def test_tpu_script_recreates_a_preempted_pod(
    run_launcher, tmp_path, outcomes, has_pod, expected_status, create_count, delete_count
):
    (tmp_path / "outcomes").write_text(outcomes)
    if has_pod:
        (tmp_path / "state").write_text("READY")
    mocks = {"gcloud": MOCK_GCLOUD, "git": "", "nerfool-jax/.venv/bin/nerfool": ""}
    variables = {"TPU_NAME": "pod", "ZONE": "zone", "RETRY_SECONDS": "0", "MAX_FAILURE_COUNT": "2"}
    status, calls = run_launcher(
        "tpu_pod.sh", ["gs://b/run", METACHARACTER_FLAG], mocks, **variables
    )
    verbs = [call[4] for call in calls if call[0] == "gcloud"]
    assert status == expected_status
    assert (verbs.count("create"), verbs.count("delete")) == (create_count, delete_count)
    command = [
        "nerfool",
        "train",
        "--cluster",
        "--config.output_dir=gs://b/run",
        METACHARACTER_FLAG,
    ]
    assert [call for call in calls if call[0] == "nerfool"] == [command] * len(outcomes.split())
    for arguments in (["runs/local"], ["gs://b/run", "--overwrite"]):
        assert run_launcher("tpu_pod.sh", arguments, mocks, **variables) == (2, [])
