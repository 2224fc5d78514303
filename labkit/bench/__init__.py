"""`labkit bench`: each op beside what one would otherwise use. Only the command is public."""

from labkit.bench.results import load_run

__all__ = ["load_run"]
