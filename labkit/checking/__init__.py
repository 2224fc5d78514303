"""`check`: an audit of any tensor function, with a cause for each fault."""

from labkit.checking.audit import check
from labkit.checking.counterexample import Counterexample
from labkit.checking.report import Finding, Report
from labkit.checking.shrinking import smallest

__all__ = ["Counterexample", "Finding", "Report", "check", "smallest"]
