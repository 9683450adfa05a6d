"""A worker's own files, outside the project: its programs and libraries. A slot judges observations of them."""

from __future__ import annotations

import os

from ensue import machine, observations, paths
from ensue.cluster import variables
from ensue.cluster.protocol import DescribeWorker, FindNames, FindStates, Session, WorkerFacts
from ensue.fingerprint.files import Files
from ensue.observe.probe import LocalProbe
from ensue.observe.tokens import Tokens
from ensue.observe.view import Machine, View
from ensue.records import Observed
from ensue.store.local import Store


class Tools:
    """The current folder must be the root of the slot's project."""

    def __init__(self, session: Session, files: Files, store: Store) -> None:
        self._session, self.files = session, files
        self._variables = {name: value for name, value in os.environ.items() if variables.is_workers(name)}
        self._probe = LocalProbe(self._machine(""), store, wants_tracing=True)

    def _machine(self, path: str) -> Machine:
        """The relative folders of PATH lie in the project, where the caller judges them."""
        folders = (path or os.environ.get("PATH") or os.defpath).split(os.pathsep)
        absolute = os.pathsep.join(folder for folder in folders if folder.startswith("/"))
        return Machine(os.getcwd(), self.files, {**self._variables, "PATH": absolute}, self._session.ignore)

    def view(self, path: str = "") -> View:
        """Take a new look at the disk. `path` is a task's own PATH."""
        self.files.forget_all()
        return View(self._machine(path), None)

    def facts(self, question: DescribeWorker, sees_project: bool) -> WorkerFacts:
        return WorkerFacts(
            threads=question.threads,
            memory=question.memory or machine.memory(),
            gpus=machine.gpus(),
            host=os.uname().nodename,
            platform=self._probe.platform,
            processor=self._probe.processor(),
            device=self._probe.device(),
            untraced_because=self._probe.untraced_because(),
            variables=self._variables,
            named_folders=paths.named_folders(),
            sees_project=sees_project,
        )

    def states(self, question: FindStates) -> list[str]:
        view = self.view(question.path)
        return [self._with_python_path(key, self._probe.state(view, key)) for key in question.keys]

    def names(self, question: FindNames) -> set[str]:
        return self._probe.named_in(self.view(question.path), question.keys, question.names)

    def observe(self, view: View, tokens: Tokens, changed: list[str]) -> Observed:
        observed = self._probe.observe(view, tokens, changed)
        return {key: self._with_python_path(key, state) for key, state in observed.items()}

    def _with_python_path(self, key: str, state: str) -> str:
        """A job's PYTHONPATH starts with those of the caller's entries that lie in the project."""
        if key[0] != observations.PYTHON_PATH:
            return state
        return os.pathsep.join([*self._session.python_path, state])
