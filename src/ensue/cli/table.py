"""The commands, and where the code of each is."""

from __future__ import annotations


class Command:
    def __init__(self, place: str, about: str, on_project: bool = True) -> None:
        """`place` is a module of this package and a function in it.

        A command that works on a project is called with an `Invocation`, and any other with its words.
        """
        self.module, _, self.function = place.partition(".")
        self.about, self.on_project = about, on_project


COMMANDS = {
    "run": Command("run.run", "bring tasks up to date"),
    "get": Command("run.get", "bring a task up to date and print its result"),
    "debug": Command("run.debug", "run one task in the foreground, untraced and unstored"),
    "why": Command("query.why", "say why a task last ran, and what a run would do now"),
    "list": Command("query.list_tasks", "list the tasks and parameters"),
    "affected": Command("affected.affected", "list the tasks that some files lead to"),
    "log": Command("log.log", "print what a task printed"),
    "graph": Command("show.graph", "print the graph as Mermaid or DOT"),
    "report": Command("show.report", "write one HTML page about the last run"),
    "runs": Command("past.runs", "list the past runs"),
    "history": Command("past.history", "list every result that a task has had"),
    "diff": Command("past.diff", "say how two runs differ"),
    "origin": Command("past.origin", "say what made a file, or a copy of one"),
    "pin": Command("past.pin", "name a run, and keep its results out of every trim"),
    "unpin": Command("past.unpin", "remove a pin"),
    "accept": Command("run.accept", "keep today's outputs as current"),
    "verify": Command("run.verify", "run tasks again and compare their outputs"),
    "clean": Command("clean.clean", "remove what tasks made"),
    "do": Command("do.main", "run one command as a task, with no build file", on_project=False),
    "init": Command("init.main", "write a starter build file", on_project=False),
    "cache": Command("cache.main", "inspect, trim or check the cache", on_project=False),
    "daemon": Command("daemon.main", "start or stop the resident process", on_project=False),
    "serve": Command("serve.main", "serve a shared cache over HTTP", on_project=False),
    "gocacheprog": Command("gocacheprog.main", "be Go's build cache", on_project=False),
    "model": Command("model.main", "inspect, run, cut, quantize and compare models", on_project=False),
    "completion": Command("completion.main", "print a shell's completion script", on_project=False),
}
