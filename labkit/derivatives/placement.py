"""Fitting a derivative's arrays into a GPU's shared and local memory. What does not fit goes to scratch."""

from labkit.derivatives.launches import Assumptions, Buffer
from labkit.derivatives.program import Program
from labkit.derivatives.syntax import Block, code, names_in
from labkit.runtime import MAX_SHARED_BYTES

MAX_LOCAL_BYTES = 128 * 1024
_ALIGNMENT = 16
# The ragged form of a kernel has a little shared memory of its own.
_SHARED_BYTES = MAX_SHARED_BYTES - 64


class Placement:
    """`twins` are the arrays of tangents or adjoints. The local arrays in `for_atomics` cannot stay local."""

    def __init__(
        self, program: Program, twins: set[str], assumptions: Assumptions, for_atomics: set[str]
    ) -> None:
        self.program, self.twins, self.assumptions = program, twins, assumptions
        self.scratch: list[Buffer] = []
        self.views: Block = []
        # If dynamic shared memory is doubled, the size of its widest element.
        self.dynamic_itemsize = 0
        used = program.names_used()
        program.allocations = {array: each for array, each in program.allocations.items() if array in used}
        for array in sorted(for_atomics & used):
            self._spill(array)
        while self._bytes("local") > MAX_LOCAL_BYTES:
            self._spill(self._largest(program.arrays_in("local")))
        self._place_shared()
        program.body = self.views + program.body
        for variable, helper in ((program.thread, "thread_number"), (program.block, "block_number")):
            if any(variable in names_in(statement) for statement in program.body):
                program.body = code(f"{variable} = {helper}()") + program.body

    def _bytes(self, space: str) -> int:
        sizes = (self.program.allocations[array].nbytes for array in self.program.arrays_in(space))
        return sum(size + -size % _ALIGNMENT for size in sizes)

    def _largest(self, arrays: set[str]) -> str:
        return max(sorted(arrays), key=lambda array: self.program.allocations[array].nbytes)

    def _place_shared(self) -> None:
        allocations = self.program.allocations
        dynamic = [array for array, each in allocations.items() if each.is_dynamic]
        while (movable := self.program.arrays_in("shared") & self.twins - set(dynamic)) and (
            not self.assumptions.assume({"shared_bytes": (0, _SHARED_BYTES - self._bytes("shared"))})
        ):
            self._spill(self._largest(movable))
        if self.twins.isdisjoint(dynamic):
            return
        # Dynamic shared memory is one piece, so the launch doubles it and the twins take its second half.
        half = (_SHARED_BYTES - self._bytes("shared")) // (2 * _ALIGNMENT) * _ALIGNMENT
        is_narrow = any(allocations[array].dtype.itemsize < 4 for array in dynamic)
        if is_narrow or not self.assumptions.assume({"shared_bytes": (0, half)}):
            self._spill_dynamic([array for array in dynamic if array in self.twins])
            return
        self.dynamic_itemsize = max(allocations[array].dtype.itemsize for array in dynamic)
        for array in dynamic:
            whole = self.program.allocate(self.program.temporary("dynamic"), allocations.pop(array))
            part = "whole.size // 2 :" if array in self.twins else ": whole.size // 2"
            self.views += code(f"array = whole[{part}]", array=array, whole=whole)

    def _spill(self, array: str) -> None:
        space, shape, dtype = self.program.allocations.pop(array)
        owners = {"blocks": self.program.block}
        owners |= {"threads": self.program.thread} if space == "local" else {}
        wish = self.program.temporaries.get(array, array)
        self.scratch.append(Buffer(self.program.fresh(f"all_{wish}"), dtype, "empty", axes=(*owners, *shape)))
        self.views += code(f"{array} = {self.scratch[-1].name}[{', '.join(owners.values())}]")

    def _spill_dynamic(self, arrays: list[str]) -> None:
        """Dynamic arrays of one dtype are the same memory."""
        by_dtype = {self.program.allocations[array].dtype: array for array in arrays}
        others = {array: self.program.allocations.pop(array) for array in arrays}
        for dtype, array in by_dtype.items():
            name = self.program.fresh(f"all_{array}")
            self.scratch.append(Buffer(name, dtype, "empty", axes=("blocks", "dynamic")))
            for each in arrays:
                self.views += code(f"{each} = {name}[{self.program.block}]") * (others[each].dtype == dtype)
