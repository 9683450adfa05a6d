"""Fills in a command's text, so that each value stays one piece of text wherever it stands.

A value is written into the script only if it is a plain word that cannot join with its neighbours into syntax. Any
other value is assigned to a shell variable at the very start of the script, where quoting is certain, and the
placeholder becomes a reference to that variable. bash never parses what a reference expands to.
"""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ensue.errors import EnsueError
from ensue.execute.shell_syntax import Context, Document, Scanner, Surroundings

_HOLE = re.compile(r"(?<!\$)\{(@?)([^\W\d]\w*)\}")
_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)  # Such a word means itself as an argument.
_INERT = re.compile(r"[\w@%+:./-]+", re.ASCII)  # Such a word also makes no assignment and no list in braces.
_BUILT_IN = frozenset(
    """. : alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare dirs
    disown do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts hash help
    history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select set
    shift shopt source suspend test then time times trap true type typeset ulimit umask unalias unset until wait
    while""".split()
)
_AFTER_VARIABLE = re.compile(r"\$\w+\Z")
_BEFORE_SYNTAX = re.compile(r"[\w}]*[<>]|#")
_EXPORTS_FUNCTIONS = re.compile(r"\b(?:export|declare|typeset)\s+-\w*f|\bset\s+-\w*a")
# bash evaluates text as arithmetic in these places, and there it does run a command that stands in an array's index.
_ARITHMETIC = re.compile(
    r"\(\(|\$\[|\w\[|\$\{(?:!|\w+:[^-=+?])|\b(?:let|unset|read|printf\s+-v|(?:declare|local|typeset)\s+-\w+)\s"
    r"|\s-(?:eq|ne|lt|le|gt|ge|v)\s"
)
_COMMAND_IN_INDEX = re.compile(r"\w\[[^]]*(?:\$\(|`|\$\{)")
_NEW_DELIMITER = "ENSUE_END_OF_DOCUMENT"


class Hole(NamedTuple):
    """A placeholder, and what is known of its place."""

    name: str
    response: bool  # It is written {@name}.
    context: Context = "bare"
    escaped: bool = False  # A backslash came just before it, which has been taken out of the text.
    touches_syntax: bool = False  # It could extend a variable's name, be taken for a descriptor, or uncover a comment.
    near_braces: bool = False  # Dots could make a range.


class Verbatim(NamedTuple):
    """A part of a quoted here-document, which reaches the shell as a value does."""

    text: str


class Secret(str):
    """A word that reaches the shell through the environment, so that it is in no script and no process list."""


Piece = str | Hole | Verbatim
Word = list[str | Hole]
Fill = Callable[[Hole], list[str]]


class Template(NamedTuple):
    pieces: list[Piece]
    words: list[Word] | None  # where no shell is needed: the same pieces, word by word
    has_arithmetic: bool
    exports_functions: bool  # The shells that it starts may need the values too.


@lru_cache(maxsize=256)
def mentioned(text: str) -> tuple[str, ...]:
    """Return the names of the variables that a command's text expands."""
    return tuple(dict.fromkeys(_VARIABLE.findall(text))) if "$" in text else ()


@lru_cache(maxsize=256)
def parse(text: str, names: frozenset[str]) -> Template:
    """Split a text at the placeholders of these names."""
    found = {match.start(): match for match in _HOLE.finditer(text) if match[2] in names}
    # The same text with a word in the place of each placeholder shows what a value would stand next to.
    filled = _HOLE.sub(lambda match: "0" * len(match[0]) if match[2] in names else match[0], text)
    replacements: list[tuple[int, int, list[Piece]]] = []
    surroundings: dict[int, Surroundings] = {}
    if found and re.search(r"""['"#`\\]|<<""", text):
        scanner = Scanner(text, {start: match.end() for start, match in found.items()})
        surroundings = scanner.surroundings
        for document in scanner.documents:
            inside = [found.pop(start) for start in list(found) if document.quoted and start in range(*document.body)]
            if inside:
                replacements += _unquote(text, document, inside)
    for start, match in found.items():
        context, escaped = surroundings.get(start, Surroundings())
        after_variable = _AFTER_VARIABLE.search(filled, max(0, start - 256), start - 1 if escaped else start)
        touches = bool(after_variable or _BEFORE_SYNTAX.match(filled, match.end()))
        hole = Hole(match[2], bool(match[1]), context, escaped, touches, "{" in filled)
        replacements.append((start - 1 if escaped else start, match.end(), [hole]))
    pieces: list[Piece] = []
    done = 0
    for start, end, new in sorted(replacements, key=lambda replacement: replacement[0]):
        pieces += [text[done:start], *new]
        done = end
    pieces.append(text[done:])
    words = None if "\\" in text else _plain_words(pieces)
    return Template(pieces, words, bool(_ARITHMETIC.search(filled)), bool(_EXPORTS_FUNCTIONS.search(text)))


def _unquote(text: str, document: Document, holes: list[re.Match[str]]) -> list[tuple[int, int, list[Piece]]]:
    """Rewrite a quoted here-document, in which no variable would be expanded, as an unquoted one of variables alone."""

    def verbatim(start: int, end: int) -> Verbatim:
        part = text[start - 1 : end]  # with the character before, which tells whether it starts a line
        return Verbatim((re.sub(r"\n\t+", "\n", part) if document.strips_tabs else part)[1:])

    body: list[Piece] = []
    done, end = document.body
    for match in holes:
        body += [verbatim(done, match.start()), Hole(match[2], bool(match[1]), "document")]
        done = match.end()
    body += [Verbatim(verbatim(done, end).text.removesuffix("\n")), f"\n{_NEW_DELIMITER}"]
    return [(*document.word, [_NEW_DELIMITER]), (document.body[0], document.end, body)]


def _plain_words(pieces: list[Piece]) -> list[Word] | None:
    """Split a text into words, if it has no syntax but < and > as words of their own."""
    words: list[Word] = [[]]
    for piece in pieces:
        if isinstance(piece, Verbatim):
            return None
        if isinstance(piece, Hole):
            words[-1].append(piece)
            continue
        for index, part in enumerate(piece.split(" ")):
            if index:
                words.append([])
            if _PLAIN.fullmatch(part) or part in ("<", ">"):
                words[-1].append(part)
            elif part:
                return None
    if any(len(word) > 1 and ("<" in word or ">" in word) for word in words):
        return None
    return [word for word in words if word]


def direct(template: Template, fill: Fill) -> tuple[list[str], dict[int, str]] | None:
    """Return the words and redirections of a command that means the same without a shell."""
    if template.words is None:
        return None
    argv: list[str] = []
    files: dict[int, str] = {}
    rest = iter(template.words)
    for word in rest:
        if word not in (["<"], [">"]):
            argv += _expand(word, fill)
            continue
        number = 0 if word == ["<"] else 1
        target = next(rest, [])
        paths = [] if target in (["<"], [">"]) else _expand(target, fill)
        # bash gives some paths in /dev a meaning of its own.
        if number in files or len(paths) != 1 or paths[0].startswith("/dev/"):
            return None
        files[number] = paths[0]
    if not argv or argv[0] in _BUILT_IN or "=" in argv[0] or argv[0].startswith("%"):
        return None
    return argv, files


def _expand(word: Word, fill: Fill) -> list[str]:
    """A list spreads as "$@" does: its first item joins what comes before it, and its last what comes after."""
    words: list[str] = []
    for piece in word:
        items = fill(piece) if isinstance(piece, Hole) else [piece]
        if words and items:
            words[-1] += items[0]
            items = items[1:]
        words += items
    return words


def script(template: Template, fill: Fill, env: dict[str, str]) -> str:
    """Return the text for bash. Secrets are added to `env`."""
    values = _Values(template, env)
    parts = []
    for piece in template.pieces:
        if isinstance(piece, Hole):
            parts.append(values.place(piece, fill(piece)))
        elif isinstance(piece, Verbatim):
            parts.append(values.reference(piece.text))
        else:
            parts.append(piece)
    return values.assignments() + "".join(parts)


class _Values:
    """The variables that carry the values of one script."""

    def __init__(self, template: Template, env: dict[str, str]) -> None:
        self._template, self._env = template, env
        self._names: dict[str, str] = {}  # by value

    def place(self, hole: Hole, words: list[str]) -> str:
        """Return what stands for a placeholder."""
        if hole.context == "comment":
            return ""
        if self._template.has_arithmetic and any(map(_COMMAND_IN_INDEX.search, words)):
            raise EnsueError(
                f"the argument {hole.name} holds a command inside square brackets, which bash would run wherever it "
                "takes the text for a number or a name; hand it to the command in a file"
            )
        if not words and hole.context != "bare":
            words = [""]
        if not words and hole.touches_syntax:
            return self.reference("")  # Without quotes it is no word at all, but it keeps its neighbours apart.
        placed = " ".join(word if _is_inert(word, hole) else self._quoted(word, hole.context) for word in words)
        if hole.escaped and hole.context != "bare":  # In quotes, a backslash before a brace stands for itself.
            return self._quoted("\\", hole.context) + placed
        return placed

    def _quoted(self, word: str, context: Context) -> str:
        reference = self.reference(word)
        if context in ("double", "document"):
            return reference
        if context == "single":
            return f"'\"{reference}\"'"
        if context == "ansi":
            return f"'\"{reference}\"$'"
        return f'"{reference}"'

    def reference(self, word: str) -> str:
        if isinstance(word, Secret):
            name = f"ENSUE_SECRET_{len(self._env)}"
            self._env[name] = str(word)
        else:
            name = self._names.setdefault(word, f"_ensue_{len(self._names)}")
        return f"${{{name}?}}"  # If a part of the script is sent to another shell, that one fails and says why.

    def assignments(self) -> str:
        """They share the script's first line, so that bash's messages give the right line numbers."""
        if not self._names:
            return ""
        assigned = " ".join(f"{name}={quote(word)}" for word, name in self._names.items())
        return f"export {assigned}; " if self._template.exports_functions else f"{assigned}; "


def _is_inert(word: str, hole: Hole) -> bool:
    """Tell whether a word may be written into the script. Only then does it work in `{1..{n}}` or `for {name} in`."""
    if isinstance(word, Secret) or hole.touches_syntax or hole.context in ("ansi", "document"):
        return False  # In those contexts it could complete an escape, or the delimiter.
    return bool(_INERT.fullmatch(word)) and word not in _BUILT_IN and not (hole.near_braces and "." in word)


def quote(word: str) -> str:
    """Quote a word for the top level of a script, on one line."""
    return "'" + word.replace("'", "'\\''").replace("\n", "'$'\\n''") + "'"


def response_file(words: list[str], folder: str, name: str) -> list[str]:
    """Write words in the form that GCC, Clang, binutils and javac read, and return the argument that names the file."""
    lines = [word if _PLAIN.fullmatch(word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"' for word in words]
    path = f"{folder}/{name}.rsp"
    with open(path, "wb") as file:
        file.write(os.fsencode("\n".join(lines) + "\n"))
    return [f"@{path}"]
