"""The compiler's types for a function's variables, for those who transform kernels."""

from collections import defaultdict
from collections.abc import Sequence
from types import FunctionType

import numba
import numpy as np
from numba import types

from labkit.base.numba_internals import compiler as internals
from labkit.runtime.cpu.complaints import Complaint
from labkit.runtime.cpu.inference import Typing


def variable_dtypes(
    function: FunctionType, arguments: Sequence[tuple[np.dtype, int | None]]
) -> dict[str, np.dtype]:
    """The dtype of each variable that holds a number. An argument is a dtype and a rank, None for a number.

    If the function has no typing, this raises SyntaxError with the reason and the line.
    """
    given = []
    for dtype, ndim in arguments:
        element = types.float16 if dtype == np.float16 else numba.from_dtype(dtype)
        given.append(element if ndim is None else types.Array(element, ndim, "C"))
    with internals.compiling():
        internals.cpu_typing_context().refresh()
        try:
            typemap = Typing().typed(function, function, tuple(given)).typemap
        except Complaint as complaint:
            site, code = complaint.site, function.__code__
            line = site.line if site and site.filename == code.co_filename else code.co_firstlineno
            raise SyntaxError(complaint.reason, (code.co_filename, line, None, None)) from None
    versions = defaultdict(list)
    for name, kind in typemap.items():
        versions[name.partition(".")[0]].append(types.unliteral(kind))  # SSA calls them v, v.1, v.2.
    return {
        name: np.result_type(*map(str, kinds))
        for name, kinds in versions.items()
        if all(isinstance(kind, types.Number | types.Boolean) for kind in kinds)
    }
