"""The page on extending names all of the interface."""

import dataclasses
import re
from pathlib import Path

from ensue import extension

TEXT = (Path(__file__).parents[2] / "docs/extending.md").read_text()


def test_every_name_and_field_is_described():
    traits = [field.name for field in dataclasses.fields(extension.Traits)]
    names = {*extension.__all__, *traits, *extension.Declaration._fields, *extension.Machine._fields}
    assert names - set(re.findall(r"`(\w+)", TEXT)) == set()
