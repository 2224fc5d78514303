"""The answers that prove each exercise's check, in a module for each notebook."""

from importlib import import_module
from pathlib import Path

ANSWERS = {
    name: answers
    for path in sorted(Path(__file__).parent.glob("[lp]*.py"))
    for name, answers in import_module(f"{__name__}.{path.stem}").ANSWERS.items()
}


def answers_to(task, kind):
    """Those of one kind, `Right` or `Wrong`, from here and from the task itself."""
    return [
        each for each in (*ANSWERS.get(task.name, ()), *task.right, *task.wrong) if isinstance(each, kind)
    ]
