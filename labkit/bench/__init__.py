"""`labkit bench`: each op beside what one would otherwise use. Only the command is public."""

from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    from labkit.bench.command import run

    return run(argv)
