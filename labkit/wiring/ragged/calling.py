"""One call of an op on a ragged batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.op import Op
from labkit.wiring.ragged.binding import bind
from labkit.wiring.ragged.derivatives import RaggedOp
from labkit.wiring.ragged.planning import plan_for
from labkit.wiring.ragged.values import Layout, Ragged, Segments


class RaggedCall:
    """It raises `Irregular`, before any launch, for an op that has to be called for each length instead.

    Args:
        leaves, structure: The op's inputs, flattened. The first leaves have a row for each element.
        lengths: A row for each segment, and a column for each of those first leaves.
        dims: For each leaf, None if the segments share it.
    """

    def __init__(
        self,
        op: Op,
        leaves: Sequence[Any],
        structure: internals.TreeSpec,
        lengths: np.ndarray,
        dims: Sequence[int | None],
        keywords: Mapping[str, Any],
    ) -> None:
        segments, values = Segments(lengths), list(leaves)
        for position, leaf in enumerate(leaves):
            if dims[position] is not None:
                layout = Layout.uniform(segments, leaf.shape[position >= lengths.shape[1] :])
                if position < lengths.shape[1]:
                    layout.shapes[:, 0] = segments.lengths[:, position]
                values[position] = Ragged(leaf.reshape(leaf.numel()), layout)
        inputs = internals.tree_unflatten(values, structure)
        self._op, self._values, self._validate = bind(op, segments, inputs, keywords)
        self._segments, self._plan = segments, plan_for(self._op, segments, self._values)
        # For each kind of segment: its lengths, how many there are, and each output's shape.
        self.lengths, self.shapes = segments.lengths, [layout.shapes for layout in self._plan.layouts]
        self.counts, self.dtypes = segments.counts, self._plan.dtypes
        self.packed = self._op.packed

    def run(self) -> list[Tensor]:
        """Each output, as the segments' elements one after another."""
        outputs = RaggedOp(self._op, self._segments)(self._values, self._validate, plan=self._plan)
        return [output.flat for output in outputs]
