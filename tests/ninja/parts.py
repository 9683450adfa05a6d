"""Ninja itself, and our modules put together in the same way, so that the two can be compared."""

import functools
import os
import re
import subprocess

import pytest

from ensue.ninja import VERSION, clean, options, parser, targets, tools
from ensue.ninja.errors import NinjaExit, diagnostic

ENV = {name: text for name, text in os.environ.items() if name not in ("MAKEFLAGS", "NINJA_STATUS", "CLICOLOR_FORCE")}


@functools.cache
def program(name, version=""):
    """Return the first program on PATH whose `--version` has this text, or skip the test."""
    for folder in os.get_exec_path():
        path = os.path.join(folder, name)
        if os.access(path, os.X_OK):
            said = subprocess.run([path, "--version"], capture_output=True, text=True)
            if said.returncode == 0 and version in said.stdout:
                return path
    pytest.skip(f"{name} {version} is not on PATH")


def write(path, text):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def load(text):
    write("build.ninja", text)
    return parser.load("build.ninja", pytest.fail)


def real(*words, version=VERSION):
    """Return Ninja's exit status, standard output and standard error."""
    done = subprocess.run(["ninja", *words], executable=program("ninja", version), env=ENV, capture_output=True)
    return done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr)


def ours(*words):
    """Return the same for a tool. `clean` only says what it would remove, and a build only looks for mistakes."""
    stdout, stderr = [], []

    def warn(message):
        stderr.append(diagnostic("warning", message))

    try:
        chosen = options.parse(list(words), warn)
        manifest = parser.load(chosen.build_file, warn, chosen.phony_cycle_is_error)
        if chosen.tool is None:
            targets.needed_edges(manifest, targets.resolve(manifest, chosen.targets))
        elif chosen.tool == "clean":
            stdout.extend(clean.carry_out(clean.select(manifest, chosen.tool_arguments), os.path.exists, True))
        else:
            stdout.extend(tools.run(chosen.tool, manifest, chosen.tool_arguments, warn))
    except NinjaExit as end:
        return end.status, "".join(stdout) + end.stdout, "".join(stderr) + end.stderr
    return 0, "".join(stdout), "".join(stderr)


def assert_same(*words):
    """Compare the two, apart from the addresses that name the nodes of a graph. Return what they gave."""
    theirs, mine = _numbered(real(*words)), _numbered(ours(*words))
    assert mine == theirs, words
    return mine


def _numbered(result):
    numbers = {}
    stdout = re.sub(r'"0x[0-9a-f]+"', lambda found: str(numbers.setdefault(found[0], len(numbers))), result[1])
    return result[0], stdout, result[2]
