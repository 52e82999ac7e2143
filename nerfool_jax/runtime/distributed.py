"""Multi-host start-up, collectives and shutdown. Only host 0 writes, so no disk need be shared."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from nerfool_jax.errors import UserError
from nerfool_jax.runtime.launchers import choose_local_gpus

# A host that waits in a collective on an accelerator learns of a dead peer only by its heartbeat.
HEARTBEAT_TIMEOUT_SECONDS = 30
# Hosts reach JAX's shutdown barrier together, since `wait_for_all_hosts` has no timeout.
SHUTDOWN_TIMEOUT_SECONDS = 40
INTERRUPTED_STATUS = 130


def is_primary_host() -> bool:
    """Whether this is host 0, which writes all output."""
    return jax.process_index() == 0


def broadcast_from_primary(tree: Any) -> Any:
    """Returns host 0's `tree` as NumPy arrays. Every host must call it with the same shapes."""
    if jax.process_count() == 1:
        return tree
    return jax.tree.map(np.asarray, multihost_utils.broadcast_one_to_all(tree))


def is_true_on_any_host(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all hosts, each of which must call it."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.int32(flag)).any())


def wait_for_all_hosts() -> None:
    """Blocks until every host has called it."""
    is_true_on_any_host(False)


def connect_devices() -> None:
    """Runs the first collective, before the hosts do work of unequal length.

    Only that one has a timeout, since it creates the communicator.
    """
    if jax.process_count() == 1:
        return
    if not jax.distributed.is_initialized():
        raise UserError(f"Found {jax.process_count()} hosts. Pass --cluster on each host.")
    abort_on_uncaught_exception()
    if len({len(jax.local_devices(host)) for host in range(jax.process_count())}) > 1:
        raise UserError("The hosts differ in their number of devices. It must be equal.")
    wait_for_all_hosts()


def check_hosts_agree(digest: str) -> None:
    """Raises a `UserError` unless all hosts have the same `digest` of their config and data."""
    local_digest = np.frombuffer(digest.encode(), np.uint8).astype(np.int32)
    if is_true_on_any_host(bool((broadcast_from_primary(local_digest) != local_digest).any())):
        raise UserError(
            "The hosts differ in their config, weights or scenes. They must be identical."
        )


def initialize_distributed(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Connects this process to the other hosts.

    Args:
        coordinator: "ADDRESS:PORT" of host 0, or None to detect a TPU pod, Slurm or MPI.
        hosts: The number of hosts; required with `coordinator`.
        host: The index of this host, from 0; required with `coordinator`.
    """
    if coordinator and not (hosts and host is not None and 0 <= host < hosts):
        raise UserError("--coordinator needs --hosts, and --host from 0 to --hosts minus 1.")
    local_gpus = None if coordinator else choose_local_gpus(os.environ)
    # That service would swallow a SIGTERM that arrives before training installs its own handler.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            local_device_ids=local_gpus,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,  # The default binds every interface.
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not connect to the other hosts ({str(error).splitlines()[0]}).\n"
            "Outside a TPU pod, Slurm or MPI, give --coordinator, --hosts and --host."
        ) from error
    abort_on_uncaught_exception()


@functools.cache
def abort_on_uncaught_exception() -> None:
    """Makes an uncaught exception skip JAX's shutdown barrier, which the others never reach."""
    print_exception = sys.excepthook

    def print_and_abort(exception_type: type[BaseException], *arguments: Any) -> None:
        print_exception(exception_type, *arguments)
        if not issubclass(exception_type, KeyboardInterrupt):  # All hosts raise that together.
            _abort_process(1)

    sys.excepthook = print_and_abort


@contextlib.contextmanager
def abort_on_error_status() -> Iterator[None]:
    """Like `abort_on_uncaught_exception`, for the `SystemExit` with which a user error ends."""
    try:
        yield
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int) and system_exit.code not in (0, INTERRUPTED_STATUS):
            _abort_process(system_exit.code)
        raise


def _abort_process(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
