"""Reading, grouping and averaging stored runs, whose scores the tests choose."""

import json
import re
from urllib.parse import unquote

import pytest
from matplotlib.figure import Figure

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.studies.comparison import compare_runs, sort_runs
from nerfool_jax.studies.stored_runs import read_runs
from nerfool_jax.visualization.study_plot import draw_figure, make_layout
from tests.helpers.commands import run_expecting_error
from tests.helpers.stored_runs import FIRST_RELEASE_RUN, read_csv, write_run


def load_comparison(directory):
    runs, notes = read_runs([directory])
    return compare_runs(sort_runs(runs), notes=notes)


def test_compare_runs_averages_views_before_seeds(tmp_path):
    for seed, psnrs in enumerate([{0: 5, 8: 15}, {0: 12, 8: 12}, {0: 27, 8: 1}]):
        write_run(tmp_path / str(seed), psnrs, {"seed": seed, "train.steps": seed + 1})
    comparison = load_comparison(tmp_path)
    (group,) = comparison.groups
    assert (group.scores["attacked_psnr"].mean, group.scores["attacked_psnr"].std) == (12, 2)
    assert comparison.fields == comparison.notes == []


@pytest.mark.parametrize(
    ("psnrs", "settings", "identity", "field", "note"),
    [
        ({0: 20}, {}, {}, "scene.targets", "different pixels"),
        ({7: 20}, {"stride": 2}, {}, "stride", "different pixels"),
        ({7: 20}, {"scene.size": [48, 64]}, {}, "scene.size", "different pixels"),
        ({7: 20}, {"defense.jpeg": 75}, {}, "defense.jpeg", "same seeds"),
        ({7: 20}, {}, {"model.weights": "retrained"}, "fingerprint.model.weights", "changed"),
        ({7: 20}, {}, {"scene.contents": "edited"}, "fingerprint.scene.contents", "changed"),
        ({7: None}, {}, {"command": "render"}, "command", "same seeds"),
    ],
)
def test_compare_runs_separates_unlike_runs(tmp_path, psnrs, settings, identity, field, note):
    write_run(tmp_path / "a", {7: 10})
    write_run(tmp_path / "b", psnrs, settings | {"seed": 1}, identity)
    comparison = load_comparison(tmp_path)
    assert comparison.fields == [field] and note in " ".join(comparison.notes)
    assert [len(group.runs) for group in comparison.groups] == [1, 1]


def test_compare_runs_detects_changed_weights_across_rows(tmp_path):
    write_run(tmp_path / "a", {7: 10})
    write_run(tmp_path / "b", {7: 20}, {"attack.epsilon": 4}, {"model.weights": "retrained"})
    assert load_comparison(tmp_path).fields == ["attack.epsilon", "fingerprint.model.weights"]


@pytest.mark.parametrize(
    ("settings", "identity"),
    [
        ({"scene.path": "/mnt/copy"}, {"scene.contents": "c"}),
        ({"attack.epsilon": 8, "attack.restarts": 1, "attack.rotation": 5}, {}),
        ({"model.loader": "load"}, {"model.code": "new in fingerprint version 2"}),
    ],
)
def test_compare_runs_averages_equivalent_runs(tmp_path, settings, identity):
    write_run(tmp_path / "a", {7: 10})
    write_run(tmp_path / "b", {7: 20}, settings | {"seed": 1}, identity)
    (group,) = load_comparison(tmp_path).groups
    assert group.scores["attacked_psnr"].mean == 15


def test_compare_runs_averages_seeds_of_random_weights(tmp_path):
    for seed in range(2):
        settings = {"seed": seed, "model.loader": None, "model.network": "any"}
        write_run(tmp_path / str(seed), {7: 10}, settings, {"model.weights": f"seed {seed}"})
    assert len(load_comparison(tmp_path).groups) == 1


def test_compare_runs_omits_unfinished_runs_repeats_and_partial_metrics(tmp_path):
    write_run(tmp_path / "a", {0: 10, 8: 10})
    write_run(tmp_path / "copy", {0: 11, 8: 11})
    write_run(tmp_path / "partial", {0: 1}, {"seed": 2, "scene.targets": [0, 8]})
    file = write_run(tmp_path / "b", {0: 20, 8: 20}, {"seed": 1}) / "metrics.json"
    file.write_text(file.read_text().replace('"psnr": 20', '"psnr": 20, "lpips": 0.5'))
    (tmp_path / "cycle").symlink_to(tmp_path)
    comparison = load_comparison(tmp_path)
    (group,) = comparison.groups
    assert group.scores["attacked_psnr"].mean == 15 and "attacked_lpips" not in group.scores
    assert re.search("unfinished.*partial.*repeat.*copy.*lpips", " ".join(comparison.notes))


def test_load_results_reads_first_release():
    table = nj.load_results(FIRST_RELEASE_RUN, FIRST_RELEASE_RUN, fields=["attack.restarts"])
    (view,) = json.loads((FIRST_RELEASE_RUN / "metrics.json").read_text())["views"]
    assert table.to_dict("records") == [
        {"attack.restarts": 1, "scene.path": "generated/0", "seed": 0, "view": 7}
        | {f"{k}_{m}": view[k][m] for k in ("clean", "attacked") for m in ("psnr", "ssim")}
        | {"run": str(FIRST_RELEASE_RUN)}
    ]


def test_load_results_warns_of_unfinished_run(tmp_path):
    write_run(tmp_path / "a", {7: 10})
    (write_run(tmp_path / "started", {7: 10}) / "metrics.json").unlink()
    with pytest.warns(UserWarning, match="unfinished.*started"):
        assert len(nj.load_results(tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("metrics.json", "}", "", "damaged"),
        ("metrics.json", "30.0", "NaN", "damaged"),
        ("metrics.json", "30.0", '"30"', "damaged"),
        ("metrics.json", '"format_version": 1', '"format_version": 2', "Upgrade"),
        ("metrics.json", '"index": 7', '"index": 6', "unfinished"),
        ("config.json", "}", "", "damaged"),
        ("config.json", '"attack",', '"train",', "holds no run"),
    ],
)
def test_compare_rejects_unreadable_run(tmp_path, capsys, name, old, new, cause):
    file = write_run(tmp_path / "a", {7: 10}) / name
    (file.parent / "views").mkdir()
    file.write_text(file.read_text().replace(old, new))
    message = run_expecting_error(capsys, "compare", str(tmp_path), f"--output-dir={tmp_path}/out")
    assert cause in message and not (tmp_path / "out").exists()


def test_compare_keeps_foreign_file(tmp_path, capsys):
    (tmp_path / "results.csv").write_text("mine")
    arguments = "compare", str(FIRST_RELEASE_RUN), f"--output-dir={tmp_path}"
    assert "results.csv that is not from" in run_expecting_error(capsys, *arguments)
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.slow
def test_compare_escapes_user_text_and_links_runs(tmp_path):
    names = "=1+1", r"[<b>$\x{$|%"
    runs = [
        write_run(tmp_path / f"run #{index}?", {7: 10 + index}, {"model.weights": name})
        for index, name in enumerate(names)
    ]
    main(["compare", *map(str, runs), f"--output-dir={(output := tmp_path / 'out')}"])
    assert [row["model.weights"] for row in read_csv(output / "summary.csv")] == ["'=1+1", names[1]]
    assert r"| \[\<b\>\$\\x{\$\|% | 1 | 30.00 | 11.00 |" in (output / "summary.md").read_text()
    assert not re.search(r"\\x|%|\n\[", (output / "summary.tex").read_text())
    page = (output / "report.html").read_text()
    links = re.findall(r'href="([^"#?]+)/report.html"', page)
    assert [(output / unquote(link)).resolve() for link in links] == runs and "<b>" not in page
    pdf = (output / "plot.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_draw_figure_shows_means_deviations_and_clean_baselines(tmp_path):
    for scene, clean_psnr in {"fern": 30, "room": 25}.items():
        for epsilon, seed in [(16, 0), (16, 1), (16, 2), (2, 0)]:
            settings = {"scene.path": scene, "attack.epsilon": epsilon, "seed": seed}
            psnrs = {len(scene) + clean_psnr: clean_psnr - epsilon + seed}
            write_run(tmp_path / f"{scene}{epsilon}{seed}", psnrs, settings, None, clean_psnr)
    draw_figure(figure := Figure(), make_layout(load_comparison(tmp_path)), "psnr")
    assert [axes.get_title() for axes in figure.axes] == ["fern", "room"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["Clean", "Attacked"]
    baseline, (line, _, (bars,)) = figure.axes[1].lines[0], figure.axes[1].containers[0]
    assert list(baseline.get_ydata()) == [25, 25]
    assert line.get_xydata().tolist() == [[2, 23], [16, 10]]
    assert bars.get_segments()[-1].tolist() == [[16, 9], [16, 11]]


def test_make_layout_keeps_disabled_defense_off_numeric_axis(tmp_path):
    for quality in (0, 50, 90):
        write_run(tmp_path / str(quality), {7: 10}, {"defense.jpeg": quality})
    assert make_layout(load_comparison(tmp_path)).positions == {0: 0, 50: 1, 90: 2}
