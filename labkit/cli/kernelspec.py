"""The Jupyter kernel that lessons run in."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from labkit.cli.limits import thread_settings

KERNEL_NAME = "python3"


@contextmanager
def this_interpreter_as_kernel() -> Iterator[None]:
    """Inside the block, "python3" means this interpreter, even if the user has registered another."""
    from ipykernel.kernelspec import write_kernel_spec

    with tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True) as folder:
        write_kernel_spec(Path(folder, "kernels", KERNEL_NAME))
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")]))
        with patch.dict(os.environ, JUPYTER_PATH=search_path, **thread_settings()):
            yield
