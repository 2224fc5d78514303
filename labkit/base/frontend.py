"""Where the code is running: in JupyterLab, in a notebook under test, or in a script."""

import enum
import importlib.util
import os
import sys
from typing import Any


class Frontend(enum.Enum):
    LIVE = "a notebook with widgets"
    PLAIN = "a notebook without widgets"
    BATCH = "a notebook that nobody is watching: nbval, nbclient, nbconvert"
    SCRIPT = "no notebook"


def shell() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def current_request() -> dict[str, Any]:
    """The message that asked the kernel to run this cell; empty outside a kernel."""
    kernel = getattr(shell(), "kernel", None)
    return kernel.get_parent() if kernel is not None else {}


def _why_no_widgets() -> str:
    if os.environ.get("LABKIT_WIDGETS") == "0":
        return "LABKIT_WIDGETS is 0"
    if "google.colab" in sys.modules:
        return "this is Colab"
    for name in ("ipywidgets", "anywidget"):
        if importlib.util.find_spec(name) is None:
            return f"{name} is not installed (pip install {name})"
    return ""


def current_frontend() -> Frontend:
    request = current_request()
    if not request:
        return Frontend.SCRIPT
    # A widget's callback has no such field, and only runs when someone is there.
    if not request["content"].get("allow_stdin", True):
        return Frontend.BATCH
    return Frontend.PLAIN if _why_no_widgets() else Frontend.LIVE


def choose_frontend() -> Frontend:
    """`current_frontend`, with a sentence for someone who is watching and gets no widgets."""
    frontend = current_frontend()
    if frontend is Frontend.PLAIN:
        print(f"There are no sliders or buttons because {_why_no_widgets()}; the plot uses its defaults.")
    return frontend
