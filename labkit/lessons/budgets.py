"""What a right answer may cost. Every figure is counted, so a budget means the same on any machine."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from labkit.lessons.task import WrongAnswer


class Limit(NamedTuple):
    """At most `most` of `what`, which `count` finds in a trace or in a record of torch's work."""

    what: str
    most: int
    count: Callable[[Any], int]


def reads_each(most: int) -> Limit:
    return Limit("global reads by the busiest thread", most, lambda trace: trace.counts(kind="load").most)


def reads(most: int) -> Limit:
    return Limit("global reads in all", most, lambda trace: trace.counts(kind="load").total)


def writes_each(most: int) -> Limit:
    def count(trace: Any) -> int:
        return int((trace.counts(kind="store").per_thread + trace.counts(kind="atomic").per_thread).max())

    return Limit("global writes by the busiest thread", most, count)


def elements_each(most: int) -> Limit:
    def count(trace: Any) -> int:
        writes = (a for a in trace.accesses if a.kind != "load" and a.array not in trace.shared)
        threads = [thread for thread, _, _ in {(a.thread, a.array, a.element) for a in writes}]
        return max(Counter(threads).values(), default=0)

    return Limit("elements written by one thread", most, count)


def atomics(most: int, memory: str = "global") -> Limit:
    return Limit(f"{memory} atomics", most, lambda trace: trace.counts(kind="atomic", memory=memory).total)


def shared_reads_each(most: int) -> Limit:
    what = "shared reads by the busiest thread"
    return Limit(what, most, lambda trace: trace.counts(kind="load", memory="shared").most)


def shared_arrays(most: int) -> Limit:
    return Limit("shared arrays", most, lambda trace: len(trace.shared))


def barriers(most: int) -> Limit:
    return Limit("barriers", most, lambda trace: trace.barriers)


def sectors(most: int, kind: str) -> Limit:
    what = {"load": "sectors read", "store": "sectors written"}[kind]
    return Limit(what, most, lambda trace: trace.sectors.total(kind=kind).sectors)


def bank_conflicts(most: int) -> Limit:
    return Limit("bank conflicts", most, lambda trace: trace.banks.total().conflicts)


def operations(most: int) -> Limit:
    return Limit("torch operations", most, lambda work: sum(not step.is_launch for step in work.steps))


def launches(most: int) -> Limit:
    return Limit("launches", most, lambda work: sum(step.is_launch for step in work.steps))


def peak_bytes(most: int) -> Limit:
    return Limit("bytes held at once", most, lambda work: max(work.held))


def allocated_bytes(most: int) -> Limit:
    return Limit("bytes allocated in all", most, lambda work: sum(max(size, 0) for size in work.allocations))


def require_within(budget: Sequence[Limit], record: Any) -> None:
    """Print the cost beside the budget, and complain of whatever is over it."""
    if not budget:
        return
    costs = [(limit, limit.count(record)) for limit in budget]
    print(f"{'':36}{'yours':>11}{'budget':>11}")
    for limit, cost in costs:
        print(f"{limit.what:36}{cost:>11,}{limit.most:>11,}{'  over' * (cost > limit.most)}")
    if over := [f"{limit.what}: {cost:,}" for limit, cost in costs if cost > limit.most]:
        raise WrongAnswer(f"The values are right, but over budget ({'; '.join(over)}).")
