"""Extracts commands, Python blocks, links and field names from the documentation."""

import re
import shlex
from pathlib import Path

from nerfool_jax.config import iterate_fields

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL_PAGES]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
CONFIG_DIRECTORY = sorted(ROOT.glob("configs/*.py"))
FENCED_BLOCK = re.compile(r"^```.*?^```", re.S | re.M)


def read_text(path):
    return path.read_text(encoding="utf-8")


def extract_commands(text):
    """Returns the arguments of each command, which ends with its line, code span or quotes."""
    pattern = r'(?:\bnerfool +|python -m nerfool_jax\.)([a-z]+ (?:[^"`\n]|"[^"\n]*")+)'
    lines = re.findall(pattern, text.replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def extract_python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


def extract_relative_links(text):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED_BLOCK.sub("", text))


def extract_anchors(text):
    """Returns the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.*)", FENCED_BLOCK.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_field_names(text):
    """Returns the `section.field` names in code spans, for the sections of the config."""
    sections = "|".join({name.partition(".")[0] for name, _, _ in iterate_fields() if "." in name})
    return set(re.findall(rf"`(?:config\.)?((?:{sections})\.(?!py`|json`)\w+)[`=]", text))


def select_files(paths, extract):
    """Returns those of `paths` in which `extract` finds something, so that no case is vacuous."""
    selected = [path for path in paths if extract(read_text(path))]
    assert selected, f"{extract.__name__} matches nothing"
    return selected
