"""`labkit.op`: one decorator that wires a kernel into vmap, autograd, autocast and torch.compile."""

from labkit.kernel import covering
from labkit.wiring.batch import Batch
from labkit.wiring.op import Op, op

__all__ = ["Batch", "Op", "covering", "op"]
