"""Compares the `gpu` ops with `xla` in float32, and prints the result as JSON.

python -m benchmarks.accelerator.accuracy ops SHARD SHARD_COUNT
python -m benchmarks.accelerator.accuracy model SEED_COUNT CONFIG [OVERRIDES]
"""

import contextlib
import json
import sys

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.cases import load_config_from_flags
from nerfool_jax.builders.attack import make_recipe
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.metrics.image import crop_margins
from tests.helpers.op_cases import TOLERANCES, list_comparisons, measure_errors


def check_ops(shard, shard_count):
    comparisons = list_comparisons()[int(shard) :: int(shard_count)]
    errors = {(case, name): measure_errors(case, name) for case, name in comparisons}
    return {
        "count": len(errors),
        "failures": [
            f"{case} under {name}: value {error[0]:.1e}, gradient {error[1]:.1e}"
            for (case, name), error in errors.items()
            if not np.less(error, TOLERANCES[name]).all()
        ],
    }


@contextlib.contextmanager
def use_float32():
    with nj.use_ops("xla"), jax.default_matmul_precision("highest"):
        yield


def compare_model(seed_count, *flags):
    """Attacks each target view with each seed in both precisions.

    Returns the lowest PSNR between two renders of the same sources, clean or attacked; the largest
    difference of their scores; and the mean score that each precision's whole attack ends at.
    """
    config = load_config_from_flags(list(flags))
    inputs, recipe = load_inputs(config), make_recipe(config.attack)
    model, scene = inputs.model, inputs.scene
    precisions = {"gpu": lambda: nj.use_ops("gpu"), "float32": use_float32}
    agreements, score_shifts, attacked_scores = [], [], {name: [] for name in precisions}

    def render(precision, sources, target):
        with precisions[precision]():
            return nj.render_view(model, sources, scene.camera(target))

    def score(rendering, target):
        pair = np.asarray(rendering.rgb), scene.image(target)
        return float(nj.psnr(*(crop_margins(image, config.crop) for image in pair)))

    def render_both(sources, target):
        renders = {name: render(name, sources, target) for name in precisions}
        error = np.mean(np.subtract(renders["gpu"].rgb, renders["float32"].rgb) ** 2)
        agreements.append(float(-10 * np.log10(error)))
        score_shifts.append(score(renders["gpu"], target) - score(renders["float32"], target))
        return renders

    for target, indices in inputs.sources.items():
        sources = scene.views(indices)
        clean_renders = render_both(sources, target)
        for seed, name in ((seed, name) for seed in range(int(seed_count)) for name in precisions):
            view = nj.OneView(scene.camera(target), clean_render=clean_renders[name])
            with precisions[name]():
                result = nj.run_attack(model, sources, view, jax.random.key(seed), recipe=recipe)
            attacked_scores[name].append(score(render_both(result.sources, target)[name], target))
    return {
        "agreement": np.min(agreements),
        "score_shift": np.abs(score_shifts).max(),
        "attacked_scores": attacked_scores,
    }


if __name__ == "__main__":
    nj.configure()
    function = {"ops": check_ops, "model": compare_model}[sys.argv[1]]
    print(json.dumps(function(*sys.argv[2:])))
