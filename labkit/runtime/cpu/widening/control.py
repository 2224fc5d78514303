"""Writing the warp's function. A uniform branch stays a branch, and any other makes two masks."""

from collections.abc import Mapping

from labkit.runtime.cpu.state import FINISHED, Control
from labkit.runtime.cpu.warps import ONE_WARP, Frame
from labkit.runtime.cpu.widening import affine, arithmetic, atomics, memory, waits
from labkit.runtime.cpu.widening.affine import Scalars
from labkit.runtime.cpu.widening.costs import cost_of_iteration, short_trips
from labkit.runtime.cpu.widening.flow import ControlFlow
from labkit.runtime.cpu.widening.graph import Block, Refusal, Value, is_scalar
from labkit.runtime.cpu.widening.invariants import Invariants
from labkit.runtime.cpu.widening.local_arrays import Place
from labkit.runtime.cpu.widening.shapes import Shapes, is_uniform
from labkit.runtime.cpu.widening.warp import Abilities, Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, LIKELY, UNLIKELY

_POINTERS = ("block", "arguments", "shared", "dynamic_shared")
_HEADER = (
    f"define i32 @{ONE_WARP}(ptr %block, ptr %arguments, ptr %shared, ptr %dynamic_shared, ptr %launch, "
    "ptr %invariants, ptr noalias %frame, ptr noalias %locals, ptr noalias %fuel)"
)


class Widener:
    def __init__(
        self,
        flow: ControlFlow,
        shapes: Shapes,
        places: Mapping[Value, Place],
        invariants: Invariants,
        abilities: Abilities,
        all_full: bool,
        pause: int,
    ) -> None:
        """`pause` is the message with which the warp asks for more fuel."""
        self.flow, self.shapes, self.schedule = flow, shapes, shapes.schedule
        self.places, self.pause = places, pause
        self.may_split = waits.may_split(self.schedule)
        self.full = self.schedule.blocks_with_every_lane(self.may_split) if all_full else set()
        self.suspending = [
            block for block in flow.order if block.wait and (self.may_split or waits.is_barrier(block.wait))
        ]
        self.used = {value for block in flow.order for value in block.reads()}
        self.counts_votes = any(
            waits.is_barrier(block.wait) and block.wait in self.used for block in flow.order
        )
        self.imports = {block: self._from_earlier_blocks(block) for block in flow.order}
        self.exported = {value for values in self.imports.values() for value in values}
        self.exported.update(block.wait for block in flow.order if block.wait)
        self.code = Warp(
            shapes, invariants, abilities, set().union(*self._live(through_barriers=True).values())
        )
        self.patience = self.code.variable("i32", "0")
        # The lanes that are bound for each block, and those that it runs with.
        self.bound = {block: self.code.variable("i32", "0") for block in flow.order}
        self.masks = {block: self.code.variable("i32") for block in flow.order}

    def _from_earlier_blocks(self, block: Block) -> list[Value]:
        own, needed = set(block.values()), self.shapes.sources(block.reads())
        return [value for value in needed if value not in own and value.op != "parameter"]

    def _live(self, through_barriers: bool) -> dict[Block, set[Value]]:
        """For each block whose wait suspends: the earlier values that are needed afterwards."""
        live = {block: set(self.imports[block]) for block in self.flow.order}
        blocks = [b for b in reversed(self.flow.order) if through_barriers or not waits.is_barrier(b.wait)]
        changed = bool(self.suspending)
        while changed:
            changed = False
            for block in blocks:
                count = len(live[block])
                later = set().union(*(live[after] for after in block.targets))
                live[block] |= later.difference(block.values())
                changed |= len(live[block]) > count
        return {
            block: set().union(*(live[after] for after in block.targets)) - {block.wait}
            for block in self.suspending
        }

    def label(self, block: Block, stage: str = "") -> str:
        return f"block{self.flow.position[block]}{stage}"

    def assembly(self) -> str:
        code, entry = self.code, self.flow.order[0]
        parameters = {value.detail: value for value in self.used if value.op == "parameter"}
        for name, value in sorted(parameters.items()):
            if name[0] == "%":
                base = code.invariant(value.type, name)
            else:
                base = f"%{name}" if name in _POINTERS else waits.read_field(code, Frame[name], value.type)
            shape = self.shapes[value]
            assert shape
            code.everywhere[value] = Scalars(
                value.type, shape, "0" if shape.zeros == 64 and value.type[0] == "i" else base
            )
        lanes = waits.read_field(code, Frame.lanes)
        code.store("i32", lanes, self.bound[entry])
        cases = " ".join(
            f"i32 {number}, label %resume{number}" for number in range(1, len(self.suspending) + 1)
        )
        code.do(f"switch i32 {waits.read_field(code, Frame.resume)}, label %{self.label(entry)} [{cases}]")
        for block in self.flow.order:
            self._block(block)
        values = [value for block in self.flow.order for value in block.values() if value in code.in_frame]
        for number, (block, needed) in enumerate(self._live(through_barriers=False).items(), 1):
            self._start(f"resume{number}")
            for value in filter(needed.__contains__, values):
                code.restore(value)
            if (wait := block.body[-1]) in self.used:
                code.keep(wait, waits.result_on_resuming(code, wait))
            self._leave(block, block.successors, [lanes])
        return code.assembly(_HEADER + (" noinline" if self.may_split else " alwaysinline"))

    def _start(self, label: str) -> None:
        self.code.cache = {}
        self.code.begin(label)

    def _block(self, block: Block) -> None:
        code = self.code
        self._start(self.label(block))
        mask = code.load("i32", self.bound[block])
        code.store("i32", "0", self.bound[block])
        if block in self.full:
            mask = EVERY_LANE
        elif earlier := self.flow.same_lanes(block):
            mask = code.load("i32", self.masks[earlier])
        elif block in self.schedule.may_be_empty:
            with code.when(code.has_lanes(mask), holds=False, returns=False):
                self._go_on(block, [])
        code.store("i32", mask, self.masks[block])
        code.jump(self.label(block, ".run"))
        self._start(self.label(block, ".run"))
        code.mask = EVERY_LANE if block in self.full else code.load("i32", self.masks[block])
        for value in block.body[: -1 if block.wait else None]:
            held = self._instruction(value)
            if held and value in self.used:
                code.cache[value] = held
                if value in self.exported:
                    code.keep(value, held)
        if block.wait:
            self._wait(block, block.wait)
        else:
            self._branch(block)

    def _instruction(self, value: Value) -> str | Scalars | None:
        code, shape = self.code, self.shapes[value]
        if value.op in ("load", "store", "atomicrmw", "cmpxchg") and value.line is not None:
            action = value.op if value.op in ("load", "store") else "atomic"
            code.accesses.append((value.line, action, memory.spread_of(self.shapes, value)))
        if value.op == "alloca" and shape:
            return Scalars("ptr", shape, code.offset("%locals", self.places[value].start))
        if value.op == "guard":
            self._guard(value)
        elif value.op == "fill":
            memory.fill(code, value)
        elif value.op == "fence":
            code.one(value, [])
        elif shape:
            return arithmetic.as_scalars(code, value, shape)
        elif value.op in ("load", "store"):
            return memory.access(code, value)
        elif value.op == "atomicrmw":
            return atomics.atomic(code, value, value in self.used)
        elif value.op == "cmpxchg":
            return code.lane_by_lane(value)
        elif not self.shapes.is_deferred(value):
            return arithmetic.as_vector(code, value)
        return None

    # Checks.

    def _guard(self, guard: Value) -> None:
        code, condition, passes = self.code, guard.args[0], guard.detail == "true"
        odds = LIKELY if passes else UNLIKELY
        if is_uniform(self.shapes[condition]):
            with code.when(code.scalar(condition), odds, holds=not passes, returns=False):
                self._fail(guard, code.mask)
        elif self.shapes.compares_with_uniform(condition):
            with code.when(affine.all_pass(code, *code.comparison(condition, passes)), LIKELY, holds=False):
                self._fail_if_any(guard, self._failing_lanes(condition, passes))
        elif len(guard.args) > 1:
            with code.when(code.has_lanes(code.lanes_where(guard.args[1], False)), UNLIKELY):
                self._fail_if_any(guard, code.lanes_where(condition, not passes))
        else:
            self._fail_if_any(guard, code.lanes_where(condition, not passes))

    def _failing_lanes(self, condition: Value, passes: bool) -> str:
        """Some lane is outside, but it may well be idle."""
        code = self.code
        lanes, predicate, bound = code.comparison(condition, not passes)

        def at_once() -> str:
            return code.integer("and", "i32", affine.passing_lanes(code, lanes, predicate, bound), code.mask)

        def in_turn() -> str:
            found = code.variable("i32")
            code.store("i32", "0", found)
            with code.each_lane([condition]) as (lane, read):
                fails = code.compare("ne", "i1", read(condition), str(passes).lower())
                code.update(
                    "or", "i32", found, code.integer("shl", "i32", code.resize(fails, "i1", "i32"), lane)
                )
            return code.load("i32", found)

        return code.choose("false" if lanes.factors else lanes.holds, "i32", at_once, in_turn)

    def _fail_if_any(self, guard: Value, lanes: str) -> None:
        with self.code.when(self.code.has_lanes(lanes), UNLIKELY, returns=False):
            self._fail(guard, lanes)

    def _fail(self, guard: Value, lanes: str) -> None:
        """The first of the lanes reports."""
        code, own = self.code, dict[Value, str]()
        read = code.reader(code.first_lane(lanes))
        for step in guard.failure:
            if step.op not in ("stop", "fill"):
                own[step] = code.one(step, [own.get(arg) or read(arg) for arg in step.args])
        code.jump("failed")

    # The ends of blocks.

    def _wait(self, block: Block, wait: Value) -> None:
        code, is_local = self.code, "true"
        if self.may_split:
            others = "0"
            for other in self.schedule.waiting_after(block, []):
                others = code.integer("or", "i32", others, code.load("i32", self.bound[other]))
            is_local = waits.needs_no_scheduler(code, wait, others, self.patience)
        if is_local != "true":
            with code.when(is_local, LIKELY, holds=False, returns=False):
                waits.note_position(code, wait, self.suspending.index(block) + 1, self.counts_votes)
                waits.park(code, wait)
                self._go_on(block, [])
        if waits.is_barrier(wait):
            waits.note_position(code, wait, self.suspending.index(block) + 1, self.counts_votes)
            code.do(f"ret i32 {wait.args[0].detail}")
        else:
            if wait in self.used:
                code.keep(wait, waits.result_in_place(code, wait))
            self._leave(block, block.successors, [code.mask])

    def _branch(self, block: Block) -> None:
        code = self.code
        if block.condition and block in self.schedule.divergent:
            taken = code.lanes_where(block.condition)
            self._leave(block, block.successors, [taken, code.integer("xor", "i32", taken, code.mask)])
            return
        if block.condition:
            with code.when(code.scalar(block.condition), returns=False):
                self._leave(block, block.successors[:1], [code.mask])
        self._leave(block, block.successors[-1:], [code.mask])

    def _leave(self, block: Block, targets: list[Block | None], masks: list[str]) -> None:
        code, parts = self.code, len(targets) > 1
        edges = [(target, mask) for target, mask in zip(targets, masks, strict=True) if target]
        for target, mask in edges:
            if self.flow.is_back_edge(block, target):
                continue
            is_join = target in self.schedule.pending[block]
            loop = self.flow.innermost.get(block)
            if parts and target.phis and loop and target not in self.flow.loops[loop]:
                with code.when(code.has_lanes(mask)):  # In most iterations, no lane leaves.
                    self._set_phis(block, target, mask if is_join else EVERY_LANE)
            else:
                self._set_phis(block, target, mask if is_join else EVERY_LANE)
            if is_join:
                mask = code.integer("or", "i32", mask, code.load("i32", self.bound[target]))
            code.store("i32", mask, self.bound[target])
        for target, mask in edges:
            if self.flow.is_back_edge(block, target):
                if not parts:
                    self._repeat(block, target, mask)
                    return
                with code.when(code.has_lanes(mask), returns=False):
                    self._repeat(block, target, mask)
        self._go_on(block, targets)

    def _set_phis(self, source: Block, target: Block, mask: str) -> None:
        """Lanes outside `mask` keep what they brought earlier."""
        code, values = self.code, list[tuple[Value, str | Scalars]]()
        for phi in target.phis:
            if (incoming := phi.coming_from(source)).is_undefined:
                continue
            if self.shapes[phi]:
                values.append((phi, code.scalars(incoming)))
            elif mask == EVERY_LANE:
                values.append((phi, code.vector(incoming)))
            elif phi.type == "i1":
                new, old = code.mask_of(code.vector(incoming)), code.mask_of(code.fetch(phi))
                values.append((phi, code.flags_of(code.blend_masks(mask, new, old))))
            elif is_scalar(phi.type):
                values.append((phi, code.blend(mask, phi.type, code.vector(incoming), code.fetch(phi))))
            else:
                raise Refusal("its threads choose between two structures", phi.line)
        for phi, held in values:
            code.keep(phi, held)

    def _repeat(self, latch: Block, header: Block, mask: str) -> None:
        code = self.code
        self._set_phis(latch, header, EVERY_LANE)
        code.store("i32", mask, self.masks[header])
        if not short_trips(self.flow, header):
            self._burn(cost_of_iteration(self.flow, header))
        code.jump(self.label(header, ".run"))

    def _burn(self, cost: int) -> None:
        code = self.code
        left = code.update("sub", "i64", "%fuel", cost)
        with code.when(code.compare("slt", "i64", left, 0), UNLIKELY):
            raised = code.call("i1", "@labkit.pause", ("ptr", "%launch"), ("i64", str(self.pause)))
            with code.when(raised, UNLIKELY, returns=False):
                code.jump("failed")
            refill = code.load("i64", code.offset("%launch", int(Control.fuel), 8))
            code.store("i64", refill, "%fuel")

    def _go_on(self, block: Block, targets: list[Block | None]) -> None:
        if waiting := self.schedule.waiting_after(block, targets):
            self.code.jump(self.label(waiting[0]))
        else:
            self.code.do(f"ret i32 {FINISHED}")
