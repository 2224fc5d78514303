"""The drawing code of the lessons, one module each."""
