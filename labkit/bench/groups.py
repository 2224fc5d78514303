"""The benchmark's groups, gathered from the modules named `*_contests` in this folder.

Each declares `GROUPS`, from a group's name to the functions that yield its contests. It may also declare
`NEEDED_BYTES`, the free memory that a group needs at full size, and `GPU_ONLY`, the groups that a CPU runs
only when they are named. Several modules may add to one group.
"""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from labkit.bench.contest import Contest, Setup


@dataclass
class Group:
    contests: list[Callable[[Setup], Iterator[Contest]]] = field(default_factory=list)
    needed_bytes: float = 0
    gpu_only: bool = False


def _gather() -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for path in sorted(Path(__file__).parent.glob("*_contests.py")):
        module = importlib.import_module(f"labkit.bench.{path.stem}")
        for name, contests in module.GROUPS.items():
            group = groups.setdefault(name, Group())
            group.contests += contests
            group.needed_bytes = max(group.needed_bytes, getattr(module, "NEEDED_BYTES", {}).get(name, 0))
            group.gpu_only |= name in getattr(module, "GPU_ONLY", ())
    return groups


# "startup" has no contests: it times a second process.
GROUPS = _gather() | {"startup": Group()}
