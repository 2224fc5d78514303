"""Reverse mode, for threads that do not cooperate. Each thread computes its values again, then goes back.

A block of statements is run forwards, saving each variable before it changes. Then, from the last statement
to the first, the saved values are put back and the statement hands on its gradient. A branch or the body of
a loop is a block too.
"""

import ast
import re
from typing import Any

import numpy as np

from labkit.derivatives.adjoints import READ_BACK, Adjoints
from labkit.derivatives.analysis import SIZES
from labkit.derivatives.jumps import without_jumps
from labkit.derivatives.ownership import with_threads_reversed, written_more_than_once
from labkit.derivatives.program import (
    UNKNOWN,
    Allocation,
    Kind,
    Program,
    Store,
    Unsupported,
    same_place,
    store_in,
)
from labkit.derivatives.pruning import is_accumulation
from labkit.derivatives.syntax import (
    LOOPS,
    Block,
    assignment,
    callee,
    changed,
    code,
    comment,
    expression,
    indices,
    name,
    names_in,
    negated,
    own_parts,
    renamed,
    rewrite,
    statements_in,
    text,
)

TAPE_LENGTH = 32
MAX_BYTES_A_THREAD = 128 * 1024

# The tape is a stack of the loop's states. It holds every step if they fit. If not, it holds the state
# halfway to the step wanted, then halfway again, and the steps between are recomputed. So a loop may have any
# number of steps n, and takes O(n log n) time.
_REVERSED_LOOP = """
top = 0
tape_step[top] = 0
record
count
for step in range(steps - 1, -1, -1):
    recall
    for done in range(tape_step[top], step):
        replay
        if worth_taping(done + 1, tape_step[top], step, last_slot - top):
            top += 1
            tape_step[top] = done + 1
            record
    top -= 1
    adjoint
"""


class Backward(Adjoints):
    """Changes `program` into one that takes (inputs, outputs' gradients, inputs' gradients, flags).

    An integer output stands in the place of its gradient. Each output in `claimed` has an array of flags.
    """

    def __init__(self, program: Program, inputs: list[str], wrt: list[str]) -> None:
        program.body = _only_breaks(without_jumps(program.body, ast.Return, program.fresh), program)
        super().__init__(program, inputs, wrt)
        for statement in self.analysis.statements:
            self._at(statement, self._check, statement)
        self.wrt = [each for each in inputs if each in self.twins]
        doubtful, self.axes = written_more_than_once(self.analysis, self.float_outputs)
        self.claimed = [each for each in self.outputs if each in doubtful]
        views = [each for each, roots in sorted(self.analysis.roots.items()) if roots and roots <= doubtful]
        self.flags = {each: program.fresh(f"seen_{each}") for each in views}
        self._declare_twins()
        if doubtful:
            program.body = with_threads_reversed(program.body)
        self._reverse(rewrite(program.body, self._with_twin_views))
        kinds = program.parameters
        results = {self.twins[each]: kinds[each] for each in self.wrt}
        results |= {self.flags[each]: Kind(np.dtype(np.int32), kinds[each].ndim) for each in self.claimed}
        self._finish(self.liveness.pruned(self.block, set(results)))
        given = {self.twins[each] if each in self.float_outputs else each: kinds[each] for each in kinds}
        program.parameters = given | results

    def _at(self, statement: ast.stmt, action: Any, *args: Any) -> None:
        """Run `action`, with the statement's line on whatever it emits or raises."""
        around, self.origin = self.origin, getattr(statement, "origin", self.origin)
        try:
            action(*args)
        except Unsupported as error:
            raise Unsupported(error.reason, error.origin or self.origin) from None
        self.origin = around

    def _check(self, statement: ast.stmt) -> None:
        allocated = text(statement.targets[0]) if isinstance(statement, ast.Delete) else None
        if allocated and self.program.allocations[allocated].space == "shared":
            raise Unsupported("its threads cooperate through shared memory")
        for node in (node for part in own_parts(statement) for node in ast.walk(part)):
            path = callee(node)
            if path.startswith("cuda.") and any(word in path for word in ("sync", "activemask", ".cg.")):
                raise Unsupported(f"its threads cooperate through `{path}`")
            if path == "nonzero" and self.analysis.is_active(node.args[0]):  # type: ignore[attr-defined]
                raise Unsupported("it is itself generated, and skips derivatives that are zero")
        store = store_in(statement)
        if store and (written := self.analysis.roots_of(store.array).intersection(self.inputs)):
            raise Unsupported(f"it may write to its input `{min(written)}`")
        self.analysis.check(statement, self.inputs)

    def _declare_twins(self) -> None:
        for twins in (self.twins, self.flags):
            for array in twins.keys() & self.analysis.roots.keys():
                self.program.arrays[twins[array]] = self.program.arrays[array]
                self.analysis.roots[twins[array]] = {twins[root] for root in self.analysis.roots[array]}
        for array, allocation in list(self.program.allocations.items()):
            if array in self.twins:
                self.program.allocate(self.twins[array], allocation)

    def _with_twin_views(self, node: Any) -> Any:
        """Beside each view goes the same view of the gradient. An output's size is read from its gradient."""
        match node:
            case ast.Attribute(view, attribute) if attribute in SIZES:
                roots = self.analysis.roots_of(view)
                if roots.intersection(self.float_outputs):
                    return changed(node, value=same_place(rewrite(view, self._with_twin_views), self.twins))
            case ast.Assign([ast.Name(view)], value) if view in self.program.arrays:
                node = changed(node, value=rewrite(value, self._with_twin_views))
                having = [twins for twins in (self.twins, self.flags) if view in twins]
                return [*(assignment(twins[view], same_place(node.value, twins)) for twins in having), node]
        return None

    def _reverse(self, block: Block) -> None:
        """Emit code that leaves every variable as it was before the block."""
        restores: list[Block] = []
        for statement in block:
            restores.append([])
            for variable in sorted(self.liveness.written([statement])):
                copy = self._copy_of(variable)
                restores[-1].append(self._copying(copy, variable))
                self.block.append(changed(self._copying(variable, copy), undone_by=restores[-1][-1]))
            self.block.append(statement)
        for statement, restore in zip(block[::-1], restores[::-1], strict=True):
            self._at(statement, self._hand_on, statement, restore)

    def _copy_of(self, variable: str, wish: str = "", slots: tuple[int, ...] = ()) -> str:
        copy, local = self.temporary(wish or f"{variable}_before"), self.program.allocations.get(variable)
        if local or slots:
            is_view = variable in self.program.arrays and not local
            dtype = UNKNOWN if is_view else self.program.dtypes[variable]
            self.program.allocate(copy, Allocation("local", slots + (local.shape if local else ()), dtype))
            self.analysis.roots[copy] = {copy}
        return copy

    def _copying(self, source: Any, target: Any) -> ast.stmt:
        if source in self.program.allocations or target in self.program.allocations:
            return ast.Expr(expression("copy(source, target)", source=source, target=target))
        return assignment(target, source)

    def _hand_on(self, statement: Any, restore: Block) -> None:
        variable = text(statement.targets[0]) if isinstance(statement, ast.Assign | ast.Delete) else ""
        keeps_result = variable in self.started and isinstance(statement, ast.Assign)
        keeps_result = keeps_result and variable not in names_in(statement.value)
        if not keeps_result:
            self.block += restore
        if isinstance(statement, ast.If):
            self.branch(
                statement.test, lambda: self._reverse(statement.body), lambda: self._reverse(statement.orelse)
            )
        elif isinstance(statement, LOOPS):
            self._reverse_loop(statement)
        elif isinstance(statement, ast.Delete):
            self.started.pop(variable, None)
        elif (store := store_in(statement)) and self.analysis.is_active(store.array):
            self.emit(comment(text(statement)))
            self._reverse_store(store)
        elif variable in self.started:
            self.emit(comment(text(statement)))
            self._reverse_assignment(statement, variable, name(variable) if keeps_result else None)
        self.block += restore

    def _reverse_assignment(self, statement: Any, variable: str, result: ast.expr | None) -> None:
        value, gradient = statement.value, expression(self.twins[variable])
        if is_accumulation(statement, self.analysis):  # The sum's own gradient stays as it is.
            signed = negated(gradient) if isinstance(value.op, ast.Sub) else gradient
            self.pull(value.right, signed, self.started[variable])
            return
        if variable in self.analysis.sources(value):
            gradient = self.held(gradient, f"{self.twins[variable]}_after")
        self.pull(value, gradient, self.started.pop(variable), result)

    def _reverse_store(self, store: Store) -> None:
        element = ast.Subscript(store.array, store.index, ast.Load())
        twin, roots = same_place(element, self.twins), self.analysis.roots_of(element)
        is_local = roots <= self.program.allocations.keys()
        if not is_local and not roots <= set(self.outputs):
            raise Unsupported(f"`{text(store.array)}` is sometimes an output and sometimes a local array")

        def hand_on() -> None:
            gradient = negated(twin) if store.how == "sub" else twin
            if is_local or not isinstance(store.value, ast.Name):
                gradient = self.held(gradient)
            if is_local and store.how == "set":
                self.emit(assignment(twin, "ZERO"))
            self.pull(store.value, gradient, unsure=is_local)

        if is_local:
            if not roots.isdisjoint(self.started):
                self.start(*roots)
                hand_on()
        elif roots.isdisjoint(self.claimed):
            hand_on()
        elif store.how == "set":  # Going backwards, the first store to reach an element was its last.
            claim = self.atomic("exch", same_place(element, self.flags), ast.Constant(1))
            self.branch(expression("not seen", seen=self.held(claim, "overwritten")), hand_on)
        else:
            flag = changed(element, slice=store.index if indices(store.index) else ast.Constant(0))
            self.branch(expression("not seen", seen=same_place(flag, self.flags)), hand_on)

    def _reverse_loop(self, loop: Any) -> None:
        body = without_jumps(loop.body, ast.Break, self.temporary)
        read_first, written = self.liveness.needed_by(body), self.liveness.written(body)
        views = self.program.arrays.keys() - self.program.allocations.keys()
        self.start(*(read_first & self.twins.keys() - views))
        for statement in statements_in(body):
            for variable in self.liveness.effect(statement)[0] & self.started.keys():
                self.started[variable] |= not is_accumulation(statement, self.analysis)
        outside = dict(self.started)
        with self.aside() as adjoint:
            self._reverse(body)
            self.start(*outside)
        self.started = outside
        if self._order_is_free(adjoint, {self.twins[each] for each in outside}):
            self.emit(changed(loop, body=adjoint + loop.body))
        else:
            self._emit_backwards(loop, body, adjoint, sorted(read_first & written))

    def _order_is_free(self, adjoint: Block, carried: set[str]) -> bool:
        """Whether every turn only reads, or only adds to, each gradient that outlives it, as in a sum."""
        added, read = set(), set()
        for statement in statements_in(adjoint):
            replaced, changed_in_part, parts = self.liveness.effect(statement)
            if isinstance(statement, ast.AugAssign):
                added |= replaced | changed_in_part
                parts = [statement.value]
            elif (replaced | changed_in_part) & (carried | {self.flags[each] for each in self.claimed}):
                return False
            if not (replaced & self.program.arrays.keys()):  # Taking a view reads nothing.
                read |= self.liveness.reads(*parts)
        return carried.isdisjoint(added & read)

    def _emit_backwards(self, loop: Any, body: Block, adjoint: Block, state: list[str]) -> None:
        """If the adjoint needs none of the state, pruning leaves a plain reversed loop with no tape."""
        names = {each: self.temporary(each) for each in ("top", "step", "steps", "done")}
        counter, bounds = (text(loop.target), loop.iter.args) if hasattr(loop, "iter") else ("", [None])
        start, stop, stride = (None, *bounds, None) if len(bounds) == 1 else (*bounds, None)[:3]
        changing = self.liveness.written([loop])
        start, stop, stride = (
            self.held(bound, "bound") if bound and self.liveness.reads(bound) & changing else bound
            for bound in (start, stop, stride)
        )

        def turn(step: str) -> Block:
            value = expression("step * stride", step=step, stride=stride) if stride else name(step)
            value = ast.BinOp(start, ast.Add(), value) if start else value
            return [assignment(counter, value)] if counter else []

        if stop and not stride and body is loop.body:
            count = [assignment(names["steps"], ast.BinOp(stop, ast.Sub(), start) if start else stop)]
        else:
            count = [*code("steps = 0", **names), changed(loop, body=code("steps += 1", **names) + loop.body)]
        slots = {each: expression("tape[top]", tape=self._tape(each), **names) for each in state}
        self.program.dtypes[names["step"]] = np.dtype(np.int64)
        self.emit(
            *code(
                _REVERSED_LOOP,
                **names,
                tape_step=self._tape(names["step"], "tape_step"),
                last_slot=TAPE_LENGTH - 1,
                record=[self._copying(each, slot) for each, slot in slots.items()],
                recall=[self._copying(slot, each) for each, slot in slots.items()],
                count=count,
                replay=turn(names["done"]) + body,
                adjoint=turn(names["step"]) + adjoint,
            )
        )

    def _tape(self, variable: str, wish: str = "") -> str:
        return self._copy_of(variable, wish or f"tape_{variable}", (TAPE_LENGTH,))

    def _finish(self, body: Block) -> None:
        used = set().union(*map(names_in, body))
        arrays = {array: each for array, each in self.program.allocations.items() if array in used}
        for statement in statements_in(body):
            self._at(statement, self._check_survivor, statement)
        if (total := sum(each.nbytes for each in arrays.values())) > MAX_BYTES_A_THREAD:
            largest = max(arrays, key=lambda array: arrays[array].nbytes)
            origins = (getattr(each, "origin", None) for each in body if largest in names_in(each))
            raise Unsupported(
                f"a thread would need {total:,} bytes of local arrays, and may have {MAX_BYTES_A_THREAD:,}",
                next(filter(None, origins), None),
            )
        # Saving a variable that only some paths have set would read it on the others too.
        unset = self.liveness.needed_by(body) & {name for name, _ in self.analysis.assignments}
        for variable in sorted(unset - self.program.arrays.keys()):
            if (dtype := self.program.dtypes[variable]) != UNKNOWN:
                body = code(f"variable = np.{dtype}(0)", variable=variable) + body
        real = {each: self.program.fresh(wish) for each, wish in self.temporaries.items() if each in used}
        self.program.allocations = {real.get(array, array): each for array, each in arrays.items()}
        self.program.body = renamed(body, real)

    def _check_survivor(self, statement: Any) -> None:
        for node in (node for part in own_parts(statement) for node in ast.walk(part)):
            read: set[str] = set()
            if isinstance(node, ast.Call):
                read = self.analysis.arrays_given(node)
            elif isinstance(node, ast.Subscript) and self.program.array_kind(node.value):
                read = set() if self.program.array_kind(node) else self.analysis.roots_of(node)
            if outputs := read.intersection(self.outputs):
                raise Unsupported(READ_BACK.format(min(outputs)))
            for tape in read & self.temporaries.keys():
                if self.program.allocations[tape].dtype == UNKNOWN:
                    variable = re.sub("^tape_(grad_|seen_)?", "", self.temporaries[tape])
                    raise Unsupported(f"this loop changes `{variable}`, which is not one kind of number")


def _only_breaks(block: Block, program: Program) -> Block:
    def simplified(node: Any) -> Any:
        if isinstance(node, LOOPS):
            body = _only_breaks(node.body, program)
            return changed(node, body=without_jumps(body, ast.Continue, program.fresh))
        return None

    return rewrite(block, simplified)
