"""Summaries made of sentences and tables, which show as plain text or as HTML."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

from thinwire._utils.text import printable


@dataclass(frozen=True)
class Table:
    """Rows of cells under a header, if there is one. Columns after the first `left` are flush right."""

    header: Sequence[object]
    rows: Sequence[Sequence[object]]
    left: int = 1
    title: str = ""

    def __str__(self) -> str:
        cells = [[printable(str(cell)) for cell in row] for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        styles = [f"{'<' if at < self.left else '>'}{width}" for at, width in enumerate(widths)]
        lines = ["  ".join(map(format, row, styles)).rstrip() for row in cells]
        return "\n".join([self.title] * bool(self.title) + lines)

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[object]) -> str:
            sides = ["left"] * self.left + ["right"] * len(row)
            cells = (f'<{tag} style="text-align: {sides[at]}">{_escaped(cell)}</{tag}>' for at, cell in enumerate(row))
            return f"<tr>{''.join(cells)}</tr>"

        head, body = line("th", self.header) * bool(self.header), "\n".join(line("td", row) for row in self.rows)
        return _html(self.title) * bool(self.title) + f"<table><thead>{head}</thead>\n<tbody>{body}</tbody></table>"


Section = str | Table


class Summarised:
    """Prints as its `sections`, and shows them as HTML in a notebook. Users' text stays text in both."""

    def sections(self) -> list[Section]:
        """The sentences and tables of the summary."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(printable(part) if isinstance(part, str) else str(part) for part in self.sections())

    def _repr_html_(self) -> str:
        """The classes keep Jupyter from reading dollar signs in a column's name as mathematics."""
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(map(_html, self.sections())) + "\n</div>"


def number(value: float | None, style: str = ".4g") -> str:
    """A dash stands for a value that is missing or undefined."""
    return "-" if value is None or math.isnan(value) else format(value, style)


def _html(section: Section) -> str:
    return f"<p>{_escaped(section)}</p>" if isinstance(section, str) else section._repr_html_()


def _escaped(cell: object) -> str:
    return html.escape(printable(str(cell)))
