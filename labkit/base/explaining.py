"""An error as its reader needs it: the whole reason, then their own line, and none of the kit's."""

import linecache
import re
import site
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import labkit_kernels

_LIBRARIES = tuple(
    str(Path(folder) / "_")[:-1]  # With the final separator, so that labkit_course/ is not taken for labkit/.
    for folder in (
        str(Path(__file__).parents[1]),
        *labkit_kernels.__path__,
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *(folder for folder in site.getsitepackages() if folder.endswith("-packages")),
    )
)
_GENERATED = ("<labkit", "<eval_with_key")
_CELL = re.compile(r"<.*>$|.*[/\\](ipykernel|xpython)_\d+[/\\]")
_QUOTED_LINE = re.compile(r"^(In \S+, line|Line) \d+ of .*:\n    ", re.MULTILINE)
_CLUTTER = re.compile(
    r"\x1b\[[0-9;]*m"  # Colours.
    r"|^(Exception raised from |frame #\d+: |Set TORCHDYNAMO_VERBOSE=1|<omitting python frames>).*\n?"
    r"|^ *(Developer debug context:|For more details about this graph break).*\n?"
    r"|^from user code:\n(.+\n?)*",  # torch.compile's own traceback, which runs through the kit.
    re.MULTILINE,
)
_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{9,}")


def explain(error: BaseException) -> str:
    """The error's type and whole message, the user's line that led to it, its causes and its notes.

    The text is plain, may have several lines, and is the same on every run. Escape it for HTML.

    >>> from labkit.base.explaining import explain
    >>> explain(ValueError("offsets must end at 6."))
    'ValueError: offsets must end at 6.'
    """
    chain = list(_causes(error))
    reasons = [_reason(error)]
    for cause in chain[1:]:
        if _message(cause) not in "\n".join(reasons):
            reasons.append(f"Caused by {_reason(cause)}")
    # A kernel has no Python frame, so its errors bring their own line.
    if not _QUOTED_LINE.search("\n".join(reasons)):
        frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
        reasons.append(_innermost_users_line(frames))
    return "\n".join(filter(None, [*reasons, *getattr(error, "__notes__", [])]))


def quote_line(filename: str, line: int, function: str = "") -> str:
    """Where a line is, and under that its source, for the end of an error's message.

    In a notebook it reads "In lookup, line 5 of its cell:", and elsewhere "In lookup, line 5 of model.py:".
    """
    source = linecache.getline(filename, line).strip() or "(its source is not available)"
    named = function and function != "<module>"
    where = file_label(filename) or f"{'its' if named else 'the'} cell"
    return f"{f'In {function}, line' if named else 'Line'} {line} of {where}:\n    {source}"


def file_label(filename: str) -> str:
    """A file's name without its folder, or "" for a notebook's cell, whose name differs in each process."""
    return "" if _CELL.match(filename) else Path(filename).name


def quote_caller() -> str:
    """`quote_line` for the user's line that is running now, or "" if there is none."""
    return _innermost_users_line(traceback.extract_stack())


def is_users_file(filename: str) -> bool:
    """Whether code is the user's own: not the kit's, Python's, an installed package's or generated."""
    return not filename.startswith(_LIBRARIES + _GENERATED)


def _innermost_users_line(frames: list[traceback.FrameSummary]) -> str:
    for frame in reversed(frames):
        if frame.line and frame.lineno and is_users_file(frame.filename):
            return quote_line(frame.filename, frame.lineno, frame.name)
    return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then those that it was raised `from`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _message(error: BaseException) -> str:
    text = _ADDRESS.sub("0x...", _CLUTTER.sub("", str(error)))
    return "\n".join(line.rstrip() for line in text.strip().splitlines() if line.strip())


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}".removesuffix(": ")
