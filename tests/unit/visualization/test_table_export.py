"""Markdown, LaTeX and CSV export of tables."""

from nerfool_jax.reproduction.tables import load_paper_tables
from nerfool_jax.visualization.paper_tables import Measurement, format_paper_csv, make_paper_table
from nerfool_jax.visualization.table_export import format_csv


def test_paper_table_escapes_user_input():
    notes = [r"<b>[a](b)|\input{x}_%" + "\n# c"]
    table = make_paper_table(load_paper_tables()[2], lambda _: Measurement(), notes)
    assert table.to_markdown().startswith("## Table 2: Other models")
    assert r"- \<b\>\[a\](b)\|\\input{x}\_% # c" in table.to_markdown()
    assert not [text for text in (r"\input", "%", "_", "#") if text in table.to_latex()]


def test_paper_csv_keeps_format_version_1():
    text = format_paper_csv(load_paper_tables()[2], lambda _: Measurement(1.5, "", ("a", "b")))
    assert text.splitlines()[:2] == [
        "format_version,table,row,column,ours,paper,status,runs",
        '1,2,"MVSNeRF, clean",PSNR,1.5,23.24,,a b',
    ]


def test_format_csv_escapes_formulas_but_not_negative_numbers():
    assert format_csv([{"a": "-1+2", "b": -1, "c": None}]) == "a,b,c\n'-1+2,-1,\n"
