"""Modules that have moved, under the names by which the first release's notebooks import them."""
