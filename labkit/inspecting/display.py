"""Text and HTML forms of reports. They hold no addresses, paths or times, so notebooks can compare them."""

import html
from collections.abc import Sequence


class TextReport:
    """Shows its `repr` in a terminal, and the same text, wrapped, in a notebook."""

    def _repr_html_(self) -> str:
        style = "white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere; margin: 0"
        return f'<pre style="{style}">{html.escape(repr(self))}</pre>'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shown(value: object, digits: int = 7) -> str:
    """A number or a tuple of them. Seven digits hide the noise of a float32 that has been widened."""
    if isinstance(value, tuple):
        return f"({', '.join(shown(item, digits) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, complex):
        return f"{value:.{digits}g}"
    if isinstance(value, float):
        text = f"{value:.{digits}g}"
        return text + ".0" * text.lstrip("-").isdigit()
    return str(value)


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
