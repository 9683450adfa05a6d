"""Makes docs/terminal.svg from a real session with the monorepo example. It needs tmux, npm, Rich and `ensue`."""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
COLUMNS, ROWS = 100, 50
PATIENCE = 120  # Seconds.
AT_THE_PROMPT = r"\n\$\s*\Z"


class Session:
    """A shell in a tmux server of its own."""

    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(folder.parent / "tmux")]
        start = ["new-session", "-d", "-x", str(COLUMNS), "-y", str(ROWS), "env PS1='$ ' bash --norc"]
        subprocess.run([*self._tmux, *start], cwd=folder, env=env, check=True)

    def type(self, line: str, until: str = AT_THE_PROMPT) -> str:
        """Type a command, and return the screen with its colours once its text matches a pattern."""
        subprocess.run([*self._tmux, "send-keys", line, "Enter"], check=True)
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.2)
            screen = subprocess.check_output([*self._tmux, "capture-pane", "-p", "-e"], text=True).rstrip()
            if re.search(until, Text.from_ansi(screen).plain):
                return screen
        raise TimeoutError(f"the screen never matched {until}")

    def close(self) -> None:
        subprocess.run([*self._tmux, "kill-server"], check=True)


def record(scratch: Path) -> str:
    env = {**os.environ, "ENSUE_CACHE_DIR": str(scratch / "cache"), "LANG": "C.UTF-8"}
    for name in ("first", "second"):
        shutil.copytree(ROOT / "examples/monorepo", scratch / name, ignore=shutil.ignore_patterns("build", ".ensue"))
    session = Session(scratch / "first", env)
    try:
        session.type("ensue run")
        session.type("cd ../second; clear", until=r"\A\$\s*\Z")
        session.type("ensue run  # a new checkout")
        session.type("sed -i 's/return n > 1/int unused; &/' lib/primes.c; sed -i s/Primes/Found/ web/app/main.ts")
        screen = session.type("ensue run", until=r"(?s)unused variable.*━.* [1-9]\.\d+ s  web/build/site")
        session.type("")
        return screen
    finally:
        session.close()


def draw(screen: str) -> str:
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(Text.from_ansi(screen), no_wrap=True)
    picture = console.export_svg(title="", theme=MONOKAI, unique_id="terminal")
    return re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S)  # The picture is to fetch nothing.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (ROOT / "docs/terminal.svg").write_text(draw(record(Path(folder))))
