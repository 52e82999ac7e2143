"""How many `:quick` steps reach the PSNR of the reference's 500 steps, and how much sooner.

Each side renders its own result, on every `stride`-th pixel.
"""

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.arguments import make_parser, parse_arguments
from benchmarks.timing import measure_reference, time_call
from nerfool_jax.builders.attack import make_recipe
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.config import replace_fields

STEP_COUNTS = (6, 9, 12, 15, 18, 21, 24, 32, 40, 48, 64, 96, 128, 192)


def main():
    arguments, config = parse_arguments(make_parser(__doc__), ":quick")
    nj.configure()
    inputs, (target,), stride = load_inputs(config), config.scene.targets, config.stride
    model, camera = inputs.model, inputs.scene.camera(target)
    sources, results = inputs.scene.views(inputs.sources[target]), []
    ground_truth = inputs.scene.image(target)[::stride, ::stride]

    def compute_psnr(encoding):
        render = nj.render_view(model, encoding, camera, camera.pixels()[::stride, ::stride])
        return nj.psnr(render.rgb, ground_truth)

    def attack(steps):
        recipe = make_recipe(replace_fields(config.attack, {"steps": steps}))
        result = nj.run_attack(model, sources, camera, jax.random.key(config.seed), recipe=recipe)
        results.append(jax.block_until_ready(result))

    peer = measure_reference(arguments.model, arguments.checkout, "damage", arguments.flags)
    peer_psnr, peer_seconds = nj.psnr(np.array(peer["rgb"]), ground_truth), peer["seconds"]
    clean_psnr = compute_psnr(sources)
    print(f"clean {clean_psnr:.2f} dB; reference {peer_psnr:.2f} dB in {peer_seconds:.1f} s")
    attack(1)
    for steps in STEP_COUNTS:
        seconds = time_call(lambda: attack(steps))  # noqa: B023
        psnr = compute_psnr(results.pop().encoding)
        print(f"{steps} steps: {psnr:.2f} dB in {seconds:.2f} s, {peer_seconds / seconds:.0f}x")
        if psnr <= peer_psnr:
            break


if __name__ == "__main__":
    main()
