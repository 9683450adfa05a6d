"""Cuts a build file or a dyndep file into tokens, paths and values, and says where a mistake is.

Paths and values come back as they are written, with their `$` escapes checked but not yet applied: see `variables`.
Each method takes as much as it can with one regular expression, because that is what makes large files quick in Python.
"""

from __future__ import annotations

import os
import re

from ensue.ninja.errors import NinjaError

# A token is the name by which messages call it.
BUILD = "'build'"
DEFAULT = "'default'"
INCLUDE = "'include'"
POOL = "'pool'"
RULE = "'rule'"
SUBNINJA = "'subninja'"
COLON = "':'"
EQUALS = "'='"
PIPE = "'|'"
DOUBLE_PIPE = "'||'"
PIPE_AT = "'|@'"
IDENTIFIER = "identifier"
INDENT = "indent"
NEWLINE = "newline"
END = "eof"
INVALID = "lexing error"

_QUOTED = (BUILD, DEFAULT, INCLUDE, POOL, RULE, SUBNINJA, COLON, EQUALS, PIPE, DOUBLE_PIPE, PIPE_AT)
_TOKENS_BY_TEXT = {token.strip("'"): token for token in _QUOTED}
_TOKENS_BY_GROUP = {"newline": NEWLINE, "indent": INDENT, "word": IDENTIFIER, "end": END, "invalid": INVALID}

_NAME = r"[\w.-]++"
_BLANKS = r"(?: ++|\$\r?\n)*+"
_COMMENTS = r"(?: *+#[^\0\n]*+\n)*+"
_ESCAPE = rf"\$(?:[$ :\w-]|\r?\n *+|\{{{_NAME}\}})"
_VALUE_TEXT = rf"(?:[^$\r\n\0]++|{_ESCAPE})*+"

_TOKEN = re.compile(
    rf"{_COMMENTS}(?:(?P<newline> *+\r?\n)|(?P<end>\0)"
    rf"|(?:(?P<indent> ++)|(?P<word>{_NAME}|\|[|@]?|[=:])|(?P<invalid>.)){_BLANKS})",
    re.ASCII,
)
_IDENTIFIER = re.compile(rf"({_NAME}){_BLANKS}", re.ASCII)
_PATH = re.compile(rf"((?:[^$ :|\r\n\0]++|{_ESCAPE})*+){_BLANKS}", re.ASCII)
_PATHS = re.compile(rf"(?:[^$:|\r\n\0]++|{_ESCAPE})*+", re.ASCII)
_VALUE = re.compile(_VALUE_TEXT, re.ASCII)
_INDENTED_BINDING = re.compile(rf" ++({_NAME}) *+={_BLANKS}({_VALUE_TEXT})\r?\n", re.ASCII)

_PATH_ENDS = (" ", ":", "|", "\n", "\r\n")
_WIDEST_CONTEXT = 72  # bytes of a line that an error shows


def read_file(path: str) -> str:
    """Return the text of a file. Raises NinjaError."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError as error:
        raise NinjaError(f"loading '{path}': {error.strerror}") from None


class Lexer:
    """A position in one file. Its methods raise NinjaError."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self._text = text + "\0"  # As in Ninja, a NUL ends the file.
        self._position = 0
        self._token_start = 0  # where an error points
        self._line = 1  # the number of the line at `_line_position`
        self._line_position = 0

    def read_token(self) -> str:
        match = _TOKEN.match(self._text, self._position)
        assert match and match.lastgroup  # The pattern takes any character, and the text ends with one.
        group = match.lastgroup
        self._token_start = match.start(group)
        self._position = match.end()
        if group == "word":
            return _TOKENS_BY_TEXT.get(match[group], IDENTIFIER)
        return _TOKENS_BY_GROUP[group]

    def unread_token(self) -> None:
        self._position = self._token_start

    def expect(self, expected: str) -> None:
        self.check(self.read_token(), expected)

    def check(self, token: str, expected: str) -> None:
        """Refuse the token that was just read, unless it is the expected one."""
        if token != expected:
            hint = " ($ also escapes ':')" if expected == COLON else ""
            raise self.error(f"expected {expected}, got {token}{hint}")

    def read_identifier(self, complaint: str) -> str:
        self._token_start = self._position
        match = _IDENTIFIER.match(self._text, self._position)
        if not match:
            raise self.error(complaint)
        self._position = match.end()
        return match[1]

    def read_path(self) -> str:
        """Read one path. It is empty if none follows."""
        match = _PATH.match(self._text, self._position)
        assert match
        self._check_end(match.end(1), _PATH_ENDS)
        self._position = match.end()
        return match[1]

    def read_paths(self) -> list[str]:
        """Read all paths up to the next colon, pipe or end of line."""
        match = _PATHS.match(self._text, self._position)
        assert match
        self._position = match.end()
        self._check_end(self._position, _PATH_ENDS)
        text = match[0]
        words = _PATH.findall(text) if "$" in text else text.split(" ")
        return [word for word in words if word]

    def read_paths_after(self, token: str, separator: str) -> tuple[list[str], str]:
        """If the token that was just read is this separator, read its paths. Return them, and the next token."""
        if token != separator:
            return [], token
        return self.read_paths(), self.read_token()

    def read_binding(self) -> tuple[str, str]:
        """Read `name = value`, to the end of its line."""
        name = self.read_identifier("expected variable name")
        self.expect(EQUALS)
        match = _VALUE.match(self._text, self._position)
        assert match
        self._check_end(match.end(), ("\n", "\r\n"))
        self._position = self._text.index("\n", match.end()) + 1
        return name, match[0]

    def read_indented_binding(self) -> tuple[str, str] | None:
        """Read the next binding of a block, or return None at the block's end."""
        match = _INDENTED_BINDING.match(self._text, self._position)
        if match:  # This is a shortcut for the usual form. The steps below would give the same.
            self._token_start = match.end(2)
            self._position = match.end()
            return match[1], match[2]
        if self.read_token() == INDENT:
            return self.read_binding()
        self.unread_token()
        return None

    def line(self) -> int:
        """Return the number of the last token's line."""
        self._line += self._text.count("\n", self._line_position, self._token_start)
        self._line_position = self._token_start
        return self._line

    def unexpected(self, token: str) -> NinjaError:
        """Return the error for a token that cannot stand where it was just read."""
        if token != INVALID:
            return self.error(f"unexpected {token}")
        if self._text[self._token_start] == "\t":
            return self.error("tabs are not allowed, use spaces")
        return self.error(INVALID)

    def error(self, cause: str) -> NinjaError:
        """Return an error that names the file and the line, and points at the last token."""
        message = f"{self.file}:{self.line()}: {cause}\n"
        start = self._text.rfind("\n", 0, self._token_start) + 1
        column = len(os.fsencode(self._text[start : self._token_start]))
        if 0 < column < _WIDEST_CONTEXT:
            context = os.fsencode(self._text[start : start + _WIDEST_CONTEXT])
            context = context.partition(b"\n")[0].partition(b"\0")[0]
            if len(context) >= _WIDEST_CONTEXT:
                context = context[:_WIDEST_CONTEXT] + b"..."
            message += f"{os.fsdecode(context)}\n{' ' * column}^ near here"
        return NinjaError(message)

    def _check_end(self, position: int, allowed: tuple[str, ...]) -> None:
        """Check what made a path or a value end at this position."""
        self._token_start = position
        if self._text.startswith(allowed, position):
            return
        if self._text[position] == "$":
            raise self.error("bad $-escape (literal $ must be written as $$)")
        if self._text[position] == "\0":
            raise self.error("unexpected EOF")
        raise self.error(INVALID)
