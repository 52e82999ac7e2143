"""The benchmarks are not run, but a rename must not break them."""

import ast
import importlib
from importlib.util import find_spec

import pytest

from tests.docs.parsing import ROOT, read_text

FILES = sorted((ROOT / "benchmarks").rglob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.relative_to(ROOT).as_posix())
def test_benchmark_imports_resolve(file):
    for node in ast.walk(ast.parse(read_text(file))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("benchmarks", "nerfool")):
            if node.module.startswith("benchmarks.reference"):  # These import PyTorch.
                continue
            module = importlib.import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or find_spec(f"{node.module}.{alias.name}")
