"""Keeps the statements that are typed at Python's plain prompt, which itself keeps none.

This is loaded with the package, and only at a prompt, so it imports little.
"""

import sys
from types import CodeType, FrameType, ModuleType
from typing import Any

from ensue.fingerprint.code.modules import is_installed

# The parts of the standard library that have settings which bear on results, and which cannot be read from them.
_WITH_SETTINGS = frozenset("calendar codecs copyreg csv _csv locale mimetypes sqlite3 urllib xml zoneinfo".split())


class Prompt:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.statements: list[CodeType] = []
        self.used_before: list[str] = []  # The packages in which statements that are gone may have set something.
        self.may_have_seeded = False  # Those statements had `random` at hand.


prompt = Prompt()


def is_typed(filename: str) -> bool:
    """Tell whether code came from a prompt or from standard input, and so has no text."""
    return filename.startswith(("<stdin", "<python-input", "<console>"))


def watch() -> None:
    """Start keeping statements, if this process is at a prompt or will come to one."""
    running = _running_modules()
    typed = [frame for frame in running if is_typed(frame.f_code.co_filename)] if hasattr(sys, "ps1") else []
    if typed:
        prompt.namespace = typed[-1].f_globals
        packages = _packages_in(prompt.namespace, set())
        prompt.may_have_seeded = "random" in packages
        prompt.used_before = sorted(packages - (sys.stdlib_module_names - _WITH_SETTINGS) - {"__main__", "ensue"})
    elif sys.flags.inspect:
        prompt.namespace = vars(sys.modules["__main__"])
    else:
        return
    prompt.statements += [frame.f_code for frame in running if frame in typed or _is_the_script(frame, typed)]
    sys.addaudithook(_keep)


def _is_the_script(frame: FrameType, typed: list[FrameType]) -> bool:
    return not typed and frame.f_globals is prompt.namespace


def _keep(event: str, args: tuple[Any, ...]) -> None:
    if event == "exec" and type(args[0]) is CodeType and is_typed(args[0].co_filename):
        prompt.statements.append(args[0])


def _running_modules() -> list[FrameType]:
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            found.append(frame)
        frame = frame.f_back
    return found


def _packages_in(namespace: dict[str, Any], met: set[str]) -> set[str]:
    """Return the packages that these names lead to, also through the user's own modules."""
    for key, value in list(namespace.items()):
        if key.startswith("__"):
            continue
        if isinstance(value, ModuleType):
            name = value.__name__
        else:
            name = str(getattr(value if callable(value) else type(value), "__module__", None))
        module = sys.modules.get(name)
        if module is None or name in met or name == "__main__":
            continue
        met.add(name)
        file = vars(module).get("__file__")
        if file and not is_installed(file):
            _packages_in(vars(module), met)
    return {name.partition(".")[0] for name in met}
