"""Python functions from generated source. Tracebacks, `inspect` and the derivatives find that source too."""

import ast
import hashlib
import linecache
from typing import Any


def function_from_source(source: str, namespace: dict[str, object]) -> Any:
    """Define the function that `source` ends with, in `namespace`. What comes before it is for the reader."""
    definition = ast.parse(source).body[-1]
    assert isinstance(definition, ast.FunctionDef)
    filename = f"<labkit {definition.name} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    defined: dict[str, Any] = {}
    exec(compile(ast.Module([definition], []), filename, "exec"), namespace, defined)
    return defined[definition.name]
