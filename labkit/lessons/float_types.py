"""The floating types that a device function computes in, line by line, found with no NVIDIA compiler."""

import io
import re
from typing import Any

import numba

_COMPUTED = re.compile(r"= (?:\S+ [-+*/%]+ \S+|inplace_binop.*|call .*?) +:: (?:.* -> )?(float\d\d)$")


def float_types(function: Any, signature: str) -> list[tuple[str, list[str]]]:
    """Each source line, with the types of its sums, products and calls. A bare constant computes nothing."""
    listing = io.StringIO()
    # numba's CPU target promotes types as its CUDA target does.
    numba.njit(signature)(getattr(function, "py_func", function)).inspect_types(file=listing)
    lines, types = [], []
    for line in listing.getvalue().splitlines()[2:-1]:  # Less the heading and the closing rule.
        if line.lstrip().startswith("#"):
            types += _COMPUTED.findall(line)
        elif line.strip("= "):
            lines.append((line, types))
            types = []
    return lines
