"""Checks the commands, links, field names and generated pages of the documentation."""

import re

import pytest

import nerfool_jax as nj
from docs.generate_reference import DOCS_DIRECTORY, RENDERERS
from nerfool_jax.cli.main import main
from nerfool_jax.cli.parser import COMMANDS, make_parser
from nerfool_jax.config import iterate_fields
from tests.docs.parsing import (
    CONFIG_DIRECTORY,
    EXAMPLES,
    MANUAL_PAGES,
    PAGES,
    README,
    ROOT,
    extract_anchors,
    extract_commands,
    extract_field_names,
    extract_relative_links,
    read_text,
    select_files,
)

SEARCH_TERMS = (
    "white-box, black-box, untargeted, adversarial example, adversarial patch, transferability, "
    "gradient masking, EOT, random restart, novel view synthesis, volume rendering, ground truth, "
    "resolution, learning rate, batch size, resume, data-parallel, pmap, multi-GPU, "
    "mixed precision, speedup, custom model"
)


def parametrize_files(paths, extract):
    return pytest.mark.parametrize("path", select_files(paths, extract), ids=lambda path: path.name)


@parametrize_files(PAGES + CONFIG_DIRECTORY + EXAMPLES, extract_commands)
def test_documented_commands_parse_and_load_their_configs(path, monkeypatch, capsys):
    if path.suffix == ".py" and "import torch" in read_text(path):
        pytest.importorskip("torch", reason="requires the extra [torch]")
    monkeypatch.chdir(ROOT)
    for command in extract_commands(read_text(path)):
        if command[0] in ("reproduce", "sweep"):
            main([*command, "--plan"])
            assert "attack" in capsys.readouterr().out, command
        elif command[0] in ("compare", "inspect", "reconstruct"):
            assert make_parser().parse_args(command).command == command[0]
        else:
            arguments, overrides = make_parser().parse_known_args(command)
            assert nj.load_config(arguments.config, overrides).scene.path, command


def test_documented_commands_cover_every_command():
    names = {command[0] for page in PAGES for command in extract_commands(read_text(page))}
    assert names == {*COMMANDS, "compare", "inspect", "reconstruct", "reproduce", "sweep"}


@pytest.mark.parametrize(
    "text",
    [
        "pip install . && .venv/bin/nerfool attack --config demo  # comment",
        "python -m nerfool_jax.attack \\\n  --config demo",
        "Run `nerfool attack --config demo` first.",
        'on_all "nerfool attack --config demo"',
    ],
)
def test_extract_commands_handles_shell_and_markdown_syntax(text):
    assert extract_commands(text) == [["attack", "--config", "demo"]]


@parametrize_files([*PAGES, ROOT / "CHANGELOG.md"], extract_relative_links)
def test_links_resolve(path):
    for link in extract_relative_links(read_text(path)):
        relative_path, _, anchor = link.partition("#")
        target = path.parent / relative_path if relative_path else path
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(read_text(target)), link


@parametrize_files(PAGES, extract_field_names)
def test_documented_fields_exist(path, planar_scene):
    field_names = {name for name, _, _ in iterate_fields()}
    scene_attributes = {f"scene.{name}" for name in dir(planar_scene)}
    assert not extract_field_names(read_text(path)) - field_names - scene_attributes


@pytest.mark.parametrize("file_name", RENDERERS)
def test_generated_page_is_current(file_name):
    is_current = read_text(DOCS_DIRECTORY / file_name) == RENDERERS[file_name]()
    assert is_current, f"docs/{file_name} is stale. Run python docs/generate_reference.py."


def test_architecture_paths_exist_and_cover_every_subpackage():
    package = ROOT / "nerfool_jax"
    names = set(re.findall(r"`([\w/]+(?:/|\.py))`", read_text(DOCS_DIRECTORY / "architecture.md")))
    assert not [n for n in names if not (ROOT / n).exists() and not (package / n).exists()]
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= names


def test_architecture_names_models_only_in_models_package():
    package = ROOT / "nerfool_jax"
    paths = set(package.rglob("*.py")) - set(package.glob("models/**/*.py"))
    assert not [
        p for p in paths if re.search(r"ibrnet|\bgnt|mvsnerf|mvsgaussian", read_text(p), re.I)
    ]


def test_readme_links_every_page():
    assert not [
        page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in read_text(README)
    ]


def test_manual_contains_standard_search_terms():
    text = " ".join(word for page in PAGES for word in read_text(page).lower().split())
    assert not [term for term in SEARCH_TERMS.lower().split(", ") if term not in text]
