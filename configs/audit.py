"""Audits the demo model on the demo scene. The `audit` command accepts any attack config.

python -m nerfool_jax.audit --config audit
python -m nerfool_jax.audit --config audit --config.audit.weights="('mvsnerf/demo','my/weights')"
python -m nerfool_jax.audit --config audit --config.defense.jpeg=75
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    return start_from("demo", variant)
