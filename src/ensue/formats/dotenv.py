"""Reads the variables of a `.env` file, as far as shells and the dotenv libraries agree on its form."""

import re

_ASSIGNMENT = r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(\S+))"""


def parse(text: str) -> dict[str, str]:
    return {name: "".join(values) for name, *values in re.findall(_ASSIGNMENT, text)}
