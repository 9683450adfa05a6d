"""What the commands that work on a project have in common."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ensue import paths, settings
from ensue.cli.commands import COMMANDS
from ensue.engine.events import Listener, Request
from ensue.engine.session import Session
from ensue.errors import Mistake

if TYPE_CHECKING:
    from argparse import ArgumentParser
    from collections.abc import Callable

new_session: Callable[[settings.Settings, Request, Listener], Session] = Session  # the daemon and `--watch` replace it


def parser(command: str, words: str | None = "TARGET") -> ArgumentParser:
    from argparse import ArgumentParser

    made = ArgumentParser(f"ensue {command}", description=COMMANDS[command][2].capitalize() + ".", allow_abbrev=False)
    about = f"{words}: a name, a pattern or an output path; or " if words else ""
    made.add_argument(
        "words", nargs="*", metavar=f"{words} | name=value" if words else "name=value", help=about + "a parameter"
    )
    return made


def enter() -> str:
    """Go to the project root, and return the way back to the caller's folder."""
    root = paths.find_root(here := os.getcwd())
    if root is None:
        raise Mistake(f"there is no {paths.BUILD_FILE} in {here} or above it; `ensue init` writes a starter")
    os.chdir(root)
    return os.path.relpath(here)


def request_of(words: list[str], here: str, **more: Any) -> Request:
    # A name such as `fit[rate=1]` or an output such as `runs/rate=1.csv` is not a parameter.
    pairs = {word: word.partition("=") for word in words}
    params = {word: pair for word, pair in pairs.items() if pair[1] and pair[0] and not set(pair[0]) & set("[/*?")}
    targets = tuple(word for word in words if word not in params)
    return Request(targets, {name: value for name, _, value in params.values()}, here=here, **more)


def session_for(request: Request, listener: Listener, **flags: Any) -> Session:
    """The flags that were given override the settings."""
    found = settings.load(os.getcwd())._replace(**{name: value for name, value in flags.items() if value})
    if found.cluster and isinstance(new_session, type):  # `--watch` has a function, which sees to this itself
        from ensue.cluster import session_class

        return session_class(found.cluster)(found, request, listener)
    return new_session(found, request, listener)
