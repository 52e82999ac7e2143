"""Writes tables as Markdown, LaTeX and CSV. Any text may be user input, and is escaped."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet evaluates such a cell.


@dataclass(frozen=True)
class TextTable:
    """Formatted cells, whose first `label_count` columns are labels and the others numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    label_count: int = 1
    label: str = ""  # Such as "Table 2". It precedes the title, except in LaTeX, which numbers it.

    def to_markdown(self) -> str:
        """Returns a heading, the table and a list of the notes."""
        header, *rows = (
            f"| {' | '.join(map(_escape_markdown, row))} |" for row in (self.header, *self.rows)
        )
        title = _escape_markdown(": ".join(filter(None, (self.label, self.title))))
        separator = "|---" * len(self.header) + "|"
        notes = [f"- {_escape_markdown(note)}" for note in self.notes]
        return "\n".join([f"## {title}", "", header, separator, *rows, "", *notes, ""])

    def to_latex(self) -> str:
        """Returns a `table*` environment with the notes in its caption. It needs no package."""
        header, *rows = (
            " & ".join(map(_escape_latex, row)) + r" \\" for row in (self.header, *self.rows)
        )
        alignment = ("l" * self.label_count).ljust(len(self.header), "r")
        return "\n".join([
            r"\begin{table*}\centering\scriptsize",
            rf"\caption{{{_escape_latex(' '.join([f'{self.title}.', *self.notes]))}}}",
            rf"\begin{{tabular}}{{{alignment}}}\hline",
            header + r" \hline",
            *rows,
            r"\hline\end{tabular}",
            r"\end{table*}",
            "",
        ])  # fmt: skip


def format_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Returns a header and one line per record. All have the same keys, and None is left empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    rows: list[Iterable[Any]] = [records[0], *(record.values() for record in records)]
    writer.writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def format_score(metric: str, value: float) -> str:
    """Returns `value` with the number of decimals that is customary for `metric`."""
    return f"{value:.{2 if metric == 'psnr' else 3}f}"


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    text = re.sub(
        r'[\\{}$&#^_%~<>|"]',
        lambda match: rf"\texttt{{\char{ord(match[0])}}}",
        _collapse_whitespace(text),
    )
    # The previous row's \\ would read a leading [ or * as its argument, and -- is a ligature.
    return re.sub(r"^[\[*]|-(?=-)", r"{\g<0>}", text).replace("±", r"$\pm$")
