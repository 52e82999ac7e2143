"""An audit's worst cases, and its checks for gradient masking and unconverged attacks.

The checks are those of Athalye et al., "Obfuscated Gradients Give a False Sense of Security", 2018,
and Carlini et al., "On Evaluating Adversarial Robustness", 2019.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

ITERATIVE_ATTACKS = ("adam", "sign", "doubled", "oblivious", "custom")
TRANSFER_PREFIX = "transfer from "
BASELINE_TOLERANCE = 0.1  # dB by which a baseline may be stronger at a small budget.
MONOTONICITY_TOLERANCE = 0.5  # dB by which one seed's attack may be weaker than a smaller budget's.
CONVERGENCE_TOLERANCE, CONVERGENCE_FRACTION = 0.5, 0.1  # dB, or of the PSNR drop if that is more.

Case = dict[str, Any]  # One attack at one budget, as in audit.json: epsilon, mean and views.
Cases = dict[str, list[Case]]  # By attack name, in increasing order of epsilon.
Curve = dict[float, float]  # Mean PSNR by epsilon.
Verdict = tuple[bool, str]  # Whether the check passed, and its finding.


def find_worst_case(attacks: Cases, epsilon: float) -> Case:
    """Returns each view's lowest PSNR over all attacks with a budget of at most `epsilon`."""
    allowed = [case for cases in attacks.values() for case in cases if case["epsilon"] <= epsilon]
    candidates = zip(*(case["views"] for case in allowed), strict=True)
    views = [min(results, key=lambda view: view["scores"]["psnr"]) for results in candidates]
    mean = {n: statistics.fmean(view["scores"][n] for view in views) for n in views[0]["scores"]}
    return {"epsilon": epsilon, "mean": mean, "views": views}


def run_robustness_checks(attacks: Cases, clean_psnr: float) -> list[dict[str, Any]]:
    """Returns each check's name, whether it passed, and its finding."""
    psnr = {n: {case["epsilon"]: case["mean"]["psnr"] for case in attacks[n]} for n in attacks}
    strongest = _get_lowest(psnr, ITERATIVE_ATTACKS)
    verdicts = {
        "More budget does more harm": check_monotonicity([(0, clean_psnr), *strongest.items()]),
        "Many steps beat one": check_against_baseline(strongest, psnr["fgsm"]),
        "Gradients beat noise": check_against_baseline(strongest, psnr["noise"]),
        "Gradients beat a gradient-free search": check_against_baseline(
            strongest, _get_lowest(psnr, ("search", "dct"))
        ),
        "Doubling the steps changes little": check_convergence(
            psnr["adam"], psnr["doubled"], clean_psnr
        ),
    }
    if transfers := [name for name in psnr if name.startswith(TRANSFER_PREFIX)]:
        # A surrogate may equal the victim, so a tie is no sign of masking.
        lowest = _get_lowest(psnr, transfers)
        epsilon = max(strongest, key=lambda e: strongest[e] - lowest[e])
        verdicts["A transferred attack is not stronger"] = (
            strongest[epsilon] <= lowest[epsilon] + MONOTONICITY_TOLERANCE,
            f"{strongest[epsilon]:.2f} dB against {lowest[epsilon]:.2f} at epsilon {epsilon:g}",
        )
    return [
        {"name": n, "passed": passed, "finding": text} for n, (passed, text) in verdicts.items()
    ]


def _get_lowest(psnr: dict[str, Curve], names: Sequence[str]) -> Curve:
    return {
        epsilon: min(psnr[name][epsilon] for name in names if epsilon in psnr.get(name, ()))
        for epsilon in psnr["adam"]
    }


def check_monotonicity(points: Sequence[tuple[float, float]]) -> Verdict:
    """Passes if PSNR falls along the (epsilon, PSNR) `points`."""
    for (small, before), (large, after) in itertools.pairwise(points):
        if after > before + MONOTONICITY_TOLERANCE:
            return False, f"{before:.2f} dB at epsilon {small:g}, but {after:.2f} at {large:g}"
    (_, clean), (largest, last) = points[0], points[-1]
    return last < clean, f"{clean:.2f} dB clean, {last:.2f} at epsilon {largest:g}"


def check_against_baseline(attack: Curve, baseline: Curve) -> Verdict:
    """Passes if `attack` is never clearly weaker, and is stronger at the largest budget."""
    weaker = [e for e in attack if attack[e] > baseline[e] + BASELINE_TOLERANCE]
    epsilon = max(weaker or attack)
    finding = f"{attack[epsilon]:.2f} dB against {baseline[epsilon]:.2f} at epsilon {epsilon:g}"
    return attack[epsilon] < baseline[epsilon], finding


def check_convergence(attack: Curve, doubled: Curve, clean_psnr: float) -> Verdict:
    """Passes if twice the steps lower the PSNR by little."""
    ((epsilon, doubled_psnr),) = doubled.items()
    tolerance = max(CONVERGENCE_TOLERANCE, CONVERGENCE_FRACTION * (clean_psnr - attack[epsilon]))
    finding = f"{attack[epsilon]:.2f} dB, then {doubled_psnr:.2f}, at epsilon {epsilon:g}"
    return attack[epsilon] - doubled_psnr <= tolerance, finding
