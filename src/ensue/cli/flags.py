"""The one table of the flags of the commands that work on a project, and the two ways of reading a call by it.

`argparse` takes longer to import than the commonest calls take to answer, so those are read without it.
"""

from __future__ import annotations

import os

from ensue import paths
from ensue.certificate import check

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser
    from typing import Any

_RUNNING = ("run", "get", "accept", "verify")
_PLANNING = (*_RUNNING, "debug", "why", "list", "affected", "graph", "clean")


class Flag:
    def __init__(
        self,
        spellings: str,
        commands: tuple[str, ...],
        about: str,
        value: str = "",
        choices: tuple[str, ...] = (),
        is_plain: bool = False,
    ) -> None:
        """`value` names what follows the flag. A *plain* flag changes how a run is done, and never what it leaves."""
        self.spellings, self.commands, self.about = spellings.split(), commands, about
        self.value, self.choices, self.is_plain = value, choices, is_plain
        self.name = self.spellings[-1][2:].replace("-", "_")


FLAGS = (
    Flag("-j --jobs", _RUNNING, "cores to use (default: all)", "N", is_plain=True),
    Flag("-k --keep-going", _RUNNING, "after a failure, go on with what does not need it", is_plain=True),
    Flag("--cluster", _RUNNING, "run tasks on this Dask scheduler, or on slurm", "ADDRESS"),
    Flag("-n --dry-run", ("run",), "say what would run, and change nothing"),
    Flag("--check", ("run",), "as --dry-run, but exit with 1 if a task is due"),
    Flag("-v --verbose", _RUNNING, "show each command as it starts", is_plain=True),
    Flag("--params", _PLANNING, "read parameters from a TOML, JSON or YAML file", "FILE"),
    Flag("--force", ("run",), "execute the targets, and replace their cache entries"),
    Flag("--resume", ("run",), "let folders with resume=True go on even after an edit"),
    Flag("--watch", ("run",), "run again whenever an input changes"),
    Flag("--json", ("run",), "print an account of the run", is_plain=True),
    Flag("--trace-file", ("run",), "write a timeline for Perfetto", "FILE"),
    Flag("--pdb", ("debug",), "if the function raises, open the debugger there"),
    Flag("--profile", ("debug",), "write a profile of the function, for pstats", "FILE"),
    Flag("-f --follow", ("log",), "go on printing while the task runs"),
    Flag("--format", ("graph",), "default mermaid", "FORMAT", choices=("mermaid", "dot", "compile-commands")),
    Flag("-o --output", ("report",), "default .ensue/report.html", "FILE"),
    Flag("--run", ("get",), "give the result of this past run, and run nothing", "RUN"),
    Flag("-o --output", ("get",), "with --run: write that run's files into this folder", "DIR"),
    Flag("--json", ("runs", "history"), "print JSON"),
    Flag("--csv", ("history",), "print CSV"),
    Flag("--sort", ("history",), "sort by this column", "COLUMN"),
    Flag("--reverse", ("history",), "reverse the order"),
    Flag("--columns", ("history",), "show only these, with commas between them", "COLUMNS"),
    Flag("--orphans", ("clean",), "only the outputs of tasks that no longer exist"),
    Flag("--trash", ("clean",), "only empty the trash"),
)


class Call:
    """A command that works on a project, with its words and flags."""

    def __init__(self, command: str, words: list[str], flags: dict[str, Any], is_plain: bool = False) -> None:
        self.command, self.words, self.flags = command, words, flags
        self.passed_on: list[str] = []  # The words after `--`.
        self.is_plain = is_plain  # A certificate can answer for it.

    @property
    def asks_about_the_past(self) -> bool:
        return self.command in ("runs", "history", "diff", "origin", "pin", "unpin") or "run" in self.flags

    def identity(self, here: str) -> bytes:
        """Return what names this call's certificate. The current folder must be the root, and `here` the caller's."""
        root = os.getcwd()
        matters = here != root and (self.words or paths.find_root(here) != root)
        return check.identity((self.command, self.words, here if matters else ""))


def flags_of(command: str) -> list[Flag]:
    return [flag for flag in FLAGS if command in flag.commands]


def read_plain(argv: list[str]) -> Call | None:
    """Read a `run` or `get` that has only plain flags. Returns None for any other call."""
    if not argv or argv[0] not in ("run", "get"):
        return None
    known = {spelling: flag for flag in flags_of(argv[0]) if flag.is_plain for spelling in flag.spellings}
    words: list[str] = []
    flags: dict[str, Any] = {}
    rest = iter(argv[1:])
    for word in rest:
        if not word.startswith("-"):
            words.append(word)
            continue
        spelling, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        flag = known.get(spelling)
        if flag is None or (value and not flag.value):
            return None
        flags[flag.name] = (value or next(rest, "")) if flag.value else True
    return Call(argv[0], words, flags, is_plain=True) if flags.get("jobs", "0").isdecimal() else None


def parser_for(command: str, about: str) -> ArgumentParser:
    from argparse import ArgumentParser

    parser = ArgumentParser(f"ensue {command}", description=about.capitalize() + ".", allow_abbrev=False)
    explanation = "TARGET: a name, a pattern or an output path; or a parameter"
    parser.add_argument("words", nargs="*", metavar="TARGET | name=value", help=explanation)
    for flag in flags_of(command):
        if flag.choices:
            parser.add_argument(*flag.spellings, choices=flag.choices, help=flag.about)
        elif flag.value:
            parser.add_argument(*flag.spellings, metavar=flag.value, help=flag.about)
        else:
            parser.add_argument(*flag.spellings, action="store_true", help=flag.about)
    return parser


def read(argv: list[str], about: str) -> Call:
    """Read any call. Like `argparse`, this raises SystemExit for `--help` and for a wrong flag."""
    if "--" in argv and argv[0] in ("run", "get", "debug"):
        end = argv.index("--")
        before = read(argv[:end], about)
        if before.words:  # Without a target before it, `--` only ends the flags.
            before.passed_on, before.is_plain = argv[end + 1 :], False
            return before
    if call := read_plain(argv):
        return call
    given = vars(parser_for(argv[0], about).parse_intermixed_args(argv[1:]))
    return Call(argv[0], given.pop("words"), {name: value for name, value in given.items() if value})
