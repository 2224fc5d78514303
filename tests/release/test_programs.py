"""Programs and files made with the release still work."""

import ast
import inspect
import runpy

import pytest

import labkit
from tests.test_docs import examples

PAGES = [
    "README.md",
    *(
        f"docs/{page}.md"
        for page in ("batching", "checking", "inspecting", "launching", "measuring", "ops", "writing-lessons")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_run(page, released, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "examples.py").write_text("\n".join(examples(released / page)), "utf-8")
    runpy.run_path(str(script))


def test_no_page_with_examples_is_left_out(released):
    assert {p.relative_to(released).as_posix() for p in released.rglob("*.md") if examples(p)} == set(PAGES)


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
    for function, old in released_arguments(released):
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
