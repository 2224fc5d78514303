"""Got against expected, as shaded grids of numbers around the first wrong element."""

import math
from collections.abc import Mapping
from html import escape

import numpy as np
from torch import Tensor

from labkit.base.comparing import Mismatch, number_text
from labkit.checking.tensors import finite_part

# These fit a notebook in a window 1024 pixels wide.
_MAX_ROWS, _MAX_COLUMNS, _MAX_INPUTS = 5, 7, 3
# Translucent backgrounds under the theme's own text colour read well on light and on dark.
_POSITIVE, _NEGATIVE, _WRONG = "30,136,229", "240,160,0", "#e53935"
_CELL = "padding:2px 6px;text-align:right;white-space:nowrap;max-width:none"
_LABEL = f"{_CELL};font-weight:normal;opacity:0.75"
_TABLE = "margin:4px 16px 4px 0;table-layout:auto;border-collapse:separate;border-spacing:2px"


def mismatch_html(mismatch: Mismatch, inputs: Mapping[str, object]) -> str:
    """Wrong elements are framed, and inputs of the result's shape stand beside it."""
    shape, index = mismatch.got.shape, mismatch.index
    if not index:
        return ""
    alike = [
        (name, value)
        for name, value in inputs.items()
        if isinstance(value, Tensor) and not value.is_nested and value.shape == shape
    ]
    panels = [*alike[:_MAX_INPUTS], ("got", mismatch.got), ("expected", mismatch.expected)]
    columns = _window(index[-1], shape[-1], _MAX_COLUMNS if mismatch.digits < 7 else 4)
    if len(index) == 1:
        tables = [_table("", columns, [_row(mismatch, name, t, (), columns) for name, t in panels])]
    else:
        plane, rows = index[:-2], _window(index[-2], shape[-2], _MAX_ROWS)
        tables = [
            _table(
                f"{name}{list(plane) or ''}",
                columns,
                [_row(mismatch, str(row), tensor, (*plane, row), columns) for row in rows],
            )
            for name, tensor in panels
        ]
    return f'<div style="display:flex;flex-wrap:wrap;align-items:start">{"".join(tables)}</div>'


def _window(position: int, length: int, most: int) -> range:
    start = max(0, min(position - most // 3, length - most))
    return range(start, min(length, start + most))


def _table(title: str, columns: range, rows: list[str]) -> str:
    head = "".join(f'<td style="{_LABEL}">{column}</td>' for column in columns)
    corner = f'<td style="{_CELL};font-weight:bold">{escape(title)}</td>'
    lines = "".join(f'<tr style="background:none">{row}</tr>' for row in [corner + head, *rows])
    return f'<table style="{_TABLE}">{lines}</table>'


def _row(mismatch: Mismatch, label: str, tensor: Tensor, row: tuple[int, ...], columns: range) -> str:
    is_result = tensor is mismatch.got or tensor is mismatch.expected
    # Got and expected share a scale, so that equal values have equal shades.
    largest = float(finite_part(_magnitudes(mismatch.expected if is_result else tensor)).max()) or 1.0
    cells = [f'<td style="{_LABEL}">{escape(label)}</td>']
    for column in columns:
        index = (*row, column)
        value = tensor[index].item()
        text = number_text(value, mismatch.digits if is_result else 4)
        if tensor is mismatch.expected and np.ravel_multi_index(index, tensor.shape) >= (
            mismatch.judged or math.inf
        ):
            value, text = 0, "?"
        strength = 0.4 * min(1.0, abs(value) / largest) if math.isfinite(abs(value)) else 0.0
        shade = f"rgba({_NEGATIVE if value.real < 0 else _POSITIVE},{strength:.1f})"
        frame = _WRONG if tensor is mismatch.got and mismatch.wrong[index] else "transparent"
        cells.append(f'<td style="{_CELL};background:{shade};border:2px solid {frame}">{text}</td>')
    return "".join(cells)


def _magnitudes(tensor: Tensor) -> Tensor:
    return tensor.abs() if tensor.is_complex() else tensor.double().abs()
