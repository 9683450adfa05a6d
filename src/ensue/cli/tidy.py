"""The commands that set a project up and clear it away: init and clean."""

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


def init(argv: list[str]) -> int:
    ArgumentParser("ensue init", description="Write a starter build file in this folder.").parse_args(argv)
    try:
        with open(paths.BUILD_FILE, "x") as file:
            file.write(STARTER)
    except FileExistsError:
        raise Mistake(f"{paths.BUILD_FILE} is already here; edit it, or move it away first") from None
    print(f"wrote {paths.BUILD_FILE}; now try `ensue run`")
    return 0


def clean(argv: list[str]) -> int:
    from ensue.cli import project
    from ensue.cli.ask import Quiet
    from ensue.engine.clean import clean as remove

    parser = project.parser("clean")
    parser.add_argument("--orphans", action="store_true", help="only the outputs of tasks that no longer exist")
    given = parser.parse_intermixed_args(argv)
    request = project.request_of(given.words, project.enter(), mode="dry", keep_going=True)
    if given.orphans and request.targets:
        raise Mistake("--orphans takes no targets: it is for tasks that no longer exist")
    with Quiet() as display, project.session_for(request, display) as session:
        count = remove(session.open(), given.orphans)
        display.line(f"removed {count:,} file{'s' * (count != 1)}")
    return 0
