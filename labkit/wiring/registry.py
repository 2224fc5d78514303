"""Every op that this process has defined, and finding the one that a saved program means."""

import ast
import itertools
import sys
import threading
from typing import Any

from labkit.wiring import library
from labkit.wiring.definition import Definition
from labkit.wiring.function import apply
from labkit.wiring.specialising import specialised
from labkit.wiring.starts import with_starts

_lock = threading.Lock()
# Never emptied: a graph that Dynamo made holds only the key.
OPS: dict[str, Any] = {}


def register(op: Any) -> str:
    """The op's key. Ops of one name and module share an entry in the dispatcher, and differ in their keys."""
    with _lock:
        # Dynamo uses it as an attribute's name, which cannot have a dot.
        keys = (f"{op.__module__.replace('.', '/')}:{op.name}#{serial}" for serial in itertools.count())
        OPS[key := next(key for key in keys if key not in OPS)] = op
    add_entry(op.__module__, op.name)
    return key


def add_entry(module: str, name: str) -> None:
    """Let graphs and profiles show this name."""
    with _lock:
        library.register(module, name, _find, apply)


def version_of(key: str) -> str:
    """It changes whenever a value that the op names does."""
    if key not in OPS:
        raise AttributeError(key)
    return OPS[key].definition().key


def _find(key: str) -> Definition:
    """For a key from another process: the op with the same code, or else the one that now has its name."""
    own_key, kernel, others, *forms = key.split()
    title = own_key.partition("#")[0]
    module, name = title.replace("/", ".").split(":")
    namesakes = [op for each, op in OPS.items() if each.partition("#")[0] == title]
    same_kernel = [op for op in namesakes if op.definition().reading.fingerprint == kernel]
    same = [op for op in same_kernel if op.definition().key.split()[2] == others]
    named: list[Any] = [op for op in namesakes if op is getattr(sys.modules.get(module), name, None)]
    found = sorted(same, key=lambda op: op.key != own_key) or named or same_kernel * (len(namesakes) == 1)
    if not found and module.startswith("labkit."):
        found = [OPS[own_key]] if own_key in OPS else []  # The library defines its ops in a fixed order.
    if not found:
        raise RuntimeError(
            f"This program needs the op {name} of module {module}. Import {module}, and define the op at its "
            "top level, or as it was defined when the program was saved."
        )
    definition = found[0].definition()
    for kind, _, detail in (form.partition("=") for form in forms):
        if kind == "ragged":
            raise RuntimeError(
                f"This program holds op {name} for one ragged batch's lengths. Save a state_dict."
            )
        if kind not in ("inputs", "starts"):
            raise RuntimeError(f"This program holds a derivative of op {name}. Save the forward pass alone.")
        value = ast.literal_eval(detail)
        definition = specialised(definition, value) if kind == "inputs" else with_starts(definition, *value)
    return definition
