"""Each program in edits.txt lists edits, as `>>> old => new => what must change`."""

from pathlib import Path

import numpy  # noqa: F401  These are imported once, not in each fork.
import pandas  # noqa: F401
import pytest
from pydantic import BaseModel  # noqa: F401

from .code_program import changed, code_of

PROGRAMS = dict(part.split("\n", 1) for part in Path(__file__).with_name("edits.txt").read_text().split("=== ")[1:])


@pytest.mark.parametrize("title", PROGRAMS)
def test_edits(title, tmp_path):
    text, *edits = PROGRAMS[title].split("\n>>> ")
    before = code_of(tmp_path / "first", text)
    assert changed(before, code_of(tmp_path / "another checkout", text)) == []

    wrong = {}
    for number, edit in enumerate(edits):
        old, new, expected = edit.strip().replace("\\n", "\n").split(" => ")
        assert old in text
        found = changed(before, code_of(tmp_path / str(number), text.replace(old, new, 1)))
        if not {"nothing": not found, "something": found}.get(expected, found == [expected]):
            wrong[edit] = found
    assert not wrong, "\n".join(f"{edit.strip()}: {found}" for edit, found in wrong.items())
