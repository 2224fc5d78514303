"""Reverse mode. Each thread runs the kernel once more, and then goes back over its own work.

A block of statements is run forwards, saving each variable before it changes. Then, from the last statement
to the first, the saved values are put back and the statement hands on its gradient. A branch or the body of
a loop is a block too, which is replayed when its turn comes.

Shared arrays and outputs have *twins*, which hold their gradients. A load adds to its element of the twin,
and a store takes what is there and leaves zero. The reverse of a barrier is a barrier, and the reverse of a
shuffle sends each gradient to the lane that was read.
"""

import ast
import dataclasses
import re
from functools import partial
from typing import Literal

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.cooperation import cooperates, is_barrier, plain_barrier, without_late_returns
from labkit.derivatives.launches import Assumptions, Buffer
from labkit.derivatives.loops import LoopAdjoints
from labkit.derivatives.ownership import Ownership, with_threads_reversed
from labkit.derivatives.program import (
    UNKNOWN,
    Program,
    Store,
    Unsupported,
    blaming,
    gradient_dtype,
    same_place,
    store_in,
)
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_by,
    assigned_in,
    assignment,
    called_by,
    callee,
    changed,
    code,
    comment,
    expression,
    name,
    names_in,
    negated,
    own_parts,
    renamed,
    rewrite,
    statements_in,
    text,
)
from labkit.derivatives.taping import Tapes
from labkit.derivatives.views import describe_carried_views

# For each shuffle by `c`: the lane that this one read, and the lane that read this one.
_SHUFFLES = {
    "cuda.shfl_sync": "c & 31, cuda.laneid",
    "cuda.shfl_up_sync": "cuda.laneid - (c & 31), cuda.laneid + (c & 31)",
    "cuda.shfl_down_sync": "cuda.laneid + (c & 31), cuda.laneid - (c & 31)",
    "cuda.shfl_xor_sync": "cuda.laneid ^ c & 31, cuda.laneid ^ c & 31",
}


class ReverseMode(LoopAdjoints):
    """Changes the body of `program` into its backward, for the parameters in `wrt`."""

    def __init__(
        self, program: Program, inputs: list[str], wrt: list[str], assumptions: Assumptions, has_halves: bool
    ) -> None:
        self.has_halves, self.extremes = has_halves, {}
        self.inputs, self.outputs = inputs, [each for each in program.parameters if each not in inputs]
        floats = [each for each in self.outputs if program.dtypes[each].kind == "f"]
        program.body = rewrite(program.body, _without_zero_tests)
        without_late_returns(program)
        describe_carried_views(program)
        ownership, shared = Ownership(program, self.outputs, assumptions), program.arrays_in("shared")
        active = Analysis(program, wrt, floats).active
        ownership.refuse_races(active & {*self.outputs, *shared})
        ownership.mark(active & {*program.parameters, *shared})
        self.wrt = [each for each in inputs if each in active] + [each for each in floats if each in wrt]
        mixed = {root for roots in program.roots.values() if len(roots) > 1 for root in roots}
        overwritten = [each for each in floats if ownership.is_overwritten(each)]
        # The outputs whose gradient changes on the way back, and ends as that of their starting value.
        changing = {*wrt, *mixed, *overwritten, *filter(ownership.is_read, floats)}
        self.consumed = [each for each in floats if each in changing]
        if not cooperates(program.body) and any(map(ownership.may_race, overwritten)):
            program.body = with_threads_reversed(program.body)
        tapes = Tapes(program, {*shared, *self.outputs})
        super().__init__(program, Analysis(program, wrt, floats), tapes)
        self.read_only = set(floats).difference(self.consumed)
        self.mutable_twins = {self.twins[each] for each in (shared & active).union(self.consumed)}
        for statement in statements_in(program.body):
            with blaming(statement):
                self._check(statement)
        values = {key: value for key, value in program.globals.items() if not callable(value)}
        self.primal = dataclasses.replace(program, allocations=dict(program.allocations), globals=values)
        shared_twins = self.mutable_twins & program.allocations.keys()
        for twin in sorted(shared_twins):
            self.emit(*code("clear_together(twin, thread)", twin=twin, thread=program.thread))
        self.emit(changed(code("cuda.syncthreads()")[0], orders=shared_twins))
        self.reverse(rewrite(program.body, self._with_twin_views), is_first=True)
        program.body = self.liveness.pruned(self.block, {self.twins[each] for each in self.wrt})
        self._check_survivors()
        self._set_what_is_saved_unset()

    def _check(self, statement: ast.stmt) -> None:
        if store := store_in(statement):
            if written := self.program.roots_of(store.array).intersection(self.inputs):
                raise Unsupported(f"it may write to its input `{min(written)}`")
            if store.how == "take" and self.analysis.is_active(store.array):
                raise Unsupported("it is itself generated, and its threads compete for gradients")
        self.analysis.check(statement, self.inputs)

    def _with_twin_views(self, node: ast.AST) -> Block | None:
        """Beside each view goes the same view of the gradient."""
        match node:
            case ast.Assign([ast.Name(view)], value) if view in self.program.arrays and view in self.twins:
                twin = changed(node, targets=[name(self.twins[view])], value=same_place(value, self.twins))
                return [twin, node]
        return None

    def reverse(self, block: Block, is_first: bool = False) -> None:
        """Emit code that leaves the thread's variables as they were before the block."""
        restores: list[Block] = []
        for statement in block:
            restores.append([])
            is_needless = statement is block[-1] and not is_first and not hasattr(statement, "refills")
            if is_needless and not assigned_by(statement) and not isinstance(statement, Loop):
                continue  # Nothing comes after it to use what it does, and a branch is replayed anyway.
            for place, copy in self._to_save(statement):
                restores[-1].append(undo := self.copying(copy, place))
                self.block.append(changed(self.copying(place, copy), undone_by=undo, is_save=True))
            self.block += (self.tapes.recorded if is_first else self.tapes.replayed)([statement])
        around = self.origin
        for statement, restore in zip(block[::-1], restores[::-1], strict=True):
            self.origin = getattr(statement, "origin", None) or around
            with blaming(statement):
                self._hand_on(statement, restore)
        self.origin = around

    def _to_save(self, statement: ast.stmt) -> list[tuple[str | ast.expr, str]]:
        """What the statement changes, each with the name of a copy."""
        state, store = self.own_state([statement]), store_in(statement)
        changes_one_array = store and state == self.program.roots_of(store.array)
        if store and changes_one_array and state.isdisjoint(self.liveness.reads(store.index)):
            return [(store.element, self.program.temporary(f"{min(state)}_before"))]
        return [(variable, self.copy_of(variable, f"{variable}_before")) for variable in sorted(state)]

    def _hand_on(self, statement: ast.stmt, restore: Block) -> None:
        variable, value = assigned_by(statement), getattr(statement, "value", None)
        keeps_result = variable in self.started and value and variable not in names_in(value)
        if isinstance(statement, Loop):
            self.keep_extremes(statement)
        if not keeps_result:
            self.block += restore
        if isinstance(statement, ast.If):
            sides = (partial(self.reverse, side) for side in (statement.body, statement.orelse))
            self.branch(statement.test, *sides)
        elif isinstance(statement, Loop):
            self.reverse_loop(statement)
        elif isinstance(statement, ast.Delete):
            self.started.pop(text(statement.targets[0]), None)
        elif is_barrier(statement):
            self.emit(plain_barrier(statement, self.mutable_twins | self.tapes.tiles))
        elif (store := store_in(statement)) and self.analysis.is_active(store.array):
            self.emit(comment(text(statement)))
            self._reverse_store(store, hasattr(own_parts(statement)[0], "is_owned"))
        elif variable in self.started and isinstance(statement, ast.Assign):
            self.emit(comment(text(statement)))
            self._reverse_assignment(statement, variable, name(variable) if keeps_result else None)
        if not store_in(statement) or variable:
            self.block += restore

    def _reverse_assignment(self, statement: ast.Assign, variable: str, result: ast.expr | None) -> None:
        value, gradient = statement.value, expression(self.twins[variable])
        if isinstance(value, ast.Call) and (lanes := _SHUFFLES.get(callee(value))):
            mask, offered, c = value.args
            del self.started[variable]
            if self.analysis.is_active(offered):
                sent = expression(f"unshuffle(mask, gradient, {lanes})", mask=mask, gradient=gradient, c=c)
                self.pull(offered, self.held(sent, "received"), unsure=True)
        elif isinstance(value, ast.Call) and variable in self.extremes:
            self.reverse_extreme(variable, value)
        elif isinstance(value, ast.BinOp) and self.is_accumulation(statement):  # The sum keeps its gradient.
            signed = negated(gradient) if isinstance(value.op, ast.Sub) else gradient
            self.pull(value.right, signed, self.started[variable])
        else:
            if variable in self.analysis.sources(value):
                gradient = self.held(gradient, f"{self.twins[variable]}_after")
            self.pull(value, gradient, self.started.pop(variable), result)

    def _reverse_store(self, store: Store, is_owned: bool) -> None:
        twin, roots = self.twin_of(store.element), self.program.roots_of(store.array)
        if roots <= self.local and roots.isdisjoint(self.started):
            return
        self.start(*roots & self.local)
        is_read_only = roots <= self.read_only
        gradient: ast.expr = negated(twin) if store.how == "sub" else twin
        if is_read_only and self.has_halves and self.program.dtypes[min(roots)].itemsize < 8:
            gradient = expression("np.float32(gradient)", gradient=gradient)
        if store.how != "set" or is_read_only:
            gradient = gradient if is_read_only and isinstance(store.value, ast.Name) else self.held(gradient)
        elif is_owned or roots <= self.local:
            gradient = self.held(gradient)
            self.emit(assignment(twin, "ZERO"))
        else:
            gradient = self.held(self.taken(twin))
        self.pull(store.value, gradient, unsure=not is_read_only)

    def _check_survivors(self) -> None:
        read = self.liveness.read_in(statements_in(self.program.body))
        for statement in statements_in(self.program.body):
            with blaming(statement):
                if assigned_by(statement) in read and called_by(statement).startswith("cuda.atomic."):
                    raise Unsupported(
                        "the value that an atomic returns depends on the order of the threads, which may "
                        "change when the kernel runs again. Work out positions first, and pass them in"
                    )
                for array in self.liveness.effect(statement).updates & self.program.allocations.keys():
                    if self.program.dtypes[array] == UNKNOWN:
                        variable = re.sub("^saved_", "", self.program.temporaries[array])
                        raise Unsupported(f"this loop changes `{variable}`, which is not one kind of number")

    def _set_what_is_saved_unset(self) -> None:
        """Saving a variable that only some paths have set would read it on the others too."""
        program = self.program
        unset = self.liveness.needed_by(program.body) & assigned_in(self.primal.body) - program.arrays.keys()
        dtypes = {each: program.dtypes[each] for each in sorted(unset)}
        lines = [f"{variable} = np.{dtype}(0)" for variable, dtype in dtypes.items() if dtype != UNKNOWN]
        saves = (s for s in statements_in(program.body) if hasattr(s, "is_save") or called_by(s) == "copy")
        lines += [f"clear({array})" for array in sorted(self.liveness.read_in(saves) & self.local)]
        program.body = code("\n".join(lines)) + program.body

    def set_parameters(self) -> list[Buffer]:
        """It takes the inputs, the outputs' gradients, and then these results and working copies."""
        program, kinds = self.program, self.program.parameters
        position = list(kinds).index
        read = self.liveness.read_in(statements_in(program.body))
        used, buffers = program.names_used(), []
        for each in dict.fromkeys(self.wrt + [each for each in self.consumed if self.twins[each] in used]):
            start: Literal["zeros", "gradient"] = "zeros" if each in self.inputs else "gradient"
            buffers.append(Buffer(self.twins[each], gradient_dtype(kinds[each].dtype), start, position(each)))
        for each in filter(read.__contains__, self.outputs):
            buffers.append(Buffer(each, kinds[each].dtype, "output", position(each)))
        program.parameters = {each: kinds[each] for each in self.inputs}
        written = {each.name for each in buffers}
        for output in self.outputs:
            given = self.twins.get(output, output)
            given = program.fresh(f"given_{given}") if given in written else given
            program.parameters[given] = kinds[output]
            if output not in written:  # Only its size is asked for, which its gradient has too.
                program.body = renamed(program.body, {output: given})
        return buffers


def _without_zero_tests(node: ast.AST) -> ast.expr | None:
    """A generated kernel skips work where a derivative is zero, but the slope of that work need not be."""
    return ast.Constant(True) if callee(node) == "nonzero" else None
