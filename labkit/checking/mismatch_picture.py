"""Got against expected, as shaded grids of numbers around the first wrong element."""

import math
from collections.abc import Mapping
from html import escape

import numpy as np
from torch import Tensor

from labkit.base.comparing import Mismatch, number_text
from labkit.checking.tensors import finite_part

# These fit a notebook in a window 1024 pixels wide.
_MAX_ROWS, _MAX_COLUMNS, _MAX_INPUTS, _CHARACTERS = 4, 8, 2, 58
# Translucent backgrounds under the theme's own text colour read well on light and on dark.
_POSITIVE, _NEGATIVE, _WRONG = "30,136,229", "240,160,0", "#e53935"
_CELL = "padding:2px 6px;text-align:right;white-space:nowrap;max-width:none"
_LABEL = f"{_CELL};font-weight:normal;opacity:0.75"
_TABLE = "margin:4px 0;table-layout:auto;border-collapse:separate;border-spacing:2px"


class MismatchPicture:
    """Wrong elements are framed, and inputs of the result's shape stand beside it."""

    def __init__(self, mismatch: Mismatch, inputs: Mapping[str, object]) -> None:
        self._mismatch = mismatch
        alike = [
            (name, value)
            for name, value in inputs.items()
            if isinstance(value, Tensor) and not value.is_nested and value.shape == mismatch.got.shape
        ]
        self._grids = [*alike[:_MAX_INPUTS], ("got", mismatch.got), ("expected", mismatch.expected)]

    def __repr__(self) -> str:
        return "<Got against expected>"

    def _repr_html_(self) -> str:
        shape, index = self._mismatch.got.shape, self._mismatch.index
        if not index:
            return ""
        rows: list[tuple[int, ...]] = [()]
        if len(index) > 1:
            rows = [(*index[:-2], row) for row in _window(index[-2], shape[-2], _MAX_ROWS)]
        labelled = [(f"{name}{list(row) or ''}", tensor, row) for name, tensor in self._grids for row in rows]
        columns = _window(index[-1], shape[-1], _MAX_COLUMNS)
        widest = max(len(self._text(t, (*row, column))) for _, t, row in labelled for column in columns)
        room = _CHARACTERS - max(len(label) for label, _, _ in labelled)
        columns = _window(index[-1], shape[-1], max(2, min(_MAX_COLUMNS, room // (widest + 2))))
        lines = ["".join(f'<td style="{_LABEL}">{column}</td>' for column in ["", *columns])]
        for label, tensor, row in labelled:
            if len(rows) > 1 and row == rows[0]:
                lines.append('<td style="padding:2px"></td>')  # A gap between grids.
            lines.append(self._row(label, tensor, row, columns))
        body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
        return f'<table style="{_TABLE}">{body}</table>'

    def _is_result(self, tensor: Tensor) -> bool:
        return tensor is self._mismatch.got or tensor is self._mismatch.expected

    def _text(self, tensor: Tensor, index: tuple[int, ...]) -> str:
        is_judged = np.ravel_multi_index(index, tensor.shape) < (self._mismatch.judged or math.inf)
        if tensor is self._mismatch.expected and not is_judged:
            return "?"
        return number_text(tensor[index].item(), self._mismatch.digits if self._is_result(tensor) else 4)

    def _row(self, label: str, tensor: Tensor, row: tuple[int, ...], columns: range) -> str:
        # Got and expected share a scale, so that equal values have equal shades.
        scale = self._mismatch.expected if self._is_result(tensor) else tensor
        largest = float(finite_part(scale.abs() if scale.is_complex() else scale).abs().max()) or 1.0
        cells = [f'<td style="{_LABEL}">{escape(label)}</td>']
        for column in columns:
            index = (*row, column)
            value, text = tensor[index].item(), self._text(tensor, index)
            strength = 0.4 * min(1.0, abs(value) / largest) if math.isfinite(abs(value)) else 0.0
            shade = f"rgba({_NEGATIVE if value.real < 0 else _POSITIVE},{strength:.1f})"
            frame = _WRONG if tensor is self._mismatch.got and self._mismatch.wrong[index] else "transparent"
            cells.append(f'<td style="{_CELL};background:{shade};border:2px solid {frame}">{text}</td>')
        return "".join(cells)


def _window(position: int, length: int, most: int) -> range:
    start = max(0, min(position - most // 3, length - most))
    return range(start, min(length, start + most))
