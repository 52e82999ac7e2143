"""Projected gradient ascent (PGD): the one attack loop, compiled as one program."""

import time
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from nerfool_jax.attacks.objectives import Objective
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.problem import Problem, Step, get_default_ray_count
from nerfool_jax.attacks.target_samplers import Target
from nerfool_jax.attacks.threat_models import Threat
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import choose_encoder_size
from nerfool_jax.rendering.ray_renderer import ProgressCallback
from nerfool_jax.runtime import sharding
from nerfool_jax.runtime.backend import release_freed_memory
from nerfool_jax.runtime.compilation import Program
from nerfool_jax.runtime.distributed import broadcast_from_primary
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import RAY_AXES, AxisName, is_traced

HISTORY_BLOCK_SIZE = 1024  # The loss history grows in blocks, so most step counts share a program.
SECONDS_PER_CALL = 20  # Progress and Ctrl-C are handled between calls; each call maps memory anew.
EVALUATION_BATCH_COUNT = 8  # Restarts are compared on this many steps' rays.


class _State(struct.PyTreeNode):
    step: Int[Array, ""]
    key: PRNGKeyArray
    perturbation: Any
    optimizer_state: optax.OptState
    losses: Float[Array, " capacity"]
    is_finite: Array


def run_pgd(
    axis_name: AxisName, problem: Problem, recipe: Recipe, key: PRNGKeyArray, loss_count: int = 0
) -> tuple[Any, Float[Array, " loss_count"]]:
    """Returns the perturbation and the first `loss_count` losses of one restart.

    It is one pure loop, whose rays are sharded over `axis_name`.
    """
    problem, recipe = jax.lax.stop_gradient((problem, recipe))
    state = _initialize_state(problem.threat, recipe, problem.sources, key, loss_count + 1)
    state = _run_steps(axis_name, problem, recipe, state, jnp.asarray(recipe.steps))
    return _finish_perturbation(problem.threat, state, problem.sources), state.losses[:loss_count]


def optimize_perturbation(
    problem: Problem, recipe: Recipe, key: PRNGKeyArray, progress: ProgressCallback | None = None
) -> tuple[Any, Float[Array, " steps"]]:
    """Returns the perturbation and the losses of the restart with the highest objective."""
    problem, recipe = _promote_integers(problem), _promote_integers(recipe)
    mesh = None if is_traced(problem, recipe, key) else make_attack_mesh(problem)

    def run_restart(index: int) -> tuple[Any, Array]:
        restart_key = jax.random.fold_in(key, 2**31 + index) if index else key
        if mesh is None:
            return run_pgd(None, problem, recipe, restart_key, loss_count=recipe.steps)

        def report_progress(step: int, step_count: int) -> None:
            if progress:
                progress(index * step_count + step, recipe.restarts * step_count)

        return _run_in_segments(mesh, problem, recipe, restart_key, report_progress)

    def evaluate_restart(result: tuple[Any, Array]) -> Array:
        inputs = jax.lax.stop_gradient(problem), result[0], key
        if mesh is None:
            return _evaluate(None, recipe.rays, *inputs)
        loss = _evaluate_on_mesh(mesh, recipe.rays, *sharding.replicate(inputs, mesh))
        return sharding.unreplicate(loss)

    best = run_restart(0)
    best_loss = evaluate_restart(best) if recipe.restarts > 1 else 0
    for result in map(run_restart, range(1, recipe.restarts)):
        loss = evaluate_restart(result)
        best, best_loss = optax.tree.where(loss > best_loss, (result, loss), (best, best_loss))
    return best


def take_pgd_step(
    problem: Problem, recipe: Recipe, key: PRNGKeyArray, perturbation: Any, optimizer_state: Any
) -> tuple[tuple[Any, Any], float]:
    """Takes one step, for an attack whose `problem` changes between the steps.

    The objective's `progress` is 0. Returns ((perturbation, optimizer state), loss) on the host.
    """
    problem, recipe = _promote_integers(problem), _promote_integers(recipe)
    mesh = make_attack_mesh(problem)
    state = _State(jnp.int32(0), key, perturbation, optimizer_state, jnp.zeros(1), jnp.bool(True))
    state = _run_steps_on_mesh(mesh, *sharding.replicate((problem, recipe, state), mesh), 1)
    _check_finite(state)
    return jax.device_get((state.perturbation, state.optimizer_state)), state.losses.item()


def lower_pgd(problem: Problem, recipe: Recipe) -> Iterator[jax.stages.Lowered]:
    """Yields the programs that `optimize_perturbation` calls, to compile them in advance."""
    problem, recipe = _promote_integers(problem), _promote_integers(recipe)
    inputs = problem.threat, recipe, problem.sources, jax.random.key(0), _get_capacity(recipe)
    yield _initialize_state.lower(*inputs)
    mesh = make_attack_mesh(problem)
    state = jax.tree.map(
        lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())),
        _initialize_state.eval_shape(*inputs),
    )
    parts = sharding.replicate((problem, recipe), mesh)
    yield _run_steps_on_mesh.jitted.lower(mesh, *parts, state, 0)


def make_attack_mesh(problem: Problem) -> Mesh:
    """Returns a mesh of all local devices, or of as many CPU devices as fit in memory."""
    device_count = get_profile().limit_gradient_devices(jax.local_device_count())
    if problem.has_image_model:  # Every device would render the same image.
        device_count = 1
    encoder_size = choose_encoder_size(problem.models, len(problem.sources.images), device_count)
    return sharding.make_ray_mesh(device_count, encoder_size)


def _promote_integers(part: Any) -> Any:
    """Turns an int in a float field into a float, since each dtype would compile separately."""
    changes = {}
    for field in fields(part) if is_dataclass(part) else []:
        value = getattr(part, field.name)
        if field.type is float and type(value) is int:
            changes[field.name] = float(value)
        elif field.type in (Threat, Objective, Target):
            changes[field.name] = _promote_integers(value)
    return replace(part, **changes) if changes else part


def _get_capacity(recipe: Recipe) -> int:
    return HISTORY_BLOCK_SIZE * (recipe.steps // HISTORY_BLOCK_SIZE + 1)


@partial(jax.jit, static_argnames="capacity")
def _initialize_state(
    threat: Threat, recipe: Recipe, sources: Views, key: Array, capacity: int
) -> _State:
    start_key, key = jax.random.split(key)
    start = optax.tree.scale(recipe.start_scale, threat.start(start_key, sources))
    perturbation = threat.project(start, sources)
    optimizer_state = recipe.optimizer(threat.radius).init(perturbation)
    losses = jnp.zeros(capacity)
    return _State(jnp.int32(0), key, perturbation, optimizer_state, losses, jnp.bool(True))


def _run_steps(
    axis_name: AxisName, problem: Problem, recipe: Recipe, state: _State, stop_step: ArrayLike
) -> _State:
    """Takes steps until `stop_step`, convergence, or a loss or gradient that is not finite."""
    optimizer = optax.with_extra_args_support(recipe.optimizer(problem.threat.radius))

    def take_step(state: _State) -> _State:
        step = Step.sample(
            axis_name, problem, jax.random.fold_in(state.key, state.step), recipe.rays
        )

        def compute_direction(perturbation: Any) -> tuple[Array, Any]:
            return recipe.compute_direction(step, perturbation, state.step / recipe.steps)

        def compute_cost(perturbation: Any) -> Array:
            """For line searches. Its gradient is the one that was summed over the devices."""
            constant = jax.lax.stop_gradient(perturbation)
            value, slope = compute_direction(constant)
            return -value - optax.tree.vdot(slope, optax.tree.sub(perturbation, constant))

        loss, gradient = compute_direction(state.perturbation)
        descent = optax.tree.scale(-1, gradient)  # Optax minimizes.
        updates, optimizer_state = optimizer.update(
            descent, state.optimizer_state, state.perturbation,
            value=-loss, grad=descent, value_fn=compute_cost,
        )  # fmt: skip
        unprojected = optax.apply_updates(state.perturbation, updates)
        return state.replace(
            step=state.step + 1,
            perturbation=problem.threat.project(unprojected, problem.sources),
            optimizer_state=optimizer_state,
            # The last loss also stands for any steps that convergence skips.
            losses=jnp.where(jnp.arange(len(state.losses)) < state.step, state.losses, loss),
            is_finite=jnp.isfinite(loss + optax.tree.sum(gradient)),
        )

    def is_running(state: _State) -> Array:
        is_converged = recipe.is_converged(state.optimizer_state)
        return (state.step < stop_step) & state.is_finite & ~is_converged

    return jax.lax.while_loop(is_running, take_step, state)


@partial(Program, static_argnames="mesh", donate_argnames="state")
def _run_steps_on_mesh(
    mesh: Mesh, problem: Problem, recipe: Recipe, state: _State, stop_step: int
) -> _State:
    """The state is replicated. Each step draws its rays on the devices, and shards them there."""
    run_steps = sharding.map_replicated(partial(_run_steps, RAY_AXES), mesh)
    return run_steps(problem, recipe, state, stop_step)


@partial(jax.jit, static_argnames=("axis_name", "ray_count"))
def _evaluate(
    axis_name: AxisName, ray_count: int, problem: Problem, perturbation: Any, key: Array
) -> Array:
    def compute_loss(key: Array, ray_count: int) -> Array:
        return Step.sample(axis_name, problem, key, ray_count).compute_loss(perturbation)

    if problem.needs_single_view:  # One batch would have only one pose.
        keys = jax.random.split(key, EVALUATION_BATCH_COUNT)
        return jax.lax.map(partial(compute_loss, ray_count=ray_count), keys).mean()
    ray_count = ray_count or get_default_ray_count(problem.sources.cameras.size)
    return compute_loss(key, EVALUATION_BATCH_COUNT * ray_count)


@partial(Program, static_argnames=("mesh", "ray_count"))
def _evaluate_on_mesh(mesh: Mesh, ray_count: int, *inputs: Any) -> Array:
    return sharding.map_replicated(partial(_evaluate, RAY_AXES, ray_count), mesh)(*inputs)


def _run_in_segments(
    mesh: Mesh, problem: Problem, recipe: Recipe, key: Array, progress: ProgressCallback
) -> tuple[Any, Array]:
    """Runs `recipe.steps` steps on `mesh` in segments of about `SECONDS_PER_CALL`.

    Between segments it returns to the host, to report progress and check for NaN.
    """
    threat, sources, step_count = problem.threat, problem.sources, recipe.steps
    state = _initialize_state(threat, recipe, sources, key, _get_capacity(recipe))
    problem, recipe, state = sharding.replicate((problem, recipe, state), mesh)
    state = _run_steps_on_mesh(mesh, problem, recipe, state, 0)  # Only compiles.
    release_freed_memory()
    step, segment_length = 0, 1
    while step < step_count:
        start_time, stop_step = time.perf_counter(), min(step + segment_length, step_count)
        state = _run_steps_on_mesh(mesh, problem, recipe, state, stop_step)
        step = int(state.step)
        _check_finite(state)
        step = step_count if step < stop_step else step  # It has converged.
        seconds = time.perf_counter() - start_time
        segment_length = int(np.ceil(segment_length * SECONDS_PER_CALL / seconds))
        if mesh.is_multi_process:  # All hosts must run the same segments.
            segment_length = int(broadcast_from_primary(np.int32(min(segment_length, step_count))))
        progress(step, step_count)
    state = sharding.unreplicate(state.replace(key=None, optimizer_state=None))
    return _finish_perturbation(threat, state, sources), state.losses[:step_count]


def _check_finite(state: _State) -> None:
    if not state.is_finite:
        raise UserError(
            f"The attack's loss or its gradient is not finite at step {state.step}, so there is no "
            "result. Check that the weights and the poses give a plausible clean render."
        )


@jax.jit
def _finish_perturbation(threat: Threat, state: _State, sources: Views) -> Any:
    perturbation = jax.tree.map(
        lambda x: jnp.where(state.is_finite, x, jnp.nan), state.perturbation
    )
    return threat.finish(perturbation, sources)
