"""The audit command, its gradient-masking checks, and the HTML reports."""

import base64
import json
import re
import shutil
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.attacks import pgd
from nerfool_jax.config import replace_fields
from nerfool_jax.evaluation.robustness_checks import find_worst_case, run_robustness_checks
from tests.helpers import toy_density_model
from tests.helpers.commands import TaskRecorder, make_flags, run_expecting_error

pytestmark = pytest.mark.usefixtures("optimized_code")

HTML_NAME = '<img src=x onerror="document.title=1">'


@dataclass(frozen=True)
class GradientMaskingModel(toy_density_model.ToyDensityModel):
    """As vulnerable as its base class, but rounding the output makes its gradient zero."""

    def render_rays(self, params, encoding, rays, key):
        outputs = super().render_rays(params, encoding, rays, key)
        return outputs.replace(rgb=jnp.round(outputs.rgb * 255) / 255, thickness=None)


def load(weights):
    return toy_density_model.load().replace(
        network=GradientMaskingModel()
        if weights == HTML_NAME
        else toy_density_model.ToyDensityModel()
    )


@pytest.fixture(scope="module")
def config(planar_scene_directory, tmp_path_factory):
    settings = {
        "scene.path": str(planar_scene_directory),
        "scene.factor": 1,
        "model.loader": load,
        "attack.steps": 40,
        "attack.rays": 384,
        "audit.weights": ("sensitive", HTML_NAME),
        "audit.epsilons": (0, 2, 16),
        "audit.steps": 0,
        "output_dir": str(tmp_path_factory.mktemp("audit")),
    }
    return replace_fields(nj.load_config(toy_density_model.__file__), settings)


@pytest.fixture(scope="module")
def audit_result(config):
    before = pgd._run_steps_on_mesh.jitted._cache_size()
    audit_result = nj.run_audit(config)
    # Each network compiles one gradient-based and two gradient-free programs for all epsilons.
    assert pgd._run_steps_on_mesh.jitted._cache_size() - before == 6
    return audit_result


@pytest.mark.slow
def test_audit_flags_only_the_model_with_gradient_masking(audit_result):
    failed = {
        model["weights"]: {check["name"] for check in model["checks"] if not check["passed"]}
        for model in audit_result.findings["models"]
    }
    assert not failed["sensitive"]
    assert {"Gradients beat noise", "Gradients beat a gradient-free search"} <= failed[HTML_NAME]


@pytest.mark.slow
def test_audit_transfer_exposes_the_model_with_gradient_masking(audit_result):
    models = {model["weights"]: model for model in audit_result.findings["models"]}
    (view, _) = models[HTML_NAME]["worst"][2]["views"]
    expected = models["sensitive"]["attacks"]["adam"][1]["views"][0]["scores"]["psnr"]
    assert view["attack"] == "transfer from sensitive"
    assert view["scores"]["psnr"] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_audit_ground_truth_attack_is_labeled_and_maximizes_the_scored_error(audit_result):
    (model,) = (m for m in audit_result.findings["models"] if m["weights"] == "sensitive")
    view = model["attacks"]["ground_truth"][0]["views"][0]
    directory = audit_result.folder / view["run"]
    losses = json.loads((directory / "views/000/view.json").read_text())["losses"]
    assert -10 * np.log10(np.mean(losses[-5:])) == pytest.approx(view["scores"]["psnr"], abs=0.5)
    assert "saw the ground truth" in (directory / "report.html").read_text()


@pytest.mark.extended
def test_audit_runs_long_attacks_and_surrogates(config, tmp_path):
    audit = {"weights": ("sensitive",), "surrogates": (HTML_NAME,), "epsilons": (), "steps": 96}
    (model,) = nj.run_audit(config.replace({"audit": audit, "output_dir": tmp_path})).findings[
        "models"
    ]
    psnr = {name: cases[0]["mean"]["psnr"] for name, cases in model["attacks"].items()}
    assert psnr["ground_truth_long"] == min(psnr.values())
    assert psnr["apgd"] < psnr["fgsm"] < psnr[f"transfer from {HTML_NAME}"]


@pytest.mark.slow
def test_audit_worst_case_is_minimum_psnr_per_view(audit_result):
    model = json.loads((audit_result.folder / "audit.json").read_text())["models"][-1]
    assert [case["epsilon"] for case in model["worst"]] == [0, 2, 8, 16]
    for row, view in enumerate(model["worst"][2]["views"]):
        candidates = [
            c
            for attack_cases in model["attacks"].values()
            for c in attack_cases
            if c["epsilon"] <= 8
        ]
        runs = [
            audit_result.folder / case["views"][row]["run"] / "metrics.json" for case in candidates
        ]
        saved = [json.loads(run.read_text())["views"][row]["attacked"]["psnr"] for run in runs]
        assert len(saved) == 17 and view["scores"]["psnr"] == min(saved)


@pytest.mark.slow
def test_audit_charts_start_at_epsilon_0_with_clean_baseline(audit_result):
    page = (audit_result.folder / "report.html").read_text()
    charts = [base64.b64decode(uri) for uri in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    assert len(charts) == 3 and all(b"dasharray" in svg for svg in charts)
    assert all(re.search(rb"<text.*?>(.*?)<", svg)[1] == b"0" for svg in charts)


@pytest.mark.slow
@pytest.mark.extended
def test_audit_resumes_and_accepts_new_epsilons(config, audit_result):
    recorder = TaskRecorder()
    assert (
        nj.run_audit(config, listener=recorder).findings == audit_result.findings
        and not recorder.tasks
    )
    nj.run_audit(replace_fields(config, {"audit.epsilons": (1,)}), listener=recorder)
    assert (
        "View 0: attacked render" in recorder.tasks and "View 0: clean render" not in recorder.tasks
    )


def make_cases(**curves):
    def make_case(epsilon, psnr):
        return {"epsilon": epsilon, "mean": {"psnr": psnr}, "views": [{"scores": {"psnr": psnr}}]}

    return {name: [make_case(*point) for point in curve.items()] for name, curve in curves.items()}


@pytest.mark.parametrize(
    ("overrides", "expected_prefix"),
    [
        ({}, None),
        ({"adam": {4: 13, 8: 15}}, "More budget"),
        ({"fgsm": {4: 19, 8: 25}}, "Many steps"),
        ({"noise": {4: 29, 8: 14.5}}, "Gradients beat noise"),
        ({"search": {4: 19, 8: 25}}, "Gradients beat a"),
        ({"dct": {4: 19, 8: 25}}, "Gradients beat a"),
        ({"transfer from plain": {4: 19, 8: 25}}, "A transferred"),
        ({"transfer from plain": {4: 20, 8: 15}}, None),
        ({"doubled": {8: 13}}, "Doubling"),
    ],
)
def test_robustness_check_fails_only_on_its_violation(overrides, expected_prefix):
    baselines = {name: {4: 28, 8: 25} for name in ("fgsm", "noise", "search", "dct")}
    attacks = make_cases(**{"adam": {4: 20, 8: 15}, "doubled": {8: 14.5}, **baselines} | overrides)
    failed = [check["name"] for check in run_robustness_checks(attacks, 30) if not check["passed"]]
    assert [name[: len(expected_prefix)] for name in failed] == [expected_prefix] * bool(
        expected_prefix
    )
    assert (
        find_worst_case(attacks, 8)["mean"]["psnr"] <= find_worst_case(attacks, 4)["mean"]["psnr"]
    )


@pytest.mark.parametrize("flag", ["attack.threat=pose", "attack.epsilon=0", "metrics=('ssim',)"])
def test_audit_rejects_unsupported_config(capsys, flag):
    assert "An audit" in run_expecting_error(
        capsys, "audit", "--config", "audit", *make_flags(flag)
    )


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.slow
def test_reports_render_in_browser_without_network_requests(audit_result, width):
    playwright_api = pytest.importorskip("playwright.sync_api")
    if not (browser_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    run = audit_result.folder / audit_result.findings["models"][0]["worst"][1]["views"][0]["run"]
    with playwright_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=["--disable-quic"])
        for file in (audit_result.folder / "report.html", run / "report.html"):
            page, requested_urls = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on(
                "request",
                lambda request, requested_urls=requested_urls: requested_urls.append(request.url),
            )
            page.goto(file.as_uri())
            assert requested_urls == [file.as_uri()] and page.title().startswith("NeRFool")
            assert HTML_NAME in page.inner_text("body") and "nerfool a" in page.inner_text("pre")
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            slider = page.locator(".slider").first
            before = slider.screenshot()
            slider.locator("input").click(position={"x": 5, "y": 5})
            assert slider.screenshot() != before
            assert slider.evaluate("s => s.style.getPropertyValue('--at')") == "0%"
