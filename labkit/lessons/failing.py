"""Showing a real error in a lesson without stopping the notebook."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

BRIEF_CHARACTERS = 300
COLUMNS = 72  # Of printed text, in a window 1024 pixels wide.
_ANSI_CODE = re.compile(r"\x1b\[[0-9;]*m")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{9,}")
_FOLDERS = re.compile(r"""(?<![^\s"'(])(?:[A-Za-z]:)?(?:[/\\][^\s/\\"']+)+[/\\](?=\w)""")


def wrapped(text: str) -> str:
    """Long lines broken between words, since JupyterLab breaks them anywhere. Quoted code is left alone."""
    wrapper = textwrap.TextWrapper(COLUMNS, break_on_hyphens=False, break_long_words=False)
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in text.splitlines())


def _one_line(text: str) -> str:
    return " ".join(_ANSI_CODE.sub("", text).split())


def brief(error: BaseException, fragment: str = "") -> str:
    """The error's type, its first sentences and the one with `fragment`, less addresses and folders."""
    sentences = re.split(r"(?<=[.?!]) ", _FOLDERS.sub("", _ADDRESS.sub("0x...", _one_line(str(error)))))
    count = 1
    while count < len(sentences) and len(" ".join(sentences[: count + 1])) <= BRIEF_CHARACTERS:
        count += 1
    kept = [textwrap.shorten(" ".join(sentences[:count]), 2 * BRIEF_CHARACTERS, placeholder=" [...]")]
    if count < len(sentences):
        kept.append("[...]")
        if fragment not in kept[0]:
            kept += [sentence for sentence in sentences[count:] if fragment in sentence][:1]
    return f"{type(error).__name__}: {' '.join(kept)}".removesuffix(": ")


@contextmanager
def fails(expected: type[Exception], fragment: str = "") -> Iterator[None]:
    """Run a block that must raise `expected` with `fragment` in its message, and print that error.

    Any other error is raised. If there is none it says so and goes on, so an old notebook outlives a limit.
    """
    fragment = _one_line(fragment)
    try:
        yield
    except expected as error:
        if fragment not in _one_line(str(error)):
            raise AssertionError(
                f"Expected an error that says {fragment!r}, but got {brief(error)}"
            ) from error
        print(wrapped(brief(error, fragment)))
    else:
        reason = "the code, or labkit, has changed since this text was written"
        print(wrapped(f"No {expected.__name__} was raised: {reason}."))
