"""The compilation database that editors read, from the commands that call a C or C++ compiler."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator

from ensue.cli.command_text import filled
from ensue.engine.secrets import Secrets, masked
from ensue.plan.graph import Graph
from ensue.plan.task import Task

_COMPILER = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|icx|icpx|emcc|em\+\+)(-[\d.]+)?")
_LAUNCHERS = ("ccache", "sccache", "distcc")
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu", ".m", ".mm", ".S")
_OPERATORS = "();<>|&\n"


def database(tasks: Iterable[Task], graph: Graph) -> str:
    entries = []
    for task in tasks:
        # A task of Ninja's only hands its edge's command to a shell.
        text = task.spec.traits.details if task.spec.options.lenient else filled(task, graph)
        text = masked(os.path.expandvars(text), Secrets(graph).of(task))
        directory = os.path.abspath(task.spec.options.cwd)
        for words in _simple_commands(text):
            if words[0] == "cd" and len(words) == 2:
                directory = os.path.normpath(os.path.join(directory, words[1]))
            if os.path.basename(words[0]) in _LAUNCHERS:
                words = words[1:]
            if words and _COMPILER.fullmatch(os.path.basename(words[0])):
                sources = [word for word in words[1:] if word.endswith(_SOURCES) and not word.startswith("-")]
                entries += [{"directory": directory, "file": source, "arguments": words} for source in sources]
    return json.dumps(entries, indent=2)


def _simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words between a script's operators. Text that only a shell could split gives none."""
    lexer = shlex.shlex(text.replace("\\\n", ""), posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        return
    words: list[str] = []
    for token in [*tokens, ";"]:
        if not token or token.strip(_OPERATORS):
            words.append(token)
            continue
        if token[0] in "<>" and words and words[-1].isdecimal():  # The 2 of `2> errors` is no argument.
            words.pop()
        if words:
            yield words
        words = []
