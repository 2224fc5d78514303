import linecache

import pytest
import torch

from labkit.base.explaining import explain, is_users_file, quote_caller, quote_line
from labkit.base.machine import _number


def error_of(source, filename="/tmp/ipykernel_12/345.py", **names):
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    with pytest.raises(Exception) as caught:
        exec(compile(source, filename, "exec"), {"torch": torch, **names})
    return caught.value


@pytest.mark.parametrize("filename", ["/tmp/ipykernel_12/345.py", "<ipython-input-3-dd45f70d1f7e>"])
def test_the_reason_leads_and_the_line_is_numbered_within_the_cell(filename):
    error = error_of("x = 1\n\ndef f():\n    return xx\n\nf()\n", filename)
    assert explain(error) == ("NameError: name 'xx' is not defined\nIn f, line 4 of its cell:\n    return xx")


def test_a_script_is_named_without_its_folder():
    assert explain(error_of("1 / 0\n", "/home/someone/model.py")).endswith("Line 1 of model.py:\n    1 / 0")


def test_lines_of_the_kit_and_of_libraries_are_passed_over():
    assert explain(error_of("number(None)\n", number=_number)).endswith("1 of the cell:\n    number(None)")
    text = explain(error_of("torch.nn.Linear(2, 3)(torch.ones(5))\n"))
    assert "shapes cannot be multiplied" in text and text.endswith("torch.nn.Linear(2, 3)(torch.ones(5))")
    assert is_users_file(_number.__code__.co_filename.replace("/labkit/base/", "/labkit_course/"))


def test_a_long_message_is_whole_but_has_no_colours_or_addresses():
    words = "Another sentence. " * 200
    assert explain(ValueError(f"\x1b[1m<f at 0x7fc776995f80>\x1b[0m\n\n{words}The cause.")) == (
        f"ValueError: <f at 0x...>\n{words}The cause."
    )


def test_causes_and_notes_follow_and_the_line_is_the_innermost():
    error = error_of("try:\n    {}['k']\nexcept KeyError as e:\n    raise ValueError('No table.') from e\n")
    error.add_note("Input: x.")
    assert explain(error).splitlines() == [
        "ValueError: No table.",
        "Caused by KeyError: 'k'",
        "Line 2 of the cell:",
        "    {}['k']",
        "Input: x.",
    ]


def test_a_message_that_quotes_a_line_gets_no_second_one():
    message = f"It does not compile.\n{quote_line(__file__, 1, 'kernel')}"
    assert explain(error_of("raise TypeError(message)\n", message=message)) == f"TypeError: {message}"


def test_the_running_line_can_be_quoted():
    quoted = quote_caller()
    assert quoted.endswith("of test_explaining.py:\n    quoted = quote_caller()")
