"""The secrets that a run knows of. They are masked in what tasks print, and sought in what tasks make."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from ensue import variables
from ensue.fingerprint import signature
from ensue.graph.order import upstream
from ensue.observe.place import SCRIPTS
from ensue.plan.graph import Graph
from ensue.plan.task import Task
from ensue.secret_forms import forms_of
from ensue.spec import Command

DOTENV_FILES = (".env", ".env.local")
_LARGEST_TEXT = 1 << 20
_MAKEFILES = (".mk", "Makefile", "makefile")
_SHELL_SCRIPTS = (".sh", ".bash", *_MAKEFILES)


class Secrets:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._added = -1  # How many secrets tasks had added to the graph when the next three were worked out.
        self._common: list[str] = []
        self._by_variable: dict[str, list[str]] = {}
        self._short: list[str] = []
        self._named: dict[tuple[str, int, frozenset[str]], set[str]] = {}  # By path, signature and the names sought.

    def _catch_up(self) -> None:
        if self._added == len(self._graph.added_secrets):
            return
        self._added = len(self._graph.added_secrets)
        found = {name: variables.secrets_in(name, value) for name, value in os.environ.items()}
        for name, secrets in in_dotenv_files().items():
            found[name] = [*found.get(name, ()), *secrets]
        short = {name: value for name, value in os.environ.items() if variables.is_short_secret(name, value)}
        for name, default in (*self._graph.plan.secrets, *self._graph.added_secrets):
            value = os.environ.get(name, default)
            if len(value) >= variables.SHORTEST_SECRET:
                found[name] = [*found.get(name, ()), value]
            elif len(value) >= variables.SHORTEST_PASSWORD:
                short[name] = value
        self._common = printed_forms(secret for secrets in found.values() for secret in secrets)
        found |= {name: [*found.get(name, ()), value] for name, value in short.items()}
        self._by_variable = {name: ones for name, ones in found.items() if ones and name not in variables.PRIVATE}
        self._short = printed_forms(value for name, value in short.items() if name not in variables.PRIVATE)

    def common(self) -> list[str]:
        """Return those that are sought for every task, since each gets all the caller's variables."""
        self._catch_up()
        return self._common

    @property
    def by_variable(self) -> dict[str, list[str]]:
        """The secrets in the variables that tasks get, the short ones too."""
        self._catch_up()
        return self._by_variable

    @property
    def short(self) -> list[str]:
        """Those that ordinary files hold by chance, and that are sought only in what their readers make.

        They are masked in all that is printed, which is shown before it is known what a task will read.
        """
        self._catch_up()
        return self._short

    @property
    def has_short(self) -> bool:
        return bool(self.short)

    def of(self, task: Task, names: Iterable[str] = ()) -> list[str]:
        """Add those that a task is given or can get from earlier results, and those in the variables `names`."""
        own = self._passwords_of(task)
        for one in upstream([task], self._holding_secrets):
            given = [variable for variable in one.spec.variables if variable.secret]
            own += [os.environ.get(variable.name, variable.default) or "" for variable in given]
            if self.has_short and one is not task:
                names = self.by_variable if one.result and one.result.secret else [*names, *self.named_by(one)]
        own += [secret for name in names for secret in self.by_variable[name]]
        return printed_forms([*own, *self.common()]) if own else self.common()

    def _passwords_of(self, task: Task) -> list[str]:
        found = [password for text in _texts_of(task) for password in variables.passwords_in(text)]
        for name, value in task.spec.options.set_variables.items():
            found += variables.secrets_in(name, value)
        return found

    def are_written_in(self, task: Task) -> bool:
        """Tell whether a task's text or arguments hold a secret as it is."""
        text = repr((task.spec.action[0], task.spec.tree))
        return bool(self._passwords_of(task)) or any(secret in text for secret in self.common())

    def named_by(self, task: Task) -> set[str]:
        """Return the variables with secrets that a task may read, as far as can be told before it runs."""
        names, spec = self.by_variable.keys(), task.spec
        if not names:
            return set()
        files: Iterable[str] = self._graph.plan.modules
        if isinstance(spec.action, Command):
            words = [*spec.action.text.replace(";", " ").split(), *(path for _, path in spec.inputs)]
            files = [os.path.join(spec.options.cwd, word) for word in words if word.endswith(SCRIPTS)]
        return self.named_by_spec(task, names).union(*(self.named_by_file(path, names) for path in files))

    def named_by_spec(self, task: Task, names: Collection[str]) -> set[str]:
        spec = task.spec
        found = {name for name in (*spec.options.env, *(one.name for one in spec.variables)) if name in names}
        return found | _named_in("\n".join(_texts_of(task)), names, is_shell=isinstance(spec.action, Command))

    def named_by_file(self, path: str, names: Collection[str]) -> set[str]:
        which = path, signature.of_path(path), frozenset(names)
        if which not in self._named:
            text = _text_of(path)
            is_shell = path.endswith(_SHELL_SCRIPTS) or re.match(r"#!.*sh\b", text) is not None
            self._named[which] = _named_in(text, names, is_shell, path.endswith(_MAKEFILES))
        return self._named[which]

    def earlier(self, task: Task) -> list[Task]:
        earlier = [self._graph[name].source for name in task.needs]
        return [*earlier, self._graph[task.parent]] if task.parent else earlier

    def _holding_secrets(self, task: Task) -> list[Task]:
        """What an effect writes is never searched, so it may hold any secret that the effect has read."""
        return [
            one
            for one in self.earlier(task)
            if (one.result and one.result.secret) or (self.has_short and one.spec.options.effect)
        ]


def in_dotenv_files() -> dict[str, list[str]]:
    """Return the secrets in the variables that tasks may load for themselves, by name."""
    found: dict[str, list[str]] = {}
    for text in filter(None, map(_text_of, DOTENV_FILES)):
        from ensue.formats import dotenv

        for name, value in dotenv.parse(text).items():
            # Such files are full of stand-ins, such as `postgres`, which ordinary outputs hold too.
            secrets = [one for one in variables.secrets_in(name, value) if not (one.isalpha() and one.islower())]
            found.setdefault(name, []).extend(secrets)
    return found


def _texts_of(task: Task) -> list[str]:
    texts = [node for node in task.spec.tree.values() if type(node) is str]
    return [task.spec.action.text, *texts] if isinstance(task.spec.action, Command) else texts


def _text_of(path: str) -> str:
    """Return the start of a text file, and nothing for any other."""
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            data = file.read(_LARGEST_TEXT)
    except OSError:
        return ""
    return "" if b"\0" in data else os.fsdecode(data)


def _named_in(text: str, names: Collection[str], is_shell: bool, is_makefile: bool = False) -> set[str]:
    if any(word in text for word in ("env", "%ENV", "set", "export", "declare")):
        from ensue.engine import variable_listings

        if (is_shell and variable_listings.in_shell(text, is_makefile)) or variable_listings.in_program(text):
            return set(names)
    return {name for name in names if name in text}


def printed_forms(texts: Iterable[str]) -> list[str]:
    """Return secrets as programs print them, the longest first."""
    forms = {form for text in texts for form in (text, text.strip(), repr(text)[1:-1]) if form}
    return sorted(forms, key=len, reverse=True)


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in (*_as_texts(tuple(secrets)), *variables.passwords_in(text)):
        text = text.replace(secret, "***")
    return text


@lru_cache(maxsize=32)
def _as_texts(secrets: tuple[str, ...]) -> list[str]:
    forms = forms_of(secrets)
    return sorted(map(os.fsdecode, forms.exact + forms.wrapped), key=len, reverse=True)


def masked_data(data: Any, secrets: list[str]) -> Any:
    """Mask every text in JSON data."""
    if isinstance(data, str):
        return masked(data, secrets)
    if isinstance(data, dict):
        return {masked_data(name, secrets): masked_data(item, secrets) for name, item in data.items()}
    return [masked_data(item, secrets) for item in data] if isinstance(data, list | tuple) else data
