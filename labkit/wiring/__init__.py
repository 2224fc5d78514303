"""`labkit.op`: one decorator that wires a kernel into vmap, autograd, autocast and torch.compile."""

from labkit.kernel import covering
from labkit.wiring.batch import Batch
from labkit.wiring.op import Op, op
from labkit.wiring.ragged import Irregular, RaggedCall

__all__ = ["Batch", "Irregular", "Op", "RaggedCall", "covering", "op"]
