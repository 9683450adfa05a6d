"""The frontend for a build file, and for the handles that a script passes to `ensue.run`."""

from __future__ import annotations

from ensue import observations, paths
from ensue.errors import Mistake, suggestion
from ensue.fingerprint.signature import of_path
from ensue.frontends.hosts import Hosts
from ensue.frontends.loader import Planning
from ensue.observe.imports import files_left, tokens_of
from ensue.plan.stored import Plan


class PythonFrontend:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._source = hosts, hosts.source

    def identity(self) -> object:
        return self._hosts.identity()

    def make_plan(self, path: str) -> Planning:
        report, error = self._hosts.import_anew(path)
        trace = report.trace
        tokens = tokens_of(self._hosts.observer, trace, *trace.phases)
        tokens.update({observations.READ + path: of_path(path) for path in trace.written if path[0] != "/"})
        own = tokens_of(self._hosts.observer, trace, "import")
        read = tuple(key[1:] for key in own if key[0] == observations.READ)
        is_complete = not trace.is_partial and self._hosts.sees_all
        is_traced = is_complete and not self._hosts.observer.probe.untraced_because()
        return Planning(tokens, error, is_complete, read, is_traced and all(map(paths.inside, files_left(trace))))

    def check_request(self, plan: Plan) -> None:
        given, configured = self._source.params, self._hosts.observer.project.settings.params
        known = plan.params if given or configured else {}
        for name in given.keys() - known.keys():
            from ensue.graph.params import is_known

            if not is_known(name, plan.param_data):
                listed = f" It has: {', '.join(known)}." if known else " It calls param() nowhere."
                raise Mistake(f"the build file has no parameter '{name}'.{suggestion(name, known) or listed}")
        for name in configured.keys() - known.keys():  # It may be one that only some plans ask for.
            if near := suggestion(name, known.keys() - given.keys() - configured.keys()):
                raise Mistake(f"the setting params has '{name}', which the build file does not ask for.{near}")
