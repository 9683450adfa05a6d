"""Small pieces of wording that the command line and the reports share."""

from __future__ import annotations


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """A file's name may hold a newline or an escape sequence, which must not act on the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_escapes(printed: bytes) -> bytes:
    """Remove what only a terminal understands from a task's output: colours, movements of the cursor, and links."""
    if b"\x1b" not in printed:
        return printed
    import re

    return re.sub(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)", b"", printed)


def one_result_notice(name: str) -> str:
    return f"equal calls run once, as '{name}', and share that result; for separate draws, pass each a seed"
