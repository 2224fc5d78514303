"""The order in which a warp visits blocks, and where its lanes may be waiting meanwhile.

Lanes that part wait, as a mask, at the block that they are bound for. The warp always goes on to the
earliest such block, so they meet again as soon as they can (Moll and Hack, PLDI 2018).
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from labkit.runtime.cpu.widening.graph import Block, Refusal, reach


def blocks_from(entry: Block) -> list[Block]:
    return list(reach([entry], lambda block: block.targets))


def predecessors(blocks: Iterable[Block]) -> dict[Block, list[Block]]:
    found = defaultdict(list)
    for block in blocks:
        for target in block.targets:
            found[target].append(block)
    return found


class ControlFlow:
    """`order` is topological but for each loop's one back edge, and keeps a loop's blocks together."""

    def __init__(self, entry: Block) -> None:
        self.before = predecessors(blocks_from(entry))
        self.latches = self._find_latches(entry)
        self.loops = {header: self._body(header, entry) for header in self.latches}
        self.innermost = {
            block: header
            for header in sorted(self.loops, key=lambda header: -len(self.loops[header]))
            for block in self.loops[header]
        }
        self.order = self._sort(entry)
        self.position = {block: position for position, block in enumerate(self.order)}

    @staticmethod
    def _find_latches(entry: Block) -> dict[Block, Block]:
        latches, seen, path = dict[Block, Block](), {entry}, {entry: iter(entry.targets)}
        while path:
            block = next(reversed(path))
            if (target := next(path[block], None)) is None:
                del path[block]
            elif target in path:
                if latches.setdefault(target, block) is not block:
                    raise Refusal("one of its loops can be entered in the middle")
            elif target not in seen:
                seen.add(target)
                path[target] = iter(target.targets)
        return latches

    def _body(self, header: Block, entry: Block) -> dict[Block, None]:
        body = reach([self.latches[header], header], lambda block: self.before[block] * (block is not header))
        if entry in body:
            raise Refusal("one of its loops can be entered in the middle")
        return body

    def is_back_edge(self, source: Block, target: Block | None) -> bool:
        return target in self.latches and self.latches[target] is source

    def _sort(self, entry: Block) -> list[Block]:
        waits_ahead = reach([block for block in [entry, *self.before] if block.wait], self.before.__getitem__)
        unplaced = {block: len(sources) - (block in self.loops) for block, sources in self.before.items()}
        order, ready, open_loops = [], [entry], list[Block]()
        while ready:
            inside = (b for b in reversed(ready) if not open_loops or b in self.loops[open_loops[-1]])
            ready.remove(block := next(inside))
            order.append(block)
            if block in self.loops:
                open_loops.append(block)
            while open_loops and self.latches[open_loops[-1]] is block:
                open_loops.pop()
            # Lanes that are on their way out go first, so that a barrier need not wait for them.
            for target in sorted(block.targets[::-1], key=lambda target: target not in waits_ahead):
                if not self.is_back_edge(block, target):
                    unplaced[target] -= 1
                    ready += [target] * (not unplaced[target])
        return order

    def same_lanes(self, block: Block) -> Block | None:
        """An earlier block whose lanes all come to this one, in the same iteration, with no others."""
        if block in self.loops:
            return None
        end, loop = self.position[block], self.innermost.get(block)
        earliest = min((self.position[source] for source in self.before[block]), default=0)
        for start in range(end - 1, -1, -1):
            first = self.order[start]
            if first.wait or not all(target and self.position[target] <= end for target in first.successors):
                return None
            if start <= earliest and self.innermost.get(first) is loop:
                return first
            earliest = min([earliest, *(self.position[source] for source in self.before[first])])
        return None


class Schedule:
    """What follows from the branches on which lanes may disagree."""

    def __init__(self, flow: ControlFlow, divergent: Collection[Block]) -> None:
        self.flow, self.divergent = flow, divergent
        # The blocks at which other lanes may be waiting while this one runs.
        self.pending: dict[Block, set[Block]] = {block: set() for block in flow.order}
        # Blocks that the warp may come to with no lane bound for them.
        self.may_be_empty: set[Block] = set()
        # Blocks that lanes come to at different times, so that their phis differ from lane to lane.
        self.joins: set[Block] = set()
        count = -1
        while count != (count := sum(map(len, self.pending.values())) + len(self.may_be_empty)):
            for block in flow.order:
                if block in self.may_be_empty or block.wait:  # At a wait, its lanes may be parked.
                    self._follow(block, [])
                for targets in self.ways_out(block):
                    self._follow(block, targets)

    def ways_out(self, block: Block) -> list[list[Block | None]]:
        """Each set of successors that the warp may send lanes to at once."""
        return [block.successors] if block in self.divergent else [[target] for target in block.successors]

    def waiting_after(self, block: Block, targets: list[Block | None]) -> list[Block]:
        """In the order of their turns. Lanes that go round a loop again do not wait."""
        forward = {target for target in targets if target and not self.flow.is_back_edge(block, target)}
        return sorted(self.pending[block] | forward, key=self.flow.position.__getitem__)

    def _follow(self, block: Block, targets: list[Block | None]) -> None:
        waiting = self.waiting_after(block, targets)
        self.joins.update(self.pending[block].intersection(targets))
        for target in targets:
            if target and self.flow.is_back_edge(block, target):
                self.pending[target].update(waiting)
                if len(targets) == 1:
                    return
        if waiting:
            self.pending[waiting[0]].update(waiting[1:])
            if targets != waiting[:1]:
                self.may_be_empty.add(waiting[0])

    def blocks_with_every_lane(self, waits_may_split: bool) -> set[Block]:
        """Those that run with all the lanes that the warp started with."""
        thinned = [
            block
            for block in self.flow.order
            if (None in block.successors and (block in self.divergent or self.pending[block]))
            or (block.wait and waits_may_split)
        ]

        def later(block: Block) -> list[Block]:
            return [*block.targets, *self.pending[block]]

        lacking = reach([following for block in thinned for following in later(block)], later)
        return {block for block in self.flow.order if not self.pending[block] and block not in lacking}
