"""`check`: an audit of any tensor function, with a cause for each fault."""

from .audit import check
from .report import Finding, Report

__all__ = ["Finding", "Report", "check"]
