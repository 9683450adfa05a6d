"""Ninja's command line."""

from __future__ import annotations

import os

from ensue.ninja import VERSION
from ensue.ninja.errors import NinjaError, NinjaExit
from ensue.ninja.flags import BadFlag, FlagReader
from ensue.ninja.text import did_you_mean, leading_integer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TOOLS = {
    "browse": "not available; see 'ensue report'",
    "clean": "remove the files that were built",
    "commands": "print the commands that the targets need",
    "inputs": "print the files that the targets need",
    "multi-inputs": "print the files that each target needs, target by target",
    "deps": "print the dependencies that were found while building",
    "missingdeps": "find edges that read a generated file without depending on it",
    "graph": "print the graph for Graphviz",
    "query": "print what a path is made from and used for",
    "targets": "list the targets, by depth or by rule",
    "compdb": "print a JSON compilation database",
    "compdb-targets": "print a JSON compilation database for the targets",
    "recompact": "tidy the records of earlier builds",
    "restat": "accept the outputs as they are now",
    "rules": "list the rules",
    "cleandead": "remove built files that the build file no longer names",
}

_USAGE = """\
usage: ninja [options] [targets...]

Without targets, it builds those of the 'default' statements, or else all.

options:
  --version      print the version of Ninja that this stands in for ("{version}")
  -v, --verbose  print each command in full
  --quiet        print what commands print, but no progress
  --cluster ADDRESS  run the commands there, as 'ensue run' would

  -C DIR   go to DIR first
  -f FILE  read this build file [default=build.ninja]

  -j N     run up to N commands at once; 0 is no limit [default={jobs} on this system]
  -k N     stop after N commands have failed; 0 is never [default=1]
  -l N     start no further command while the load average is above N
  -n       run nothing, and go on as if each command had succeeded

  -d MODE  turn on a debugging mode; '-d list' lists them
  -t TOOL  run a tool, which gets all the words that follow; '-t list' lists them
  -w FLAG  choose between a warning and an error; '-w list' lists them
"""
_DEBUG_MODES = """\
debugging modes:
  stats        print counts and times at the end
  explain      say why each command runs
  keepdepfile  keep depfiles after reading them
  keeprsp      keep response files after a success
give -d once for each mode
"""
_WARNING_FLAGS = """\
warning flags:
  phonycycle={err,warn}  a phony edge has its own output as an input
"""
_LONG_FLAGS = {"help": "h", "version": "version", "verbose": "v", "quiet": "quiet", "cluster": "cluster:"}


class Options:
    """What the command line asks for."""

    def __init__(self) -> None:
        self.directory: str | None = None
        self.build_file = "build.ninja"
        self.targets: list[str] = []
        self.tool: str | None = None  # one of TOOLS
        self.tool_arguments: list[str] = []
        self.jobs: int | None = None  # 0 is no limit. Ninja joins a jobserver only if this is None.
        self.most_failures = 1  # 0 is no limit.
        self.most_load: float | None = None
        self.cluster = ""
        self.dry_run = False
        self.verbose = False
        self.quiet = False  # At most one of `verbose` and `quiet` is set.
        self.explain = False
        self.stats = False
        self.keep_depfiles = False
        self.keep_rspfiles = False
        self.phony_cycle_is_error = False


def default_jobs() -> int:
    """Return the number of commands that Ninja runs at once on this machine, if nothing says otherwise."""
    cores = len(os.sched_getaffinity(0))
    return cores + 1 if cores <= 2 else cores + 2


def parse(words: list[str], warn: Callable[[str], None]) -> Options:
    """Read the words after the program's name. Raises NinjaExit for a mistake, and for help, lists and the version."""
    options = Options()
    reader = FlagReader(words, "C:d:f:hj:k:l:nt:vw:", _LONG_FLAGS)
    try:
        for flag, value in reader:
            if flag == "t":
                options.tool = _choose_tool(value)
                options.tool_arguments = list(reader.unread)
                return options
            _apply(options, flag, value, warn)
    except BadFlag as error:
        raise NinjaExit(1, stderr=f"ninja: {error}\n{_usage()}") from None
    options.targets = reader.operands
    return options


def _usage() -> str:
    return _USAGE.format(version=VERSION, jobs=default_jobs())


def _apply(options: Options, flag: str, value: str, warn: Callable[[str], None]) -> None:
    if flag == "C":
        options.directory = value
    elif flag == "f":
        options.build_file = value
    elif flag == "j":
        options.jobs = _whole_number(value)
        if options.jobs is None or options.jobs < 0:
            raise NinjaError("invalid -j parameter", fatal=True)
    elif flag == "k":
        failures = _whole_number(value)
        if failures is None:
            raise NinjaError("-k parameter not numeric; did you mean -k 0?", fatal=True)
        options.most_failures = max(failures, 0)
    elif flag == "l":
        load = _leading_float(value)
        options.most_load = load if load > 0 else None
    elif flag == "cluster:":
        options.cluster = value
    elif flag == "n":
        options.dry_run = True
    elif flag in ("v", "quiet"):
        options.verbose = flag == "v"
        options.quiet = flag == "quiet"
    elif flag == "d":
        _apply_debug_mode(options, value)
    elif flag == "w":
        _apply_warning_flag(options, value, warn)
    elif flag == "version":
        raise NinjaExit(0, stdout=VERSION + "\n")
    else:
        raise NinjaExit(1, stderr=_usage())


def _whole_number(text: str) -> int | None:
    """Read a number as Ninja does, for which an empty word is 0."""
    digits = text.lstrip()
    if digits.startswith(("+", "-")):
        digits = digits[1:]
    if text and not (digits.isascii() and digits.isdigit()):
        return None
    return leading_integer(text)


def _leading_float(text: str) -> float:
    """Read the number that the text starts with. Ninja ignores what follows it."""
    for end in range(len(text), 0, -1):
        try:
            return float(text[:end])
        except ValueError:
            continue
    raise NinjaError("-l parameter not numeric: did you mean -l 0.0?", fatal=True)


def _choose_tool(name: str) -> str:
    if name == "list":
        lines = [f"{tool:>11}  {purpose}\n" for tool, purpose in TOOLS.items()]
        raise NinjaExit(0, stdout="ninja subtools:\n" + "".join(lines))
    if name not in TOOLS:
        raise NinjaError(f"unknown tool '{name}'{did_you_mean(name, TOOLS)}", fatal=True)
    return name


def _apply_debug_mode(options: Options, mode: str) -> None:
    if mode == "list":
        raise NinjaExit(1, stdout=_DEBUG_MODES)
    if mode == "stats":
        options.stats = True
    elif mode == "explain":
        options.explain = True
    elif mode == "keepdepfile":
        options.keep_depfiles = True
    elif mode == "keeprsp":
        options.keep_rspfiles = True
    elif mode != "nostatcache":  # That one has an effect only on Windows.
        known = ("stats", "explain", "keepdepfile", "keeprsp", "nostatcache")
        raise NinjaError(f"unknown debug setting '{mode}'{did_you_mean(mode, known)}")


def _apply_warning_flag(options: Options, flag: str, warn: Callable[[str], None]) -> None:
    known = ("phonycycle=err", "phonycycle=warn")
    if flag == "list":
        raise NinjaExit(1, stdout=_WARNING_FLAGS)
    if flag in known:
        options.phony_cycle_is_error = flag == "phonycycle=err"
    elif flag in ("dupbuild=err", "dupbuild=warn", "depfilemulti=err", "depfilemulti=warn"):
        warn(f"deprecated warning '{flag.partition('=')[0]}'")
    else:
        raise NinjaError(f"unknown warning flag '{flag}'{did_you_mean(flag, known)}")
