"""`labkit start`: put the lessons in a folder and open them in JupyterLab."""

import argparse
import contextlib
import os
import sqlite3
from collections.abc import Collection, Sequence
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary

from labkit import __version__
from labkit.cli.errors import CommandError
from labkit.cli.kernelspec import this_interpreter_as_kernel
from labkit.cli.shipped import copy_lessons, create, holds_another_release, lessons_folder, writable_folder

_FOLDER_OPTIONS = ("notebook-dir", "notebook_dir", "root_dir")
UPGRADE_NOTE_NAME = "00_READ_ME_these_lessons_are_older.md"
UPGRADE_NOTE = """# These lessons are from an earlier release

The current course is in the folder `lessons-VERSION` beside this file. If there are several, take the highest
version. `labkit start` opens it.

The notebooks here are as you left them. To run one, see what has changed in
`{changelog}`.
"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="labkit start",
        usage="labkit start [DIR] [--copy-only] [JupyterLab options]",
        description="Put the lessons in DIR (default: ./lessons) and open JupyterLab there. A file that is "
        "already in DIR is never changed. Other options, such as --no-browser and --port=8890, go to "
        "JupyterLab.",
        allow_abbrev=False,
    )
    parser.add_argument("--copy-only", action="store_true", help="copy the lessons and stop")
    own, others = parser.parse_known_args(argv)

    from jupyterlab.labapp import LabApp

    flags = {name for key in LabApp.flags for name in ([key] if isinstance(key, str) else key)}
    name, options = split_arguments(others, flags)
    folder = writable_folder(name)
    current = _copy_and_report(folder)
    if not own.copy_only:
        with this_interpreter_as_kernel():
            LabApp.launch_instance(lab_arguments(folder, current, options))
    return 0


def split_arguments(arguments: Sequence[str], flags: Collection[str]) -> tuple[str, list[str]]:
    """DIR, wherever it stands, and JupyterLab's options. `flags` are the options that take no value."""
    folders: list[str] = []
    options: list[str] = []
    awaiting_value = False
    for argument in arguments:
        is_option = argument.startswith("-")
        if is_option and _option_name(argument) in _FOLDER_OPTIONS:
            raise CommandError(f"{argument} would hide the lessons. Name the folder as DIR: labkit start DIR")
        (options if is_option or awaiting_value else folders).append(argument)
        awaiting_value = is_option and "=" not in argument and argument.lstrip("-") not in flags
    if len(folders) > 1:
        raise CommandError(f"DIR must be one folder, but got {folders}. Quote a name that has spaces.")
    return folders[0] if folders else "lessons", options


def _option_name(option: str) -> str:
    return option.partition("=")[0].lstrip("-").rpartition(".")[2]


def lab_arguments(folder: Path, current: Path, options: Sequence[str]) -> list[str]:
    given = {_option_name(option).replace("-", "_") for option in options if option.startswith("-")}
    arguments = [f"--ServerApp.root_dir={folder}"]
    if "default_url" not in given:
        first = current.relative_to(folder) / min(lessons_folder().glob("*.ipynb")).name
        arguments.append(f"--LabApp.default_url=/lab/tree/{first.as_posix()}")
    # Containers and cloud machines often have no other user. The server still wants its token.
    if "allow_root" not in given and hasattr(os, "geteuid") and os.geteuid() == 0:
        print("You are root, so JupyterLab gets --allow-root.", flush=True)
        arguments.append("--allow-root")
    return [*arguments, *options]


def _copy_and_report(folder: Path) -> Path:
    """Returns the folder of the current lessons. Each release has its own, for its links' sake."""
    if holds_another_release(folder):
        changelog = lessons_folder().with_name("CHANGELOG.md")
        print(f"{folder} has notebooks from another release. They are untouched.", flush=True)
        print(f"To run one, see what has changed in {changelog}.", flush=True)
        create(folder / UPGRADE_NOTE_NAME, UPGRADE_NOTE.format(changelog=changelog).encode())
        folder /= f"lessons-{__version__}"
    copies = copy_lessons(folder)
    _trust([folder / name for name in copies.new if name.suffix == ".ipynb"])
    print(f"The current lessons are in {folder} ({len(copies.new)} new).", flush=True)
    for name in copies.different:
        print(f"Kept your {name}, which differs from the shipped one.", flush=True)
    if copies.different:
        print("For a fresh copy, rename yours and run this again, or name another folder.", flush=True)
    return folder


def _trust(notebooks: Sequence[Path]) -> None:
    """Sign the fresh copies, because JupyterLab strips the styling from unsigned HTML output."""
    # Unsigned lessons still open with their pictures, so a read-only home is no reason to stop.
    with contextlib.suppress(OSError, sqlite3.Error):
        notary = NotebookNotary()
        with contextlib.closing(notary.store):
            for path in notebooks:
                notary.sign(nbformat.read(path, as_version=4))
