"""Write a small project, and fingerprint its build file's functions in a process of their own."""

import os
import pickle
import sys
import textwrap
import traceback

from ensue.fingerprint.code import Modules
from ensue.fingerprint.code.fingerprinter import Fingerprinter


def read(path):
    with open(path, "rb") as file:
        return file.read()


def write(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())


def split(text):
    """Lines like `--- helpers.py` start files; what comes first is the build file."""
    first, *others = textwrap.dedent(text).split("\n--- ")
    return {"ensuefile.py": first + "\n", **dict((part + "\n").split("\n", 1) for part in others)}


def in_child(root, action):
    """Return `action(modules)`, run in a fork that has the project first on its path."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.chdir(root)
            sys.path.insert(0, str(root))
            modules = Modules(str(root), read)
            modules.install()
            answer = action(modules), None
        except BaseException:
            answer = None, traceback.format_exc()
        with open(writing, "wb") as pipe:
            pickle.dump(answer, pipe)
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        value, error = pickle.load(pipe)
    os.waitpid(child, 0)
    assert error is None, error
    return value


def code_of(root, text=None, name="f"):
    def action(modules):
        build = modules.run_main(str(root / "ensuefile.py"))
        return Fingerprinter(modules).of(getattr(build, name))

    write(root, split(text) if text else {})
    return in_child(root, action)


def changed(old, new):
    return sorted(name for name in old.parts.keys() | new.parts.keys() if old.parts.get(name) != new.parts.get(name))
