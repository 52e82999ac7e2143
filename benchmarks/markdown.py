"""Formats the results of `benchmarks.table` as a Markdown table."""

import math

from benchmarks.cases import CASES, RENDERING_TASKS, TASKS
from nerfool_jax.config import PAPER_ATTACK

DISPLAY_NAMES = {"ibrnet": "IBRNet", "gnt": "GNT", "mvsnerf": "MVSNeRF"}
# The (encoder, ray network) cost of a task, in forward passes. The gradients with respect to the
# inputs and to the weights cost one pass each; a universal attack also renders the clean rays.
PASS_COUNTS = {
    "step": (2, 2),
    "universal": (2, 3),
    "attack": (2, 2),
    "plain": (3, 3),
    "adversarial": (5, 5),
}
# The reference has one step function for both scopes, and no bfloat16.
REFERENCE_TASKS = {"bfloat16": "render", "universal": "step", "attack": "step"}


def format_results(results):
    """Returns the table of `results`, the contents of table.json, without its empty columns."""
    rows = [
        _format_row(name, task, results[name], results["device"])
        for name in CASES
        for task in TASKS
        if "api" in _get_task_result(results.get(name, {}), task)
    ]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    body = [[row[column] for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _get_task_result(case_results, task):
    """Follows the key "as", which names another task with the same measurement."""
    result = case_results.get(task, {})
    return case_results.get(result["as"], {}) if "as" in result else result


def _format_row(name, task, case_results, device):
    case, result = CASES[name], _get_task_result(case_results, task)
    time_key = "whole" if task == "attack" else "seconds"
    api, command, workload = result["api"], result.get("command", {}), result["work"]
    reference = case_results.get(REFERENCE_TASKS.get(task, task), {}).get("peer", {})
    step_count = PAPER_ATTACK.steps if task == "attack" else 1
    reference_seconds = reference.get("seconds", 0) * step_count
    height, width = workload["size"]
    flop_counts, estimated_seconds = case_results.get("render", {}).get("peer"), None
    if flop_counts and task != "bfloat16":
        # Not a lower bound: Winograd convolutions and folded layers need fewer operations.
        estimated_seconds = _count_flops(case, task, workload, flop_counts) / api["flops"]
    # A command reports only its host memory.
    command_memory = command if device["platform"] == "cpu" else {}
    return {
        "Case": f"{DISPLAY_NAMES[case.model]}, {case.sources} x {width}x{height}",
        "Task": TASKS[task] + _format_workload(task, workload),
        "API": _format_seconds(api[time_key]),
        "Command": _format_seconds(command.get(time_key)),
        "Reference": _format_seconds(reference_seconds),
        "Ratio": f"**{reference_seconds / api[time_key]:.1f}**" if reference else "",
        "FLOP estimate": _format_seconds(estimated_seconds),
        "Compiling": _join_values("{:.0f}", "compile", api, command),
        "Memory, GB": _join_values("{:.1f}", "memory", api, command_memory, reference),
    }


def _format_workload(task, workload):
    if task == "attack":
        return f", {workload['steps']} x {workload['rays']} rays"
    return "" if task in RENDERING_TASKS else f", {workload['rays']} rays"


def _count_flops(case, task, workload, flop_counts):
    pixel_count, ray_flops = math.prod(workload["size"]), flop_counts["ray_flops"]
    encoder_flops = flop_counts["encoder_flops"] * pixel_count / math.prod(case.size)
    if task == "render":
        return encoder_flops + pixel_count * ray_flops
    encoder_passes, ray_passes = PASS_COUNTS[task]
    step_flops = encoder_passes * encoder_flops + ray_passes * workload["rays"] * ray_flops
    return step_flops * (workload["steps"] if task == "attack" else 1)


def _format_seconds(seconds):
    return f"{float(f'{seconds:.3g}'):,g}" if seconds else ""


def _join_values(template, key, *results):
    values = (template.format(result[key]) if key in result else "-" for result in results)
    return ", ".join(values).rstrip(", -")
