"""The results of a run on a GPU, as Markdown."""

import numpy as np

TASKS = {"render": "image", "step": "attack step", "adversarial": "adversarial training step"}
KERNEL_COUNT = 6


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def select_results(results, part):
    """Returns {rest of the key: result} for the measurements of `part` that succeeded."""
    return {
        key[1:]: result
        for key, result in results.items()
        if key[0] == part and "error" not in result
    }


def format_ops(results):
    shards = select_results(results, "ops").values()
    failures = [failure for shard in shards for failure in shard["failures"]]
    count = sum(shard["count"] for shard in shards)
    return "\n".join([f"{count - len(failures)} of {count} op checks pass.", *failures, ""])


def format_accuracy(results):
    rows = []
    for (model,), result in select_results(results, "accuracy").items():
        scores = [np.mean(result["attacked_scores"][name]) for name in ("gpu", "float32")]
        cells = f"{result['agreement']:.1f}", f"{result['score_shift']:.4f}"
        rows.append([model, *cells, *(f"{score:.3f}" for score in scores)])
    header = "Lowest agreement", "Largest score shift", "Attacked, gpu", "Attacked, float32"
    return format_table(["PSNR, dB", *header], rows)


def format_speed(results):
    rows, peers = [], select_results(results, "peer")
    for (model, task), result in select_results(results, "api").items():
        peer = peers.get((model, task), {})
        rows.append([
            f"{model}, {TASKS[task]}",
            f"{result['seconds']:.3g}",
            f"{peer['seconds']:.3g}" if peer else "",
            f"{peer['seconds'] / result['seconds']:.1f}" if peer else "",
            ", ".join(f"{side['memory']:.1f}" for side in (result, peer) if "memory" in side),
        ])  # fmt: skip
    return format_table(["Task", "Seconds", "Reference", "Ratio", "GPU memory, GB"], rows)


def format_command(results):
    """The reference's time is its steps and one render per view, with no start-up or scoring."""
    rows, peers = [], select_results(results, "peer")
    for (model,), result in select_results(results, "command").items():
        reference_seconds = np.nan
        if (step := peers.get((model, "step"))) and (image := peers.get((model, "render"))):
            view_seconds = result["reference_steps"] * step["seconds"] + image["seconds"]
            reference_seconds = result["view_count"] * view_seconds
        for cache in ("cold", "warm"):
            seconds = [result[cache][name] for name in ("process", "compile")]
            cells = *seconds, reference_seconds, reference_seconds / seconds[0]
            rows.append([f"{model}, {cache} cache", *(f"{cell:.1f}" for cell in cells)])
    return format_table(["Attack command", "Seconds", "Compiling", "Reference", "Ratio"], rows)


def format_kernels(results):
    rows = []
    for (model, task), result in select_results(results, "api").items():
        kernels = result.get("kernels", [])
        total = sum(seconds for _, seconds in kernels)
        rows += [
            [f"{model}, {TASKS[task]}", name[:60], f"{seconds / total:.1%}"]
            for name, seconds in kernels[:KERNEL_COUNT]
        ]
    return format_table(["Task", "Kernel", "Of the GPU's time"], rows)


def format_results(results):
    """Returns one section for each part of the run."""
    sections = [
        ("ops", format_ops),
        ("accuracy", format_accuracy),
        ("api", format_speed),
        ("command", format_command),
        ("api", format_kernels),
    ]
    return [format_part(results) for part, format_part in sections if select_results(results, part)]
