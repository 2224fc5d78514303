import threading

import pytest

from labkit.base.frontend import Frontend
from labkit.runtime import notices


@pytest.mark.parametrize(
    ("frontend", "patience", "stream"),
    [
        (Frontend.SCRIPT, 0, "err"),
        (Frontend.LIVE, 0, "out"),
        (Frontend.BATCH, 0, None),
        (Frontend.SCRIPT, 60, None),
    ],
)
def test_a_long_compile_says_so(monkeypatch, capsys, frontend, patience, stream):
    monkeypatch.setattr(notices, "current_frontend", lambda: frontend)
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", patience)
    before = set(threading.enumerate())
    with notices.compiling_notice("lookup"):
        for timer in set(threading.enumerate()) - before:
            timer.join(0 if patience else None)
    said = {name for name, text in capsys.readouterr()._asdict().items() if "compiling lookup" in text}
    assert said == {stream} - {None} and set(threading.enumerate()) <= before
