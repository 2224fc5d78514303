"""`check`: an audit of any tensor function, with a cause for each fault."""

from labkit.checking.audit import check
from labkit.checking.report import Finding, Report

__all__ = ["Finding", "Report", "check"]
