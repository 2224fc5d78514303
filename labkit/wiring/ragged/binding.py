"""From an op's arguments, as a user passes them, to its values for all the segments."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.definition import Definition, Values
from labkit.wiring.op import Op
from labkit.wiring.ragged.values import Layout, Ragged, Segments


def bind(
    op: Op, segments: Segments, inputs: Values, keywords: Mapping[str, Any]
) -> tuple[Definition, Values, bool]:
    """As `Op.bind`, and whether to validate. The segments share any tensor that is not `Ragged`."""
    keywords = dict(keywords)
    validate = "validate" in op.parameters or keywords.pop("validate", True)
    raggeds = [leaf for leaf in internals.tree_flatten((inputs, keywords))[0] if isinstance(leaf, Ragged)]
    layouts: dict[int, Layout] = {}

    def flat(leaf: Any) -> Any:
        if not isinstance(leaf, Ragged):
            return leaf
        # A view of its own, since the same tensor may also be passed whole.
        layouts[id(view := leaf.flat.view_as(leaf.flat))] = leaf.layout
        return view

    arguments = internals.tree_map(flat, (tuple(inputs), keywords))
    definition, leaves = op.bind(*arguments)
    uncast = leaves
    if internals.autocast_is_on():
        with torch.autocast(raggeds[0].flat.device.type, enabled=False):
            uncast = op.bind(*arguments)[1]
    values = list(leaves)
    for position, (leaf, own) in enumerate(zip(leaves, uncast, strict=True)):
        if isinstance(leaf, Tensor):
            layout = layouts.get(id(own)) or Layout.uniform(segments, leaf.shape, shared=True)
            values[position] = Ragged(leaf.reshape(leaf.numel()), layout)
    return definition, values, validate
