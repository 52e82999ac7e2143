"""Validates a config file's own threat model, optimizer and defense, by tracing them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.config import AttackConfig, Config
from nerfool_jax.defenses.transformations import wrap_defense
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.runs.source_code import list_source_code


def make_custom_recipe(attack: AttackConfig) -> Recipe:
    """Returns the recipe of `attack.custom_optimizer`, which may give only its Optax optimizer."""
    assert attack.custom_optimizer
    if isinstance(optimizer := attack.custom_optimizer(attack), Recipe):
        return optimizer
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"it must return an Optax optimizer or a Recipe, not {optimizer!r:.40}")
    names = "steps", "rays", "restarts", "smoothing", "jitter"
    return Recipe(transform=optimizer, **{name: getattr(attack, name) for name in names})


def trace_custom_parts(config: Config, sources: Views) -> dict[str, list[Any]]:
    """Returns each custom part's `describe_program` by field name, or raises `UserError`."""
    attack, key, programs = config.attack, jax.random.key(0), {}

    def run_threat(threat: Any, sources: Views, key: jax.Array) -> Any:
        perturbation = threat.project(threat.start(key, sources), sources)
        views = threat.apply(threat.finish(perturbation, sources), sources)
        chex.assert_trees_all_equal_shapes(tuple(views), (sources, sources))
        return threat.radius, views

    def run_optimizer(recipe: Recipe, images: jax.Array, radius: jax.Array) -> Any:
        optimizer = optax.with_extra_args_support(recipe.optimizer(radius))
        extra = {"value": radius, "grad": images, "value_fn": jnp.sum}
        return recipe, optimizer.update(images, optimizer.init(images), images, **extra)

    def run_defense(defense: Any, images: jax.Array, key: jax.Array) -> Any:
        outputs = defense(images, key), defense.imitate(images, key)
        chex.assert_equal_shape([images, *outputs])
        return outputs, jax.grad(lambda x: defense.imitate(x, key).sum())(images)

    def trace_threat(make_threat: Callable[[AttackConfig], Any]) -> list[Any]:
        program = _trace_part(run_threat, threat := make_threat(attack), sources, key)
        _check_scorable(threat.apply(threat.start(key, sources), sources), sources, attack.surface)
        return program

    def trace_optimizer(_: Any) -> list[Any]:
        recipe = make_custom_recipe(attack)
        code = list_source_code(type(recipe))  # Its `compute_direction` is not traced.
        return [*_trace_part(run_optimizer, recipe, sources.images, 1.0), *code]

    candidates: dict[str, tuple[Any, Callable[[Any], list[Any]]]] = {
        "attack.custom_threat": (
            attack.custom_threat,
            trace_threat,
        ),
        "attack.custom_optimizer": (
            attack.custom_optimizer,
            trace_optimizer,
        ),
        "defense.custom": (
            config.defense.custom,
            lambda part: _trace_part(run_defense, wrap_defense(part), sources.images, key),
        ),
    }
    for name, (part, trace) in candidates.items():
        if part is not None:
            with report_user_code_errors(f"{name} failed."):
                programs[name] = trace(part)
    return programs


def describe_program(traced: jax.stages.Traced) -> tuple[str, list[Any]]:
    """Returns the lowered text, and the arrays that it closes over, which the text may omit.

    Unlike the source, these cover all that a function calls, and no comment or path.
    """
    return traced.lower(lowering_platforms=("cpu",)).as_text(), traced.jaxpr.consts


@contextlib.contextmanager
def report_user_code_errors(subject: str) -> Iterator[None]:
    """Converts any exception to a `UserError` whose message starts with `subject`."""
    try:
        yield
    except Exception as error:  # The user's code can raise anything.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(f"{subject} {cause}") from error


def _check_scorable(views: tuple[Views, Views], clean: Views, surface: str) -> None:
    """A run stores only images and poses, and applies them to the victim by `attack.surface`."""
    encoder_inputs, color_inputs = views
    expected_images = (encoder_inputs if surface == "images" else clean).images
    if not np.array_equal(color_inputs.images, expected_images):
        raise ValueError(f"the images that it samples colors from contradict {surface=}")
    for name in ("focal", "principal_point", "depth_range"):
        if not np.array_equal(getattr(encoder_inputs.cameras, name), getattr(clean.cameras, name)):
            raise ValueError(
                f"it changes the cameras' {name}, but only images and poses may change"
            )


def _trace_part(function: Callable[..., Any], part: Any, *arguments: Any) -> list[Any]:
    """`part` is an argument too, so that one that is not a pytree fails here."""
    text, constants = describe_program(jax.jit(function, keep_unused=True).trace(part, *arguments))
    static_values = [
        v for v in getattr(part, "__dict__", {}).values() if isinstance(v, int | float)
    ]
    return [text.encode(), *constants, *jax.tree.leaves(part), *static_values]
