"""The shipped configs, the demo, and the released checkpoint format."""

import json

import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.cli.main import main
from nerfool_jax.config.presets import VARIANTS, list_shipped_configs
from nerfool_jax.scenes.loading import list_scenes
from nerfool_jax.training.checkpoints import Checkpoints, Position
from nerfool_jax.training.optimizer import ParameterFlattener
from tests.helpers.commands import make_flags
from tests.helpers.synthetic import FIXTURES

pytestmark = pytest.mark.usefixtures("optimized_code")


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_loads_in_every_variant(name):
    configs = {variant: nj.load_config(f"{name}:{variant}") for variant in VARIANTS}
    assert [configs[v].train.adversarial_steps for v in ("", "adversarial")] == [0, 1]
    assert (configs[""].attack.surface, configs["paper"].attack.surface) == ("images", "features")


@pytest.mark.slow
def test_demo_renders_above_24_db_and_attack_removes_8_db(tmp_path, capsys):
    """Runs the README's command with 12 attack steps, which is enough for the 8 dB."""
    main(["attack", "--config", "demo", *make_flags("attack.steps=12", f"output_dir={tmp_path}")])
    scores = json.loads((tmp_path / "metrics.json").read_text())["mean"]
    assert scores["clean"]["psnr"] >= 24
    assert scores["clean"]["psnr"] - scores["attacked"]["psnr"] >= 8
    assert "report.html" in capsys.readouterr().out.replace("\n", "")
    assert (tmp_path / "report.html").is_file()


@pytest.mark.slow
def test_demo_model_matches_its_training_config_which_excludes_demo_scene():
    demo, training_config = nj.load_config("demo"), nj.load_config("pretrain_demo")
    network = nj.load_model(demo.model.weights).network
    assert all(getattr(network, name) == value for name, value in training_config.model.options)
    ((collection, _, _),) = training_config.train.data
    assert demo.scene.path not in map(str, list_scenes(collection))
    assert not training_config.train.adversarial_steps


@pytest.mark.slow
def test_export_rejects_network_unsupported_by_pytorch_reference(tmp_path):
    with pytest.raises(nj.UserError, match="planes 32, but the PyTorch code only has 128"):
        nj.export_model(nj.load_model("mvsnerf/demo"), tmp_path / "demo.tar")
    assert not list(tmp_path.iterdir())


def test_version_1_checkpoint_loads():
    flattener = ParameterFlattener({"encoder": {"kernel": np.zeros((2, 2))}, "gain": np.zeros(1)})
    position, state = Checkpoints(FIXTURES / "checkpoints_v1", flattener).load_latest()
    assert position == Position(step=7, examples=14, batch=2) and state.adam.count == 6
    stored = state.weights, state.adam.mu, state.adam.nu
    np.testing.assert_array_equal(stored, np.arange(15).reshape(3, 5))
