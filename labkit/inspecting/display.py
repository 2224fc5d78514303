"""Text and HTML forms of reports. They hold no addresses, paths or times, so notebooks can compare them."""

import html
import linecache
from collections.abc import Sequence


class Report:
    """Shows its `repr` in a terminal, and the same text, wrapped, in a notebook."""

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Aligned rows: the first `text_columns` to the left, the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def source_line(filename: str, line: int) -> str:
    """The line's text, or "" without a source. IPython puts notebook cells in linecache too."""
    return linecache.getline(filename, line).strip()
