"""The stepper: `position` moves through a trace, `replay` has its arrays, `page` and `widget` show it."""
