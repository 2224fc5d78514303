"""Programs and files made with the release still work."""

import ast
import inspect
import runpy
from pathlib import Path

import pytest

import labkit
from tests.lessons.without_jupyter import run_cells
from tests.test_docs import examples

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    *(
        f"docs/{page}.md"
        for page in (
            "batching",
            "checking",
            "custom-ops",
            "derivatives",
            "emulating",
            "inspecting",
            "launching",
            "measuring",
            "ops",
            "volumes",
            "writing-lessons",
        )
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_run(page, released):
    old = examples(released("0.2") / page)
    if (ROOT / page).exists() and old == examples(ROOT / page):
        pytest.skip("its examples are today's, which test_docs runs")
    run_cells(old, "released_examples")


def test_no_page_with_examples_is_left_out(released):
    folder = released("0.2")
    assert {p.relative_to(folder).as_posix() for p in folder.rglob("*.md") if examples(p)} == set(PAGES)


def released_arguments(released):
    """The arguments of each function that `labkit` or `labkit.ops` exported."""
    homes = {}
    for path in sorted((released / "labkit").rglob("*.py")):
        if "lessons" not in path.parts and "cli" not in path.parts and "bench" not in path.parts:
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.FunctionDef):
                    homes[node.name] = node.args
    exported = runpy.run_path(str(released / "labkit/__init__.py"))["_HOMES"]
    yield from ((getattr(labkit, name), homes[name]) for name in exported)
    ops = ast.parse((released / "labkit/ops/__init__.py").read_bytes()).body[-1].value
    yield from ((getattr(labkit.ops, name), homes[name]) for name in ast.literal_eval(ops))


@pytest.mark.slow
def test_every_released_argument_keeps_its_name_and_place(released):
    for function, old in released_arguments(released("0.2")):
        signature = inspect.signature(function)
        positional = [argument.arg for argument in old.posonlyargs + old.args]
        assert list(signature.parameters)[: len(positional)] == positional, function
        signature.bind(*positional, **{argument.arg: None for argument in old.kwonlyargs})
        signature.bind(
            *positional[: len(positional) - len(old.defaults)],
            **{
                argument.arg: None
                for argument, default in zip(old.kwonlyargs, old.kw_defaults, strict=True)
                if default is None
            },
        )
