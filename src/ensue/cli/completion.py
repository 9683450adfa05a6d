"""Completion in bash, zsh and fish. Their scripts only hand over the line, and this works out the candidates."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shlex
from argparse import SUPPRESS, ArgumentParser
from importlib import import_module

from ensue import paths
from ensue.cli.flags import flags_of
from ensue.cli.table import COMMANDS
from ensue.errors import EnsueError
from ensue.plan.stored import PLANS, Plan
from ensue.project.history import History

SCRIPTS = {
    "bash": """\
_ensue() {
  local candidate
  COMPREPLY=()
  while IFS= read -r candidate; do COMPREPLY+=("$candidate"); done \\
    < <(ensue completion bash --line="${COMP_LINE:0:COMP_POINT}" --word="$2" 2>/dev/null)
  if [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY == *= ]]; then compopt -o nospace 2>/dev/null; fi
  return 0
}
complete -o default -F _ensue ensue
""",
    "zsh": """\
_ensue() {
  local -a found
  found=(${(f)"$(ensue completion zsh --line="${words[1,CURRENT-1]} ${(q)${(Q)PREFIX}}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -- ${found:#*=}
    compadd -S '' -- ${(M)found:#*=}
  else
    _files
  fi
}
compdef _ensue ensue
""",
    "fish": """\
function __ensue_complete
  set -l line (commandline -cp | string collect)
  set -l found (ensue completion fish --line="$line" 2>/dev/null)
  if set -q found[1]
    printf '%s\\n' $found
  else
    __fish_complete_path (commandline -ct)
  end
end
complete -c ensue -f -a '(__ensue_complete)'
""",
}


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        "ensue completion",
        description="Print a shell's completion script.",
        epilog='For bash or zsh: eval "$(ensue completion SHELL)". For fish: ensue completion fish | source',
    )
    parser.add_argument("shell", choices=SCRIPTS)
    parser.add_argument("--line", help=SUPPRESS)  # up to the cursor
    parser.add_argument("--word", default="", help=SUPPRESS)  # the end of it, which bash replaces
    given = parser.parse_args(argv)
    if given.line is None:
        print(SCRIPTS[given.shell], end="")
        return 0
    (_, *before, word), quote = _split(given.line)
    found = [one for one in dict.fromkeys(_candidates(before, word)) if one.startswith(word) and one.isprintable()]
    if given.shell == "bash":
        # It breaks words at "=" and ":" too, and puts what it is given on the line as it is.
        kept = len(word) - len(_split(f"_ {quote}{given.word}")[0][-1])
        found = [_quoted(one[kept:], quote) for one in found]
    print("".join(one + "\n" for one in found), end="")
    return 0


def _split(line: str) -> tuple[list[str], str]:
    """Return the words of an unfinished line, the last of which may be empty, and the quote that is still open."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *before, last = shlex.split(f"{line}_{quote}")
            return [*(before or ["ensue"]), last[:-1]], quote
    return ["ensue", ""], ""


def _quoted(text: str, quote: str) -> str:
    if quote == "'":
        return text.replace("'", "'\\''")
    if quote:
        return re.sub(r'(["$`\\])', r"\\\1", text).replace("!", '"\\!"')
    return re.sub(r"([^\w./,=:@%+-])", r"\\\1", text)


def _candidates(before: list[str], word: str) -> list[str]:
    if not before:
        return [*COMMANDS, "--help", "--version"] if word[:1] == "-" else list(COMMANDS)
    command, *rest = before
    if command not in COMMANDS:
        return []
    if COMMANDS[command].on_project:
        return _for_a_project(command, rest[-1] if rest else "", word)
    about = _help(command)
    verbs = re.search(r"^  \{([\w,-]+)\}", about, re.M)
    verb = next((one for one in rest if verbs and one in verbs[1].split(",")), None)
    if verb:
        about = _help(command, verb)
    if word[:1] == "-":
        flags = " ".join(re.findall(r"^  (-.*?)(?:  |$)", about, re.M))
        return re.findall(r"(?<!\S)--?\w[\w-]*", flags)
    if rest and rest[-1][:1] == "-":
        if value := re.search(rf"(?:^  |, ){re.escape(rest[-1])} (?:\{{(.*?)\}}|[A-Z])", about, re.M):
            return value[1].split(",") if value[1] else []
    return verbs[1].split(",") if verbs and not verb else []


def _for_a_project(command: str, previous: str, word: str) -> list[str]:
    flags = flags_of(command)
    if word.startswith("-"):
        return ["-h", "--help", *(spelling for flag in flags for spelling in flag.spellings)]
    for flag in flags:
        if flag.value and previous in flag.spellings:
            return list(flag.choices)
    return _tasks(word)


def _help(command: str, *verb: str) -> str:
    """Ask a command that has verbs of its own, so that no second list of flags can fall behind."""
    module, function = COMMANDS[command].module, COMMANDS[command].function
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        getattr(import_module(f"ensue.cli.{module}"), function)([*verb, "--help"])
    return text.getvalue().partition("\n\n")[2]  # without the usage


def _tasks(start: str) -> list[str]:
    """Return the names and parameters of the newest plan. Pressing Tab must not import the build file."""
    if (root := paths.find_top(os.getcwd())) is None:
        return []
    os.chdir(root)
    with contextlib.suppress(OSError, EnsueError):
        for entry in sorted(os.scandir(PLANS), key=lambda entry: -entry.stat().st_mtime_ns):
            plan = Plan.read(entry.path)
            if plan and not plan.goal:  # One with a goal is a script's.
                names = [name for name in plan.tasks if name not in plan.hidden]
                return [*names, *plan.stand_ins, *_added(start, plan.tasks), *(name + "=" for name in plan.params)]
    return []


def _added(start: str, planned: dict[str, int]) -> list[str]:
    history = History()
    others = [name for name in history.recorded if name.startswith(start) and name not in planned]
    return [name for name in others if name.partition("[")[0] != "gather" and history.last_parent(name)]
