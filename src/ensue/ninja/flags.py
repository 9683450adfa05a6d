"""Splits a command line as GNU's `getopt_long` does.

The standard library's `getopt` cannot stop at a given flag, as `-t` needs, and takes longer to import than to run.
"""

from __future__ import annotations

from ensue.ninja.errors import NinjaExit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class BadFlag(Exception):
    """A flag is unknown, or its value is missing or unwanted."""


class FlagReader:
    """Yields each flag with its value, in order, and collects the other words in `operands`. Raises BadFlag.

    `short` lists the letters, each with a colon after it if it takes a value. `long` gives, for each long name, the
    letter or the name under which it is yielded; such a name ends in a colon if it takes a value.
    """

    def __init__(self, words: list[str], short: str, long: dict[str, str]) -> None:
        self.operands: list[str] = []
        self.unread = iter(words)
        self._short = short
        self._long = long

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for word in self.unread:
            if word == "--":
                self.operands.extend(self.unread)
            elif word.startswith("--"):
                yield self._read_long(word)
            elif word.startswith("-") and word != "-":
                yield from self._read_letters(word)
            else:
                self.operands.append(word)

    def _takes_value(self, flag: str) -> bool:
        return flag.endswith(":") or flag + ":" in self._short

    def _read_letters(self, word: str) -> Iterator[tuple[str, str]]:
        for index, letter in enumerate(word[1:], start=1):
            if letter == ":" or letter not in self._short:
                raise BadFlag(f"invalid option -- '{letter}'")
            if not self._takes_value(letter):
                yield letter, ""
                continue
            value = word[index + 1 :] or next(self.unread, None)
            if value is None:
                raise BadFlag(f"option requires an argument -- '{letter}'")
            yield letter, value
            return

    def _read_long(self, word: str) -> tuple[str, str]:
        start, equals, attached = word[2:].partition("=")
        names = [start] if start in self._long else [name for name in self._long if name.startswith(start)]
        if not names:
            raise BadFlag(f"unrecognized option '{word}'")
        if len(names) > 1:
            choices = " ".join(f"'--{name}'" for name in names)
            raise BadFlag(f"option '{word}' is ambiguous; possibilities: {choices}")
        flag = self._long[names[0]]
        if not self._takes_value(flag):
            if equals:
                raise BadFlag(f"option '--{names[0]}' doesn't allow an argument")
            return flag, ""
        value = attached if equals else next(self.unread, None)
        if value is None:
            raise BadFlag(f"option '--{names[0]}' requires an argument")
        return flag, value


def tool_flags(
    tool: str, words: list[str], usage: str, short: str, long: dict[str, str] | None = None
) -> tuple[dict[str, str], list[str]]:
    """Return a tool's flags by letter, and its other words. For `-h` or a bad flag, raise NinjaExit with the usage."""
    reader = FlagReader(words, short + "h", long or {})
    flags = {}
    try:
        for flag, value in reader:
            if flag == "h":
                raise NinjaExit(1, stdout=usage)
            flags[flag] = value
    except BadFlag as error:
        raise NinjaExit(1, stdout=usage, stderr=f"{tool}: {error}\n") from None
    return flags, reader.operands
