import functools
import io
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

COMMITS = {
    "0.1": "576c4c8633c61a772df42fc6c55dee62db81bfdf",
    "0.2": "3f23e8d45185d4dc88831e5ec6e14ed1b44937ea",
}


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """`released("0.1")` is a folder of that release's files, from git's history."""

    @functools.cache
    def folder_of(version):
        command = ["git", "archive", "--format=zip", COMMITS[version]]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
        if done.returncode:
            reason = f"needs git's history back to {version}: {done.stderr.decode().strip()}"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        folder = tmp_path_factory.mktemp("released")
        zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
        return folder

    return folder_of
