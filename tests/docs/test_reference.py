"""The reference names all that the code has, and nothing else."""

import inspect
import re
from pathlib import Path

import pytest

import ensue
from ensue import settings
from ensue.cli.table import COMMANDS
from ensue.graph import arguments, options, order
from ensue.reasons import MOST_REASONS
from ensue.store.local import ENTRIES_PER_KEY

TEXT = (Path(__file__).parents[2] / "docs/reference.md").read_text()


def table(heading):
    """Return the cells of the rows of the table whose first column has this heading."""
    body = re.search(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", TEXT, re.M)[1]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in body.splitlines()]


def names(heading, pattern=r"`(\w+)"):
    return {name for row in table(heading) for name in re.findall(pattern, row[0])}


def test_names_options_and_commands():
    assert names("Name in `ensue`") == set(ensue.__all__)
    assert names("Argument of `ensue.run`") == set(inspect.signature(ensue.run).parameters)
    assert names("Option") == set(options._PUBLIC)
    assert names("Command", r"`ensue (\w+)") == set(COMMANDS)


def test_settings_and_their_defaults():
    assert names("Setting") == set(settings.Settings._fields)
    for name, default, _ in table("Setting"):
        if re.fullmatch(r"`\w+`", default):
            given = settings.load(None, {f"ENSUE_{name.strip('`').upper()}": default.strip("`")})
            assert given == settings.load(None, {})


@pytest.mark.parametrize("command", "run get debug affected why list log graph report accept verify clean init".split())
def test_flags(command, project):
    offered = set(re.findall(r"(?<![\w-])--[\w-]+", project.ensue(command, "--help").stdout)) - {"--help"}
    listed = {re.search(r"--[\w-]+", flag)[0] for flag, of, _ in table("Flag") if command in of.split(", ")}
    assert listed == offered


def test_limits():
    limits = [row[1] for row in table("What")]
    numbers = f"{order.MAX_TASKS:,}", f"{arguments.MAX_DEPTH} levels", str(ENTRIES_PER_KEY), str(MOST_REASONS)
    assert set(numbers) <= set(limits)
