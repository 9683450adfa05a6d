"""Follows bash's quoting far enough to know what surrounds each placeholder of a command.

Safety does not rest on this: see `shell`. Where the scanner is wrong, a value gets too many quotes or too few.
"""

import re
from typing import Literal, NamedTuple

Context = Literal[
    "bare",
    "single",  # '…'
    "double",  # "…"
    "ansi",  # $'…'
    "default",  # the word of ${name:-word} and its like, in double quotes or a here-document
    "comment",
    "document",  # a here-document in which variables are expanded
]

_HERE_DOCUMENT = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\`])+)""")
_QUOTED_PART = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.)""")
_CASE = re.compile(r"(?<![^\s;&|(`])case\s[^\n;]+?\sin(?=\s)")
_ESAC = re.compile(r"(?<![^\s;&|(])esac\b")
_PATTERN_EXPANSION = re.compile(r"\$\{!?\w+(?:\[[^]]*\])?[#%/^,]")
_BEFORE_COMMENT = " \t\n;&|()"

# What the scanner can be inside of: the text that closes it, and the context of a placeholder there.
_CONSTRUCTS: dict[str, tuple[str, Context]] = {
    "script": ("", "bare"),
    "parentheses": (")", "bare"),
    "substitution": (")", "bare"),
    "backquotes": ("`", "bare"),
    "case": ("", "bare"),  # Its patterns end in a parenthesis that closes nothing.
    "arithmetic": (")", "bare"),  # Here << is a shift, and # a base.
    "expansion": ("}", "bare"),  # ${…} in which quotes have their usual meaning
    "default": ("}", "default"),
    "single": ("'", "single"),
    "ansi": ("'", "ansi"),
    "double": ('"', "double"),
    "document": ("", "document"),
}
_COMMANDS = ("script", "parentheses", "substitution", "backquotes", "case")


class Surroundings(NamedTuple):
    context: Context = "bare"
    escaped: bool = False  # A backslash comes just before it.


class Document(NamedTuple):
    """A here-document. Places are indexes into the command's text."""

    word: tuple[int, int]  # where its delimiter stands after <<
    delimiter: str
    quoted: bool  # so nothing in it is expanded
    strips_tabs: bool
    body: tuple[int, int] = (0, 0)
    end: int = 0  # where the line that closes it ends, before the newline


class Scanner:
    """Scans one text when it is made. `holes` maps the start of each placeholder to its end."""

    def __init__(self, text: str, holes: dict[int, int]) -> None:
        self.surroundings: dict[int, Surroundings] = {}  # by start; placeholders in quoted here-documents have none
        self.documents: list[Document] = []
        self._text, self._holes = text, holes
        self._stack = ["script"]
        self._waiting: list[Document] = []  # opened on the present line
        self._after_substitution = 0
        self._scan(0, len(text))

    def _scan(self, at: int, end: int) -> None:
        while at < end:
            at = self._step(at)

    def _step(self, at: int) -> int:
        """Take in what starts at a place, and return where the next thing starts."""
        inside, character = self._stack[-1], self._text[at]
        closer, context = _CONSTRUCTS[inside]
        if at in self._holes:
            self.surroundings[at] = Surroundings(context)
            return self._holes[at]
        if character == closer:
            if self._stack.pop() == "substitution":
                self._after_substitution = at + 1
            return at + 1
        if inside == "single":
            return at + 1
        if character == "\\":
            if at + 1 not in self._holes:
                return at + 2
            self.surroundings[at + 1] = Surroundings(context, escaped=True)
            return self._holes[at + 1]
        if inside == "ansi":
            return at + 1
        opened = self._opened_at(at, inside)
        if opened:
            self._stack.append(opened[0])
            return at + opened[1]
        return self._step_in_commands(at) if inside in _COMMANDS else at + 1

    def _opened_at(self, at: int, inside: str) -> tuple[str, int] | None:
        """Return the construct that opens at a place, and the length of what opens it."""
        text, in_quotes = self._text, _CONSTRUCTS[inside][1] != "bare"
        if text.startswith("$(", at):
            return "substitution", 2
        if text.startswith("${", at):
            return "default" if in_quotes and not _PATTERN_EXPANSION.match(text, at) else "expansion", 2
        if text[at] == "`":
            return "backquotes", 1
        if text[at] == '"' and inside != "document":
            return "double", 1
        if in_quotes:
            return None
        if text.startswith("$'", at):
            return "ansi", 2
        if text[at] == "'":
            return "single", 1
        if text[at] == "(" and inside != "expansion":
            return "arithmetic" if inside == "arithmetic" or text[at - 1 : at] == "(" else "parentheses", 1
        return None

    def _step_in_commands(self, at: int) -> int:
        text = self._text
        if text[at] == "#" and self._starts_word(at):
            return self._skip_comment(at)
        if text[at] == "\n":
            return self._read_documents(at + 1)
        if text.startswith("<<<", at):
            return at + 3
        opener = _HERE_DOCUMENT.match(text, at)
        if opener:
            delimiter = _QUOTED_PART.sub(lambda part: part[part.lastindex or 0], opener[2])
            self._waiting.append(Document(opener.span(2), delimiter, delimiter != opener[2], bool(opener[1])))
            return opener.end()
        if _CASE.match(text, at):
            self._stack.append("case")
        elif self._stack[-1] == "case" and _ESAC.match(text, at):
            self._stack.pop()
        return at + 1

    def _starts_word(self, at: int) -> bool:
        if at == 0:
            return True
        before = self._text[at - 1]
        if self._text[at - 2 : at - 1] == "\\" and before != "\n":
            return False
        if before == ")":  # It ends a word, unless it closes a substitution.
            return at != self._after_substitution
        return before in _BEFORE_COMMENT or (before == "`" and self._stack[-1] == "backquotes")

    def _skip_comment(self, at: int) -> int:
        enders = "\n`" if self._stack[-1] == "backquotes" else "\n"
        while at < len(self._text) and self._text[at] not in enders:
            if at in self._holes:
                self.surroundings[at] = Surroundings("comment")
            at += 1
        return at

    def _read_documents(self, at: int) -> int:
        waiting, self._waiting = self._waiting, []
        for document in waiting:
            tabs = "\t*" if document.strips_tabs else ""
            # Inside a substitution, bash lets the bracket that closes it follow the delimiter.
            after = "$" if self._stack[-1] == "script" else "(?=[)`]|$)"
            closer = re.compile(f"^{tabs}{re.escape(document.delimiter)}{after}", re.MULTILINE).search(self._text, at)
            body_end, end = closer.span() if closer else (len(self._text), len(self._text))
            self.documents.append(document._replace(body=(at, body_end), end=end))
            if not document.quoted:
                outer, self._stack = self._stack, ["document"]
                self._scan(at, body_end)
                self._stack = outer
            at = end + 1 if self._text.startswith("\n", end) else end
        return at
