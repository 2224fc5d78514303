import pytest
import torch

from labkit.lessons import fails
from labkit.lessons.failing import brief, wrapped


def test_the_real_error_is_printed(capsys):
    with fails(RuntimeError, "calling .item()"):
        torch.vmap(lambda label: [1, 2][label])(torch.tensor([0, 1]))
    text = capsys.readouterr().out
    assert text.startswith("RuntimeError: vmap: It looks like") and len(text.splitlines()) <= 5


def test_an_error_that_no_longer_happens_is_reported_and_the_notebook_goes_on(capsys):
    with fails(ValueError):
        pass
    assert capsys.readouterr().out.startswith("No ValueError was raised: the code, or labkit, has changed")


def test_any_other_error_is_raised():
    with (
        pytest.raises(AssertionError, match="says 'this', but got ValueError: that"),
        fails(ValueError, "this"),
    ):
        raise ValueError("that")
    with pytest.raises(KeyError), fails(ValueError):
        raise KeyError


def test_what_differs_between_machines_is_left_out():
    error = OSError(
        '\x1b[1m<f at 0x7f12ab34cd>\n in "/home/a/b.py" or C:\\code\\c.py, a/b, https://x.org/y/z'
    )
    assert brief(error) == 'OSError: <f at 0x...> in "b.py" or c.py, a/b, https://x.org/y/z'
    assert brief(ValueError()) == "ValueError"


def test_a_long_message_is_cut_but_keeps_the_fragment():
    text = brief(ValueError("Some filler. " * 100 + "The point. More."), "point")
    assert text.endswith("filler. [...] The point.") and len(text) < 350


def test_prose_is_wrapped_between_words_and_code_is_not():
    code = "    " + "x + " * 30 + "x"
    *prose, last = wrapped("read-write " * 20 + "\n" + code).splitlines()
    assert last == code and all(len(line) <= 72 and set(line.split()) == {"read-write"} for line in prose)
