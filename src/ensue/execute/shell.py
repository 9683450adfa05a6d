"""Fills in a command's text, so that each value stays one piece of text wherever it stands."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ensue.errors import EnsueError

_HOLE = re.compile(r"(?<!\$)\{(@?)([^\W\d]\w*)\}")
_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_SAFE = re.compile(r"[\w@%+=:,./-]+", re.ASCII).fullmatch
_HEREDOC = re.compile(r"""<<-?[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
_CASE = re.compile(r"(?<![^\s;&|(])(?:case\s[^\n;]+?\sin(?=\s)|esac\b)")
_BARE = ("", "(", "((", "`", "case")
_BUILT_IN = frozenset(
    """. : alias bg bind break builtin caller case cd command compgen complete continue coproc declare dirs disown
    do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts hash help history if
    in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select set shift shopt
    source suspend test then time times trap true type typeset ulimit umask unalias unset until wait while""".split()
)


class Hole(NamedTuple):
    name: str
    response: bool
    # "" outside quotes; ', " or $'; "${" inside "; "#" in a comment; "<" or "<'" and the delimiter in a here-document
    context: str = ""
    ticks: int = 0  # the backquotes around it
    escaped: bool = False  # a backslash comes just before it


class Secret(str):
    """A word that reaches the shell through a variable, so that it is in no script and no process list."""


class Template(NamedTuple):
    pieces: list[str | Hole]
    words: list[list[str | Hole]] | None  # where no shell is needed: the same pieces, word by word


@lru_cache(maxsize=256)
def mentioned(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_VARIABLE.findall(text))) if "$" in text else ()


@lru_cache(maxsize=256)
def parse(text: str, names: frozenset[str]) -> Template:
    holes = {found.start(): found for found in _HOLE.finditer(text) if found[2] in names}
    contexts = _contexts(text, holes) if any(mark in text for mark in ("'", '"', "#", "<<", "`", "\\")) else {}
    pieces: list[str | Hole] = []
    start = 0
    for at, found in holes.items():
        pieces += [text[start:at], Hole(found[2], bool(found[1]), *contexts.get(at, ()))]
        start = found.end()
    pieces.append(text[start:])
    return Template(pieces, _plain_words(pieces))


def _contexts(text: str, holes: dict[int, re.Match[str]]) -> dict[int, tuple[str, int, bool]]:
    """Follow bash's quoting far enough to know what surrounds each hole."""
    found, stack, waiting, at, escaped = {}, [""], [], 0, -1
    while at < len(text):
        now, mark, step = stack[-1], text[at], 1
        if at in holes:
            found[at], step = ("" if now in _BARE else now, stack.count("`"), at == escaped), len(holes[at][0])
        elif now == "#" and mark == "\n":
            stack.pop()
            continue
        elif now.startswith("<") and text[at - 1] == "\n" and _line(text, at).strip() == now.lstrip("<'"):
            step = len(_line(text, at))
            stack.pop()
        elif now in ("'", "#") or now.startswith("<'"):
            if mark == now == "'":
                stack.pop()
        elif mark == "\\":
            step, escaped = 1 if at + 1 in holes else 2, at + 1
        elif now == "$'":
            if mark == "'":
                stack.pop()
        elif text.startswith("$(", at):
            stack.append("(")
            step = 2
        elif (now, mark) in (('"', '"'), ("`", "`"), ("(", ")"), ("((", ")"), ("${", "}")):
            stack.pop()
        elif mark == "`" or (now, mark) == ("${", '"'):
            stack.append(mark)
        elif now in ('"', "${") and text.startswith("${", at):
            stack.append("${")
        elif now in _BARE:
            if mark == "(" and (now == "((" or text[at - 1 : at] == "("):
                stack.append("((")  # arithmetic, where << is a shift
            elif mark == "c" and _CASE.match(text, at):
                stack.append("case")  # its patterns end in a ) that closes nothing
            elif (now, mark) == ("case", "e") and _CASE.match(text, at):
                stack.pop()
            elif mark in "'\"(":
                stack.append("$'" if text[at - 1 : at + 1] == "$'" else mark)
            elif mark == "#" and text[at - 1 : at] in ("", " ", "\t", "\n", ";"):
                stack.append(mark)
            elif text.startswith("<<<", at):
                step = 3
            elif now != "((" and (opener := _HEREDOC.match(text, at)) and not opener[1][0].isdigit():
                word = re.sub(r"['\"\\]", "", opener[1])
                waiting.append(("<" if word == opener[1] else "<'") + word)
                step = len(opener[0])
            elif mark == "\n" and waiting:
                stack.append(waiting.pop(0))
        at += step
    return found


def _line(text: str, at: int) -> str:
    end = text.find("\n", at)
    return text[at:end] if end >= 0 else text[at:]


def _plain_words(pieces: list[str | Hole]) -> list[list[str | Hole]] | None:
    words: list[list[str | Hole]] = [[]]
    for piece in pieces:
        if isinstance(piece, Hole):
            words[-1].append(piece)
            continue
        for index, word in enumerate(piece.split(" ")):
            if word and not _SAFE(word) and word not in ("<", ">"):
                return None
            if index:
                words.append([])
            words[-1] += [word] * bool(word)
    words = [word for word in words if word]
    return None if any(len(word) > 1 and ("<" in word or ">" in word) for word in words) else words


def direct(template: Template, fill: Callable[[Hole], list[str]]) -> tuple[list[str], dict[int, str]] | None:
    """Return the words and redirections of a command that means the same without a shell."""
    if template.words is None:
        return None
    argv: list[str] = []
    files: dict[int, str] = {}
    redirected = None
    for pieces in template.words:
        if pieces in (["<"], [">"]):
            if redirected is not None or (redirected := int(pieces == [">"])) in files:
                return None
            continue
        words: list[str] = []
        for piece in pieces:
            more = fill(piece) if isinstance(piece, Hole) else [piece]
            words[-1:] = [words[-1] + more[0], *more[1:]] if words and more else words[-1:] + more
        if redirected is None:
            argv += words
        elif len(words) == 1 and not words[0].startswith("/dev/"):
            files[redirected], redirected = words[0], None
        else:
            return None
    if redirected is not None or not argv or argv[0] in _BUILT_IN or "=" in argv[0]:
        return None
    return argv, files


def script(template: Template, fill: Callable[[Hole], list[str]], env: dict[str, str]) -> str:
    """Return the text for bash. Secrets are added to `env`."""

    def in_double_quotes(word: str) -> str:
        if isinstance(word, Secret):
            env[name := f"ENSUE_SECRET_{len(env)}"] = str(word)
            return f"${{{name}}}"
        return _escape(word, '"')

    def quoted(word: str) -> str:
        return f'"{in_double_quotes(word)}"' if isinstance(word, Secret) else "'" + word.replace("'", "'\\''") + "'"

    def placed(hole: Hole) -> str:
        words, around = fill(hole), hole.context
        if around == "#":
            return ""
        if around.startswith("<"):
            return _in_document(" ".join(words), around, hole.name)
        if around in ('"', "${"):  # the empty quotes end a variable's name before it
            text = " ".join(map(in_double_quotes, words))
            return f'""{text}' if around == '"' else f'"{text}"'
        if around:  # leave the quotes, and come back into them
            return around[-1] + "' '".join(map(quoted, words)) + around
        # Left bare, a number works in arithmetic and a name in brace expansion.
        bare = [_SAFE(word) and "=" not in word and "," not in word and word not in _BUILT_IN for word in words]
        return " ".join(w if plain and type(w) is str else quoted(w) for w, plain in zip(words, bare, strict=True))

    def shielded(hole: Hole) -> str:
        text = ("\\" if hole.context else "\n") * hole.escaped + placed(hole)  # uses up a backslash before it
        for _ in range(hole.ticks):
            text = _escape(text)
        return text

    return "".join(shielded(piece) if isinstance(piece, Hole) else piece for piece in template.pieces)


def _in_document(text: str, context: str, name: str) -> str:
    delimiter = context.lstrip("<'")
    if delimiter in (line.strip() for line in text.split("\n")):
        raise EnsueError(
            f"the argument {name} has a line '{delimiter}', which would end the here-document; use another word"
        )
    return text if context.startswith("<'") else _escape(text)


def _escape(text: str, more: str = "") -> str:
    return re.sub(rf"[\\$`{more}]", r"\\\g<0>", text)


def response_file(words: list[str], folder: str, name: str) -> list[str]:
    """Write words in the form that GCC, Clang, binutils and javac read."""
    lines = (word if _SAFE(word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"' for word in words)
    with open(path := f"{folder}/{name}.rsp", "wb") as file:
        file.write(os.fsencode("\n".join(lines) + "\n"))
    return [f"@{path}"]
