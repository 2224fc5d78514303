"""Running between two graphs of torch.compile, with a reason that `fullgraph=True` shows.

Import this only under torch.compile: it loads Dynamo, which takes a second.
"""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable(
    reason="labkit.switch cannot be part of one graph: how many samples take each branch depends on the "
    "data. Leave out fullgraph=True, or use ops.piecewise or torch.where, which compile."
)
def switch(call: Callable[..., Any], *args: Any) -> Any:
    return call(*args)


@torch.compiler.disable(
    reason="labkit.ragged_vmap and the ragged conversions cannot be part of one graph: the values of the "
    "offsets decide the shapes. Leave out fullgraph=True, or use ops.segment_reduce, which compiles."
)
def ragged(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


@torch.compiler.disable(
    reason="labkit.chunked_vmap cannot be part of one graph: the compiler would unroll the chunks and choose "
    "what to keep, so memory would not be bounded. Leave out fullgraph=True, or use torch.vmap."
)
def chunked(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)
