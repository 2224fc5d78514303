"""The lessons that come with the kit, and copying them without touching a learner's work."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from labkit import __version__
from labkit.cli.errors import CommandError

PACKAGE = Path(__file__).resolve().parents[1]
# Says which release a folder's lessons came from.
RELEASE_FILE = ".labkit-release"


def lessons_folder() -> Path:
    """Inside the package for a wheel, and beside it for a checkout or an editable install."""
    in_checkout = (PACKAGE.parent / "kernels" / "labkit_kernels").is_dir()
    folder = (PACKAGE.parent if in_checkout else PACKAGE) / "notebooks"
    if not any(folder.glob("*.ipynb")):
        raise CommandError(f"there are no lessons in {folder}. Install vmap-labkit again.")
    return folder


def shipped_files() -> dict[Path, bytes]:
    """The notebooks and whatever they refer to, by relative path, in the lessons' order."""
    folder = lessons_folder()
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        name: (folder / name).read_bytes()
        for name in names
        if not any(part.startswith((".", "__")) for part in name.parts)
    }


def writable_folder(name: str) -> Path:
    """The folder `name`, made if need be."""
    folder = Path(name).expanduser().absolute()
    try:
        if folder.exists() and not folder.is_dir():
            raise CommandError(f"DIR must be a folder, but {folder} is a file. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder.resolve()
    except OSError as error:
        raise unwritable(folder, error) from None


def unwritable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot write to {path}: {error.strerror or error}. Name another folder as DIR.")


def create(path: Path, content: bytes) -> bool:
    """Write a new file. False if anything, even a dangling link, already has its name."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.is_symlink() or path.exists():
                return False
            file = path.open("xb")
        except FileExistsError:
            return False
        try:
            with file:
                file.write(content)
        except BaseException:
            path.unlink()  # Half a lesson would pass for the learner's own next time.
            raise
    except OSError as error:
        raise unwritable(path, error) from None
    return True


class CopiedLessons(NamedTuple):
    new: list[Path]
    different: list[Path]


def holds_another_release(folder: Path) -> bool:
    try:
        return (folder / RELEASE_FILE).read_bytes().strip() != __version__.encode()
    except OSError:
        shipped = shipped_files().items()
        return any((folder / name).is_file() and differs(folder / name, each) for name, each in shipped)


def copy_lessons(folder: Path) -> CopiedLessons:
    copies = CopiedLessons([], [])
    for name, content in shipped_files().items():
        if create(folder / name, content):
            copies.new.append(name)
        elif differs(folder / name, content):
            copies.different.append(name)
    create(folder / RELEASE_FILE, f"{__version__}\n".encode())
    return copies


def differs(path: Path, shipped: bytes) -> bool:
    """Running a notebook changes its file, so only the text of its cells counts."""

    def text(notebook: bytes) -> list[str]:
        return ["".join(cell["source"]) for cell in json.loads(notebook)["cells"]]

    try:
        theirs = path.read_bytes()
        return text(theirs) != text(shipped) if path.suffix == ".ipynb" else theirs != shipped
    except (OSError, ValueError, KeyError, TypeError):
        return True
