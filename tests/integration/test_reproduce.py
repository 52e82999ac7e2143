"""The `reproduce` command at toy scale, with a toy model replacing all three architectures."""

import csv
import json
import os

import pytest

from nerfool_jax.cli.main import main
from nerfool_jax.commands.reproduce import run_reproduction
from nerfool_jax.config import list_shipped_configs
from nerfool_jax.reproduction.plan import Plan, Selection
from nerfool_jax.reproduction.tables import load_paper_tables
from tests.helpers.commands import TaskRecorder, make_flags, run_expecting_error
from tests.helpers.synthetic import write_planar_scene

pytestmark = pytest.mark.usefixtures("optimized_code")

SCENES = {"fern": "llff", "lego": "blender", "cube": "deepvoxels"}
TOY_CONFIG = """
from tests.helpers import toy_density_model

def get_config(variant=""):
    config = toy_density_model.get_config(variant)
    config.scene.factor, config.scene.targets, config.train.steps = 1, (8,), 2
    config.attack.steps = 1
    config.metrics = ("psnr", "ssim", "lpips")
    config.train.data = {data}
    return config
"""


@pytest.fixture(scope="module")
def toy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toy_directory")
    for scene, dataset in SCENES.items():
        write_planar_scene(directory / dataset / scene, size=(64, 80), views=14)
    for name in list_shipped_configs():
        data = ((str(directory / "llff"), 1, 1),) if name.startswith("pretrain") else ()
        (directory / f"{name}.py").write_text(TOY_CONFIG.format(data=data))
    return directory


def read_table(directory, number):
    """Returns the CSV records of the latest table `number`, by (row, column)."""
    with max(directory.glob(f"tables-*/table{number}.csv"), key=os.path.getmtime).open() as file:
        return {(record["row"], record["column"]): record for record in csv.DictReader(file)}


@pytest.mark.slow
@pytest.mark.extended
def test_reproduce_fills_each_cell_from_its_run_and_resumes(
    toy_directory, tmp_path, lpips_in_cache, capsys
):
    arguments = ["--scenes", *SCENES, "--scale=0.5", "--variant=default"]
    main(
        [
            "reproduce",
            *arguments,
            f"--data={toy_directory}",
            f"--configs={toy_directory}",
            f"--output-dir={tmp_path}",
        ]
    )
    stdout = capsys.readouterr().out
    for number, table in load_paper_tables().items():
        records = read_table(tmp_path, number)
        for label, cells in table.rows.items():
            for column, cell in zip(table.columns, cells, strict=True):
                record = records[label, column]
                if not SCENES.keys() & cell.scenes:
                    assert (record["ours"], record["status"]) == ("", "not run")
                    continue
                run = tmp_path / record["runs"]
                config, metrics = (
                    json.loads((run / name).read_text()) for name in ("config.json", "metrics.json")
                )
                assert float(record["ours"]) == metrics["mean"][cell.kind][cell.metric]
                assert (config["attack"]["epsilon"], config["attack"]["scope"]) == (
                    cell.epsilon,
                    cell.scope,
                )
                assert len(metrics["views"][0]["sources"]) == (cell.sources or 4)
                assert bool(config["model"]["weights"]) == bool(cell.training)
                assert f"{float(record['ours']):.{2 if cell.metric == 'psnr' else 3}f}" in stdout
        assert r"\begin{tabular}" in next(tmp_path.glob(f"*/table{number}.tex")).read_text()
    assert (
        read_table(tmp_path, 1)["4 sources, clean", "DeepVoxels PSNR"]["status"] == "1 of 4 scenes"
    )
    assert read_table(tmp_path, 2)["GNT, clean", "PSNR"]["status"] == "1 of 8 scenes"
    plain, robust = (
        read_table(tmp_path, 8)[f"GNT, {kind}, clean", "fern"] for kind in ("plain", "adversarial")
    )
    assert plain["ours"] != robust["ours"]

    recorder, before = TaskRecorder(), read_table(tmp_path, 4)
    selection = Selection(
        [4], ["fern"], scale=0.5, variant="default", data=toy_directory, configs=toy_directory
    )
    run_reproduction(Plan(selection), tmp_path, recorder)
    assert read_table(tmp_path, 4) == before and not recorder.tasks
    assert len(list(tmp_path.glob("*/table4.csv"))) == 2


@pytest.mark.slow
def test_reproduce_reports_missing_data_and_weights_per_cell(toy_directory, tmp_path):
    arguments = ["--tables", "2", "3", "--scenes", "fern", "flower", f"--data={toy_directory}"]
    main(["reproduce", *arguments, f"--output-dir={tmp_path}", *make_flags("metrics=('psnr',)")])
    records = read_table(tmp_path, 3)
    statuses = [records["IBRNet, both", scene]["status"] for scene in ("fern", "flower", "room")]
    assert statuses == ["no weights", "no data", "not run"]
    assert not any(
        record["ours"] for record in [*records.values(), *read_table(tmp_path, 2).values()]
    )
    assert "ibrnet/released" in next(tmp_path.glob("*/table3.md")).read_text()


def test_plan_deduplicates_runs_and_scales_configs():
    plan = Plan(Selection([1, 3, 4, 5, 8], ["fern"], ["ibrnet"], scale=0.5))
    assert (len(plan.attacks), len(plan.trainings)) == (5 + 1 + 2, 2)
    config = plan.make_attack_config(next(iter(plan.attacks)))
    assert (config.scene.factor, config.attack.steps, config.attack.components) == (8, 500, True)
    trainings = [plan.make_training_config(training).train for training in plan.trainings]
    assert [(train.adversarial_steps, train.crop) for train in trainings] == [
        (0, (200, 300)),
        (1, (200, 300)),
    ]
    full_plan = Plan(Selection())
    assert sum(training.stage == "pretrain" for training in full_plan.trainings) == 1
    fern, horns = (Plan(Selection([7], [scene])) for scene in ("fern", "horns"))
    assert fern.make_training_config(*fern.trainings) == horns.make_training_config(
        *horns.trainings
    )


def test_plan_attack_configs_match_their_specs():
    plan = Plan(Selection(scenes=list(SCENES)))
    for attack in plan.attacks:
        config = plan.make_attack_config(attack)
        assert config.scene.path == f"{SCENES[attack.scene]}/{attack.scene}"
        assert config.model.weights == f"{attack.model}/released"
        assert (config.attack.epsilon, config.attack.scope) == (attack.epsilon, attack.scope)
        default_source_count = 3 if attack.model == "mvsnerf" else 4
        assert config.scene.num_sources == (attack.sources or default_source_count)
        assert (config.attack.depth_weight == 0.01) == (attack.scope == "universal")


def test_plan_table_1_attacks_four_deepvoxels_objects():
    attacks = Plan(Selection([1])).attacks
    scenes = {attack.scene for attack in attacks if attack.dataset == "deepvoxels"}
    assert scenes == {"armchair", "cube", "greek", "vase"}


def test_paper_tables_agree_where_they_overlap():
    values_by_settings = {}
    for table in load_paper_tables().values():
        for cell in (cell for cell in table.list_cells() if cell.metric == "psnr"):
            values_by_settings.setdefault(repr(vars(cell) | {"paper": None}), []).append(cell.paper)
    repeated = [values for values in values_by_settings.values() if len(values) > 1]
    assert len(repeated) == 20 and all(len(set(values)) == 1 for values in repeated)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tables=9", "has no 9"),
        ("--scenes=frn", "has no frn"),
        ("--weights=model.pth", "MODEL=PATH"),
        ("--scale=2", "at most 1"),
        ("--data=nowhere", "not a directory"),
        ("--config.attack.epsilon=4", "the tables set it"),
        ("--config.attack.step=4", "Did you mean"),
        ("--models=gnt --tables=1", "no cell"),
        ("--tables=2", "go without LPIPS"),
    ],
)
def test_reproduce_rejects_invalid_flag_before_writing_output(flag, cause, tmp_path, capsys):
    assert cause in run_expecting_error(
        capsys, "reproduce", *flag.split(), f"--output-dir={tmp_path}/out"
    )
    assert not (tmp_path / "out").exists()
