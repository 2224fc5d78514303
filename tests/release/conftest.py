import io
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASE = "576c4c8633c61a772df42fc6c55dee62db81bfdf"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The release's files, from git's history."""
    command = ["git", "archive", "--format=zip", RELEASE]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if done.returncode:
        reason = f"needs git's history back to {RELEASE[:7]}: {done.stderr.decode().strip()}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    folder = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
    return folder
