"""`labkit bench`: each op beside what one would otherwise use. Only the command is public."""

from collections.abc import Sequence

from labkit.bench.results import load_run

__all__ = ["load_run", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    from labkit.bench.command import run

    return run(argv)
