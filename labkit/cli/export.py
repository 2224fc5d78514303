"""`labkit export`: solved notebooks and slides, made from the lessons."""

import argparse
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbformat

from labkit.cli.errors import CommandError
from labkit.cli.kernelspec import KERNEL_NAME, this_interpreter_as_kernel
from labkit.cli.shipped import (
    copy_lessons,
    create,
    differs,
    lessons_folder,
    shipped_files,
    unwritable,
    writable_folder,
)

MANIFEST = ".labkit-export.json"


class Destination:
    """A folder in which a file is replaced only if it is still exactly as an export left it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / MANIFEST
        try:
            self._digests = dict(json.loads(self._manifest.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._digests = {}
        self._current: set[str] = set()

    def is_ours(self, name: Path) -> bool:
        path = self.folder / name
        try:
            return not path.is_symlink() and _digest(path.read_bytes()) == self._digests.get(name.as_posix())
        except OSError:
            return False

    def has_outputs(self, name: Path) -> bool:
        if not self.is_ours(name):
            return False
        return any(cell.get("outputs") for cell in json.loads((self.folder / name).read_bytes())["cells"])

    def keep_outputs(self, name: Path, content: bytes) -> None:
        """Leave an executed notebook, which took minutes to make, in place of `content`."""
        path = self.folder / name
        self._current.add(name.as_posix())
        advice = " The lesson has changed since: --execute renews it." * differs(path, content)
        print(f"Kept  {path}: it has the outputs of an earlier --execute.{advice}")

    def left_over(self) -> list[Path]:
        """The files that an earlier export wrote, and this one has no use for."""
        return [
            path
            for name in self._digests
            if name not in self._current and (path := self.folder / name).exists()
        ]

    def write(self, name: Path, content: bytes) -> None:
        path = self.folder / name
        self._current.add(name.as_posix())
        try:
            if self.is_ours(name):
                path.unlink()
            if not create(path, content):
                print(f"Kept  {path}: it is not as an export left it. Rename it to get a new one.")
                return
            self._digests[name.as_posix()] = _digest(content)
            self._manifest.write_text(json.dumps(self._digests, indent=1))
        except OSError as error:
            raise unwritable(path, error) from None
        print(f"Wrote {path}", flush=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="labkit export",
        description="Write DIR/solved (the lessons with their solutions) and DIR/slides. "
        "A file that you made or edited is never replaced.",
    )
    parser.add_argument("folder", metavar="DIR", nargs="?", default="export", help="default: ./export")
    parser.add_argument(
        "--execute", action="store_true", help="run the solved notebooks, so they have outputs (minutes)"
    )
    options = parser.parse_args(argv)

    from labkit.cli.slides import SUFFIX, slides_html
    from labkit.lessons import solved

    destination = Destination(writable_folder(options.folder))
    for name, content in shipped_files().items():
        if name.suffix == ".ipynb":
            lesson = lessons_folder() / name
            destination.write("slides" / name.with_suffix(SUFFIX), slides_html(lesson).encode())
            notebook = solved(lesson)
            if options.execute:
                _execute(notebook, name)
            content = (nbformat.writes(notebook) + "\n").encode()
            if not options.execute and destination.has_outputs("solved" / name):
                destination.keep_outputs("solved" / name, content)
                continue
        destination.write("solved" / name, content)
    for path in destination.left_over():
        print(f"Old   {path}: it is from an earlier release, and no longer part of the course.")
    return 0


def _execute(notebook: nbformat.NotebookNode, name: Path) -> None:
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    print(f"Running {name}", flush=True)
    # A scratch copy, so that whatever a lesson saves lands on nobody's files.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, this_interpreter_as_kernel():
        copy_lessons(Path(scratch))
        resources = {"metadata": {"path": scratch}}
        try:
            NotebookClient(
                notebook, kernel_name=KERNEL_NAME, resources=resources, record_timing=False
            ).execute()
        except (CellExecutionError, DeadKernelError) as error:
            plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
            raise CommandError(f"{name} failed. `labkit doctor` checks the installation.\n{plain}") from None
