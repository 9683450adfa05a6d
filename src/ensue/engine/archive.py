"""Puts a run on record. Nothing that goes wrong here fails a build, and a run without work never imports SQLite."""

from __future__ import annotations

import contextlib
import os
import time

from ensue import observations, paths, variables
from ensue.engine.context import Context
from ensue.engine.events import Mode
from ensue.engine.secrets import masked_data, printed_forms
from ensue.engine.summary import Summary
from ensue.errors import EnsueError
from ensue.fingerprint import states
from ensue.provenance import begun, commit


class Archiver:
    """Make it before the first task is decided, since the code may be edited or committed while tasks run."""

    def __init__(self, context: Context) -> None:
        project = context.project
        params = project.graph.plan.param_data
        self._secrets = [text for _, text in project.graph.plan.secrets if len(text) >= variables.SHORTEST_SECRET]
        self._secrets += context.secrets.common()
        for name, value in params.items():
            if isinstance(value, str):
                self._secrets += variables.secrets_in(name, value)
        self._begun = begun.Begun(
            project.run,
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            os.uname().nodename,
            commit.checked_out(project.root),
            masked_data(params, self._secrets),
            masked_data(list(context.request.targets), self._secrets),
        )
        self._code: dict[str, str] = {}  # The digest of each module that the build file loaded.
        self._texts: dict[str, bytes] = {}
        for key, state in project.graph.plan.basis.observed.items():
            path = key[1:]
            if key[0] == observations.READ and path.endswith(".py") and paths.inside(path) and states.is_file(state):
                self._code[path] = states.digest_in(state)
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    self._texts[path] = file.read()
        self._note = None
        with contextlib.suppress(OSError):
            self._note = begun.Note(self._begun)

    def finish(self, context: Context, summary: Summary, status: str, seconds: float) -> None:
        try:
            killed = [one for one, is_alive in begun.unrecorded() if not is_alive]
            has_worked = summary.has_worked or context.request.mode is Mode.ACCEPT
            if has_worked or killed:
                from ensue.engine.archive_rows import Ending, write

                secrets = printed_forms([*context.secrets.common(), *self._secrets])
                ending = Ending(self._begun if has_worked else None, status, seconds, self._code, self._texts, killed)
                write(context, summary, ending, secrets)
            for one in (self._begun, *killed):
                begun.remove(one.id)
        except (EnsueError, OSError) as error:  # The note stays, so a later run records what this one made.
            context.listener.say(f"this run is not on record: {error}")
        finally:
            if self._note:
                self._note.close()
