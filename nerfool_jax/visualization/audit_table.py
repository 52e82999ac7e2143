"""An audit's main table, for the terminal and the report."""

from typing import Any

from nerfool_jax.visualization.table_export import TextTable, format_score


def make_audit_table(findings: dict[str, Any]) -> TextTable:
    """Returns each model's worst-case PSNR per epsilon, from the contents of audit.json."""
    models = findings["models"]
    return TextTable(
        "Mean worst-case PSNR in dB, by perturbation budget in 8-bit levels",
        ["Lowest PSNR at epsilon", *(f"{case['epsilon']:g}" for case in models[0]["worst"])],
        [
            [model["weights"], *(format_score("psnr", c["mean"]["psnr"]) for c in model["worst"])]
            for model in models
        ],
    )
