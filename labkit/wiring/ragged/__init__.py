"""An op on a ragged batch, in one launch.

The ragged form of an op is itself an op, on flat tensors, so vmap and autograd need nothing new. Its kernel
wraps the sample's, and its derivatives are the ragged forms of the op's own.
"""

from labkit.wiring.ragged.calling import RaggedCall
from labkit.wiring.ragged.planning import Irregular

__all__ = ["Irregular", "RaggedCall"]
