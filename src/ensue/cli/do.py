"""`ensue do`: one command as a task. A call with nothing to do ends here, without importing the engine."""

from __future__ import annotations

import os
import stat
import sys

from ensue import paths
from ensue.certificate.check import Check, identity, read_head
from ensue.cli.replay import Replay
from ensue.errors import Mistake
from ensue.fingerprint.digest import of_data

_USAGE = """\
usage: ensue do [--why] [--] COMMAND [WORD…]

Run one command as a task, from the current folder. The next call restores its files and repeats what it printed,
unless something that it read has changed.

  --why  run nothing; say why the command last ran, and whether it would run now"""


def main(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    asks_why = words[:1] == ["--why"]
    if asks_why:
        words = words[1:]
    if words[:1] == ["--"]:
        words = words[1:]
    elif words and words[0].startswith("-"):
        raise Mistake(f"do has no flag {words[0]}; put -- before a command whose name starts with a dash")
    if not words:
        raise Mistake("name the command to run, as in `ensue do npm run build`")
    stdin = _input_file()
    if stdin is None and not asks_why:
        return _run_plainly(words)
    stdin = stdin or ""
    digest = of_data((words, stdin))[:24]
    replay = Replay(f"{os.path.basename(words[0])} ({digest[:12]})", f"{paths.DO}/{digest}.stdout")
    if asks_why:
        from ensue.cli.do_task import explain

        return explain(words, stdin, replay)
    call = identity(("do", words, stdin))
    head = read_head(call)
    if head and Check(head).idle:
        replay.show_new()
        return 0
    from ensue.cli.do_task import perform

    return perform(words, stdin, replay, call)


def _input_file() -> str | None:
    """Return the file that is standard input, nothing for a terminal or /dev/null, and None if it cannot count."""
    given = os.fstat(sys.stdin.fileno())
    if sys.stdin.isatty() or os.path.samestat(given, os.stat(os.devnull)):
        return ""
    if not stat.S_ISREG(given.st_mode) or os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR):
        return None
    path = os.path.realpath(f"/proc/self/fd/{sys.stdin.fileno()}")
    if not os.path.exists(path) or not os.path.samestat(given, os.stat(path)):  # It has been removed.
        return None
    return paths.normal(path, os.getcwd())


def _run_plainly(words: list[str]) -> int:
    """A pipe may never end, and its bytes may be meant for a later reader, so it is not read ahead to be hashed."""
    import signal

    if sys.stderr.isatty():
        print("ensue: standard input is not a file, so this result is not stored", file=sys.stderr, flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        print(f"ensue: {words[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
