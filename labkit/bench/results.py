"""The saved form of a benchmark run. docs/measuring.md describes it."""

import contextlib
import datetime
import json
import math
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

# A run, or a part of one, as JSON holds it.
JsonObject = dict[str, Any]

FORMAT, VERSION = "labkit-bench", 1
MAX_FILE_BYTES = 2**22

_PACKAGES = ("vmap-labkit", "torch", "numba", "numba-cuda", "numpy", "jax")


def new_run(label: str, hardware: JsonObject) -> JsonObject:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format": FORMAT,
        "version": VERSION,
        "label": label,
        "date": datetime.date.today().isoformat(),
        "hardware": hardware | {"system": f"{platform.system()} {platform.machine()}"},
        "versions": versions,
        "contests": [],
    }


def save_run(run: JsonObject, path: Path) -> None:
    """Replace the file in one step, so that it is whole however the process ends."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(run, indent=1), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _is_complete(contest: JsonObject) -> bool:
    return (
        all(isinstance(contest[key], str) for key in ("group", "name", "unit"))
        and _is_positive(contest["items"])
        and bool(contest["variants"])
        and all(isinstance(v["name"], str) and _is_positive(v["seconds"]) for v in contest["variants"])
    )


def load_run(path: str | Path) -> JsonObject:
    path = Path(path).expanduser()
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, but a saved run has at most {MAX_FILE_BYTES:,}.")
    try:
        # From bytes, json also reads the byte-order marks and UTF-16 that Windows tools write.
        run = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Use a file from `labkit bench --output`.") from None
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise ValueError(f"{path} is not a saved run. Use a file from `labkit bench --output`.")
    if isinstance(run.get("version"), int) and run["version"] > VERSION:
        raise ValueError(f"{path} has format version {run.get('version')!r}, not {VERSION}. Upgrade labkit.")
    try:
        complete = (
            run["version"] == VERSION
            and isinstance(run["label"], str)
            and all(map(_is_complete, run["contests"]))
        )
    except (KeyError, TypeError):
        complete = False
    if not complete:
        raise ValueError(
            f"{path} is damaged: it lacks its version or label, or a name, count or time in a contest."
        )
    return run
