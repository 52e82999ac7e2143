"""Assigns a node's GPUs to the processes that Slurm or Open MPI starts on it.

By default JAX gives each process the one GPU at its local rank. With one process per node, that
leaves the other GPUs idle, and if the launcher binds GPUs to processes, that GPU is not visible.
"""

from collections.abc import Mapping
from pathlib import Path

from nerfool_jax.errors import UserError


def choose_local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this process's `local_device_ids`: empty for all visible GPUs, None for JAX's choice.

    Args:
        environment: The process's environment variables.
    """
    placement = _read_placement(environment)
    if placement is None or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    local_rank, process_count = placement
    gpu_count = _count_visible_gpus(environment)
    is_bound = "SLURM_GPUS_PER_TASK" in environment or gpu_count < process_count
    if process_count == 1 or is_bound:
        return []
    if gpu_count % process_count:
        raise UserError(
            f"This node's {gpu_count} GPUs cannot be divided among its {process_count} processes. "
            "Start one process per node, or one per GPU."
        )
    gpus_per_process = gpu_count // process_count
    return list(range(local_rank * gpus_per_process, (local_rank + 1) * gpus_per_process))


def _read_placement(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns the local rank and the process count on this node. Like JAX, it prefers Open MPI."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return (
            int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]),
            int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        )
    if "SLURM_STEP_NUM_NODES" in environment:
        task_count, node_count = (
            int(environment[name]) for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES")
        )
        if task_count % node_count:
            raise UserError(
                f"Slurm runs {task_count} tasks on {node_count} nodes. Set --ntasks-per-node=1."
            )
        return int(environment["SLURM_LOCALID"]), task_count // node_count
    return None


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    """Counts without CUDA, which must not start before `jax.distributed`."""
    if "CUDA_VISIBLE_DEVICES" in environment:
        return len(list(filter(None, environment["CUDA_VISIBLE_DEVICES"].split(","))))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
