"""`ensue init`: writes a starter build file."""

from __future__ import annotations

from argparse import ArgumentParser

from ensue import paths
from ensue.errors import Mistake

STARTER = """\
from pathlib import Path

from ensue import glob, out, param, sh, task

# A command. Whatever it reads counts as an input, named here or not.
joined = sh("cat {sources} > {text}", sources=glob("*.py"), text=out("build/all.txt"))


# A function. Calling it declares a task, which receives the command's output.
@task
def longest(text: Path, count: int) -> list[str]:
    return sorted(text.read_text().splitlines(), key=len, reverse=True)[:count]


# Try: ensue get longest count=1
longest(joined, param("count", 3))
"""


def main(argv: list[str]) -> int:
    ArgumentParser("ensue init", description="Write a starter build file in this folder.").parse_args(argv)
    try:
        with open(paths.BUILD_FILE, "x") as file:
            file.write(STARTER)
    except FileExistsError:
        raise Mistake(f"{paths.BUILD_FILE} is already here; edit it, or move it away first") from None
    print(f"wrote {paths.BUILD_FILE}; now try `ensue run`")
    return 0
