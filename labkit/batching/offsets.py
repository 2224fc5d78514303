"""Moved to labkit.base.offsets."""

from labkit.base.offsets import require_offsets, require_offsets_form

__all__ = ["require_offsets", "require_offsets_form"]
