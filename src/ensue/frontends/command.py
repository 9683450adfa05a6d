"""The frontend of `ensue do`, whose plan is one command."""

from __future__ import annotations

import os
import shlex

from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.frontends.loader import Planning
from ensue.observe import place
from ensue.plan.stored import Plan, write_plan
from ensue.spec import Command, Options, Output, TaskSpec, Traits

_PLACE = "the current folder"


class CommandFrontend:
    def __init__(self, argv: list[str], name: str, stdin: str, stdout: str) -> None:
        """`stdin` is the file that the command reads, if any. What it prints is kept in the file `stdout`."""
        self._argv, self._name, self._stdin, self._stdout = argv, name, stdin, stdout

    def identity(self) -> object:
        return "do", self._argv, self._stdin, os.getcwd()

    def make_plan(self, path: str) -> Planning:
        write_plan(path, [self._spec()], {}, {})
        return Planning({})

    def check_request(self, plan: Plan) -> None:
        """A command has no parameters."""

    def _spec(self) -> TaskSpec:
        words = " ".join(self._argv)
        fixed = {labels.COMMAND: of_data(self._argv)[:32], labels.of_output("stdout", self._stdout): "file"}
        if place.text_asks(words) or any(map(place.text_asks, self._argv)):
            fixed[_PLACE] = of_data(os.getcwd())[:32]
        return TaskSpec(
            name=self._name,
            ident=self._name,
            # Through a pipe, a command that opens /dev/stdout again cannot truncate what it has printed so far.
            action=Command("(exec -- {argv}) < {stdin} | cat > {stdout}"),
            tree={"argv": ("list", self._argv), "stdin": self._stdin or os.devnull, "stdout": self._stdout},
            fixed=fixed,
            inputs=[("stdin", self._stdin)] if self._stdin else [],
            outputs=[Output("stdout", self._stdout, is_folder=False)],
            options=Options(lenient=True),
            traits=Traits(details=shlex.join(self._argv), cpu_features="=native" in words),
            where="the command line",
        )
