"""The one reading of a kernel: what it names, its fingerprint, and what it does to its arrays.

`copying` is the only walk over a kernel's globals, and `reading` freezes a kernel with it. `flow` follows
`values` through the frozen kernel, and `effects` and `default_grid` sum up what it finds.
"""

from labkit.kernel.copying import copy_kernel, jit_like
from labkit.kernel.cuda_names import cuda_path
from labkit.kernel.default_grid import UnknownGrid, covering, default_grid
from labkit.kernel.effects import Effects, Uses, aliases, constants_in, effects_of
from labkit.kernel.formulas import constant
from labkit.kernel.generating import function_from_source
from labkit.kernel.operations import Line
from labkit.kernel.reading import Bindings, Follower, Reading, as_read_by, first_reading, forget_reading, read
from labkit.kernel.values import Rank

__all__ = [
    "Bindings",
    "Effects",
    "Follower",
    "Line",
    "Rank",
    "Reading",
    "UnknownGrid",
    "Uses",
    "aliases",
    "as_read_by",
    "constant",
    "constants_in",
    "copy_kernel",
    "covering",
    "cuda_path",
    "default_grid",
    "effects_of",
    "first_reading",
    "forget_reading",
    "jit_like",
    "function_from_source",
    "read",
]
