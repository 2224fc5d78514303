import pytest

from labkit.lessons import checks


@pytest.fixture
def pictures(monkeypatch):
    """The figures that checks would show in a notebook."""
    shown = []

    def show(figure, description):
        if description == checks.PICTURE:
            figure.draw_without_rendering()
            shown.append(figure)

    monkeypatch.setattr(checks, "shell", lambda: True)
    monkeypatch.setattr(checks.figures, "show", show)
    return shown
