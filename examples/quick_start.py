"""Attacks one target view from Python.

python examples/quick_start.py SCENE WEIGHTS [FACTOR] [STEPS]
"""

import sys

import jax

import nerfool_jax as nj


def main(scene_path, weights, factor=8, steps=nj.Recipe.steps):
    scene = nj.load_scene(scene_path, float(factor))
    model = nj.load_model(weights)
    sources, camera = scene.views(scene.nearest_sources(8)), scene.camera(8)

    clean = nj.render_view(model, sources, camera)
    recipe = nj.Recipe(steps=int(steps))
    attack = nj.run_attack(model, sources, camera, jax.random.key(0), recipe=recipe)
    attacked = nj.render_view(model, attack.encoding, camera)

    clean_psnr, attacked_psnr = (
        nj.psnr(render.rgb, scene.image(8)) for render in (clean, attacked)
    )
    print(f"PSNR {clean_psnr:.2f} -> {attacked_psnr:.2f} dB")


if __name__ == "__main__":
    nj.configure()
    main(*sys.argv[1:])
