"""Python functions from generated source. Tracebacks, `inspect` and the derivatives find that source too."""

import hashlib
import linecache
from types import FunctionType


def function_from_source(name: str, source: str, namespace: dict[str, object]) -> FunctionType:
    """Run `source` in `namespace`, and return the function that it defines under `name`."""
    filename = f"<labkit {name} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
    function = namespace.pop(name)
    assert isinstance(function, FunctionType)
    return function
