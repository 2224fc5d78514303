"""Moved to labkit.base.frontend."""

from labkit.base.frontend import Frontend, current_frontend

__all__ = ["Frontend", "current_frontend"]
