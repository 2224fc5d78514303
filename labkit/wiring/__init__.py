"""`labkit.op`: one decorator that wires a kernel into vmap, autograd, autocast and torch.compile."""

from labkit.wiring.batch import Batch, covering
from labkit.wiring.op import Op, op

__all__ = ["Batch", "Op", "covering", "op"]
