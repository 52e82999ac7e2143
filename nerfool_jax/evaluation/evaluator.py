"""Attacks, renders and scores one target view at a time. It reads and writes no files."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from nerfool_jax.attacks.api import lower_attack, run_attack
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.evaluation.scoring import Scorer
from nerfool_jax.evaluation.victim import Victim
from nerfool_jax.models.protocol import Rendering
from nerfool_jax.rendering.api import trace_encoder
from nerfool_jax.runtime.compilation import compile_in_background
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.runtime.timing import Stopwatch


@dataclass(frozen=True)
class AttackSpec:
    """How the evaluator calls `run_attack`."""

    # From the target view's index and the victim, to `target` and the keyword arguments.
    make_arguments: Callable[[int, Victim], dict[str, Any]]
    seed: int
    is_shared: bool  # Whether one perturbation serves all target views.
    reuses_clean_render: bool  # Whether that is the pseudo ground truth of a `OneView` target.


@dataclass
class ViewResult:
    """What is known of one target view. The evaluator fills in what is missing."""

    index: int
    renders: dict[str, Rendering] = field(default_factory=dict)  # By kind.
    adversarial_views: AdversarialViews | None = None
    losses: list[float] | None = None  # If this invocation attacked.
    scores: Mapping[str, dict[str, float]] = field(default_factory=dict)  # By kind, then metric.
    psnr_margins: Mapping[str, float] = field(default_factory=dict)  # By kind, if `stride` > 1.


@dataclass
class Evaluator:
    inputs: Inputs
    make_victim: Callable[[tuple[int, ...]], Victim]  # From the source view indices.
    attack: AttackSpec | None
    kinds: tuple[str, ...]  # Of the renders of each view.
    scorer: Scorer
    stopwatch: Stopwatch
    listener: Listener
    _victim: Victim | None = None  # The previous view's, whose encodings the next may share.

    def evaluate_view(self, result: ViewResult) -> None:
        """Adds to `result` the attack and the renders that it lacks, and scores all renders."""
        if self.attack and not result.adversarial_views:
            self.attack_view(result)
        for kind in self.kinds:
            self._render(result, kind)
        images = {kind: render.rgb for kind, render in result.renders.items()}
        result.scores = {kind: self.scorer(result.index, rgb) for kind, rgb in images.items()}
        result.psnr_margins = self.scorer.compute_psnr_margins(result.index, images)

    def attack_view(self, result: ViewResult) -> None:
        """Sets `result.adversarial_views` and `result.losses`."""
        assert self.attack
        victim, key, label = self._get_victim(result), jax.random.key(self.attack.seed), "All views"
        if not self.attack.is_shared:
            # A view's result does not depend on which other views are attacked, or in which order.
            key, label = jax.random.fold_in(key, result.index), f"View {result.index}"
        with self.stopwatch.time_phase("attack"):
            arguments = self.attack.make_arguments(result.index, victim)
            sources = (
                victim.sources if self.attack.reuses_clean_render else victim.undefended_encoding
            )
        if self.attack.reuses_clean_render:
            arguments["target"] = self._attach_clean_render(result, victim, **arguments)
        with self.stopwatch.time_phase("attack"):
            progress = partial(self.listener.task, f"{label}: attacking")
            attack = run_attack(
                victim.model, sources, key=key, progress=progress, encode_result=False, **arguments
            )
            result.adversarial_views = AdversarialViews.from_result(
                attack, arguments["threat"], victim.sources, victim.source_indices
            )
            result.losses = attack.losses.tolist()

    def _attach_clean_render(
        self, result: ViewResult, victim: Victim, target: Any, **arguments: Any
    ) -> Any:
        """Returns `target` with the clean render, which is made while the attack compiles."""
        zeros: Any = np.zeros((*target.camera.size, 3), np.float32)
        shaped_target = target.replace(clean_render=Rendering(zeros, zeros[..., 0]))
        programs = itertools.chain(
            [trace_encoder(victim.model, victim.sources).lower()],
            lower_attack(victim.model, victim.sources, shaped_target, **arguments),
        )
        with compile_in_background(programs):
            return target.replace(clean_render=self._render(result, "clean"))

    def _get_victim(self, result: ViewResult) -> Victim:
        indices = self.inputs.sources[result.index]
        if not (self._victim and self._victim.source_indices == indices):
            self._victim = self.make_victim(indices)
        if result.adversarial_views:
            self._victim.set_adversarial_views(result.adversarial_views)
        return self._victim

    def _render(self, result: ViewResult, kind: str) -> Rendering:
        if kind in result.renders:
            return result.renders[kind]
        progress = partial(self.listener.task, f"View {result.index}: {kind} render")
        with self.stopwatch.time_phase("render"):
            camera = self.inputs.scene.camera(result.index)
            render = self._get_victim(result).render(kind, camera, progress)
            if not all(np.isfinite(np.asarray(x)).all() for x in (render.rgb, render.depth)):
                raise UserError(
                    f"The {kind} render of view {result.index} is not finite, so there is no "
                    "result. Check model.weights and the scene's poses."
                )
        result.renders[kind] = render
        return render
