"""Why a kernel does not compile, in a few lines."""

import re
from collections.abc import Sequence
from typing import Any

from numba import typeof, types
from numba.core.errors import TypingError
from numba.extending import intrinsic

_CLUTTER = [
    r"\x1b\[[0-9;]*m",
    r"(?s)There are \d+ candidate implementations:.*?(?=\nDuring: )",
    r"(?s)During: resolving callee type: type\(CPUDispatcher.*",
    r"(?m)^(Failed in nopython mode pipeline|During: |\s*<source elided>).*$",
]


@intrinsic
def expect_none(typing_context: Any, result: Any) -> Any:
    if result != types.none:
        raise TypingError("A kernel cannot return a value. Store it in an output array.")
    return types.none(result), lambda context, builder, signature, args: context.get_dummy_value()


def explain(kernel_name: str, parameters: Sequence[str], args: Sequence[Any], error: Exception) -> str:
    """numba's complaint, without its list of candidates and the layers that the driver adds."""
    text = str(error)
    # The kit's own stand-ins for `cuda` functions say what is wrong, deep inside that list.
    if own := re.search(r"TypingError: (?:\x1b\[[0-9;]*m)*((?:cuda\.|A kernel )[^\x1b\n]*)", text):
        text = own[1]
    elif "NRT" in text:
        text = "A kernel cannot allocate or use whole-array expressions. Use scalars or cuda.local.array."
    else:
        advice = "\nAn index must be an integer: put int() around it." * ("array index type float" in text)
        for pattern in _CLUTTER:
            text = re.sub(pattern, "", text)
        text = "\n".join(line for line in text.splitlines() if line.strip()) + advice
    given = ", ".join(
        f"{name}: {kind.ndim}-D {kind.dtype}" if isinstance(kind, types.Array) else f"{name}: {kind}"
        for name, kind in zip(parameters, map(typeof, args), strict=False)
    )
    return f"kernel {kernel_name}({given}) does not compile.\n{text}"
