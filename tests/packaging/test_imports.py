"""Imports run one way, and the light parts of the kit stay light."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import labkit

ROOT = Path(__file__).parents[2]
# A package may import from those before it.
ORDER = [
    *("base", "kernel", "runtime", "derivatives", "wiring", "ops", "batching"),
    *("inspecting", "checking", "measuring", "workloads", "bench", "widgets", "lessons", "cli"),
]
# Collections of separate modules. The other packages say in __init__.py what may be used from outside.
IMPORTED_BY_MODULE = {"base", "workloads"}
DRAWING = {"matplotlib", "ipywidgets", "IPython"}


def module_name(path):
    root = ROOT / "kernels" if path.is_relative_to(ROOT / "kernels") else ROOT
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def imported_by(path):
    """Each dotted name imported anywhere in a file, inside functions too."""
    package, names = ".".join(path.parent.relative_to(ROOT).parts), []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


def imports(folder):
    return [(path.relative_to(ROOT), name) for path in folder.rglob("*.py") for name in imported_by(path)]


def test_every_package_has_a_layer():
    assert {path.parent.name for path in (ROOT / "labkit").glob("*/__init__.py")} == set(ORDER)


def taken_from_other_packages(package):
    for file, name in imports(ROOT / "labkit" / package):
        if name[0] == "labkit" and len(name) > 1 and name[1] not in ("__version__", package):
            yield file, labkit._HOMES.get(name[1], name[1]).partition(".")[0], name[2:]


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_one_way(package):
    taken = taken_from_other_packages(package)
    assert [(file, home) for file, home, _ in taken if ORDER.index(home) > ORDER.index(package)] == []


def test_no_files_import_each_other_in_a_ring():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = [path for folder in (ROOT / "labkit", ROOT / "kernels") for path in folder.rglob("*.py")]
    graph = {module_name(path): set() for path in paths}
    for path in paths:
        for name in imported_by(path):
            prefixes = (".".join(name[:length]) for length in range(len(name), 1, -1))
            graph[module_name(path)].update([next((each for each in prefixes if each in graph), "")])
    graphlib.TopologicalSorter(graph).prepare()  # It raises with the ring.


def test_private_numba_names_are_in_one_place():
    private = re.compile(
        r"numba\.(core|np|cpython|experimental|cuda\.(args|cudadrv|dispatcher|np|simulator|typing))\b"
    )
    found = [
        (file, ".".join(name))
        for folder in (ROOT / "labkit", ROOT / "kernels")
        for file, name in imports(folder)
        if private.match(".".join(name)) and file.parent.name != "numba_internals"
    ]
    assert found == []


@pytest.mark.slow
@pytest.mark.parametrize("package", ORDER)
def test_no_package_imports_anothers_internals(package):
    def is_exported(home, path):
        if any(part.startswith("_") for part in path):
            return False
        return home in IMPORTED_BY_MODULE or not path or path[0] in import_module(f"labkit.{home}").__all__

    assert [found for found in taken_from_other_packages(package) if not is_exported(*found[1:])] == []


@pytest.mark.parametrize("package", ORDER[: ORDER.index("inspecting")])
def test_the_lower_packages_draw_nothing(package):
    assert [found for found in imports(ROOT / "labkit" / package) if found[1][0] in DRAWING] == []


def test_kernels_are_plain_numba():
    used = {name[0] for _, name in imports(ROOT / "kernels" / "labkit_kernels")}
    assert used - sys.stdlib_module_names <= {"labkit_kernels", "numba", "llvmlite", "numpy"}


def test_run_py_needs_only_the_standard_library():
    tree = ast.parse((ROOT / "run.py").read_bytes())
    used = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    used |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert used <= sys.stdlib_module_names


def test_the_commands_start_without_torch_or_numba():
    script = (
        # jsonschema would spend seconds on building a parser with this optional package.
        "import sys; sys.modules['rfc3987_syntax'] = None\n"
        "from labkit.cli import doctor, export, limits, start; limits.thread_settings(); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert "labkit.cli.probing" in loaded and not loaded & {"torch", "numba", "jupyterlab"}
