"""Plots for the lessons. Only `sweep` is public; `figures`, `live` and `viewer` serve the kit itself."""
