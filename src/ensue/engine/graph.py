"""The tasks of one run: those of the plan, decoded as they are needed, and those that tasks add."""

from __future__ import annotations

import marshal
import sys
from functools import cached_property
from typing import Any

from ensue import paths
from ensue.engine.history import History
from ensue.errors import EnsueError, Mistake
from ensue.formats.table import Table
from ensue.graph import layout
from ensue.graph.order import MAX_TASKS
from ensue.records import Entry, Origin, Record, Spec

PLANS = f"{paths.STATE}/plans"
_NOTHING: dict[str, Any] = {}
_SHRUNK = Spec("", "", False, "", _NOTHING, _NOTHING, [], [], [], [], [], [], _NOTHING, "")


class Plan:
    """What importing the build file gave. Each section is decoded on first use."""

    def __init__(self, shelf: Table, about: dict[str, Any]) -> None:
        self.shelf = shelf
        self._decoded: dict[str, Any] = {}
        self.observed: dict[str, str] = about["observed"]
        self.stamp: str = about["stamp"]  # new for each planning

    def __getitem__(self, section: str) -> Any:
        if section not in self._decoded:
            self._decoded[section] = self.copy_of(section)
        return self._decoded[section]

    def copy_of(self, section: str) -> Any:
        return self.load(self.shelf.head[section])

    def load(self, row: int) -> Any:
        if (found := self.shelf.load(row)) is None:  # `Planner.check` finds all damage but the disk's own decay
            paths.remove_tree(PLANS)
            raise EnsueError("the disk has damaged the stored plan, which is now removed; run again")
        return found


class Node:
    __slots__ = """awaited broken depth deps done error force hints locked logged mistake name needs outcome parent
        rank reasons record reported seconds source spec started tries users waiters waiting""".split()

    def __init__(self, spec: Spec, needs: tuple[str, ...], users: list[str], parent: Node | None) -> None:
        self.name, self.spec, self.needs, self.users = spec.name, spec, needs, users
        self.parent = parent.name if parent else ""
        self.depth: int = parent.depth + 1 if parent else 0
        self.waiting = -1  # unfinished needs; -1 until it is wanted
        self.waiters: list[Node] = []
        self.awaited = ""  # the task that it returned
        self.reported = False  # its own work is over
        self.done = self.logged = self.locked = self.mistake = False
        self.error = ""
        self.hints: list[str] = []
        self.broken = False  # it has no result: it, or something that it needs, failed or has yet to run
        self.source = self  # whose result it stands for: itself, unless it returned handles
        self.record: Record | None = None
        self.outcome = ""
        self.reasons: list[str] = []
        self.force = ""  # a reason to execute it whatever else holds
        self.tries = 0
        self.rank = self.started = self.seconds = 0.0
        self.deps: dict[str, Any] = {}  # what its last decision rested on: see `World`

    def fail(self, error: str) -> None:
        self.outcome, self.error, self.broken = "failed", error, True

    @property
    def origin(self) -> Origin | None:
        has_one = self.outcome in ("executed", "up-to-date", "from-cache", "would-run", "may-run")
        return self.record.entry.origin if self.record and has_one and self.record.key else None

    @property
    def shown_as(self) -> list[str]:
        options = self.spec.options
        if "hidden" not in options and "reports" not in options:
            return [self.name]
        own = [] if options.get("hidden") and self.outcome != "failed" else [self.name]
        return own + [name for name in options.get("reports", ()) if name != self.name]


class StaleExtension(Exception):
    """It refers to a task that the plan no longer has."""


class Graph:
    def __init__(self, plan: Plan, history: History, max_rounds: int) -> None:
        self.plan, self._history, self._max_rounds = plan, history, max_rounds
        self._specs: dict[str, int] = plan["specs"]
        self.nodes: dict[str, Node] = {}
        self._blobs: dict[str, bytes] = {}
        self._above: tuple[str, set[str]] = ("", set())

    @cached_property
    def names(self) -> dict[str, str]:
        """Name by ident."""
        return self.plan.copy_of("names")  # type: ignore[no-any-return]

    @cached_property
    def makers(self) -> layout.Makers:
        return layout.Makers(*self.plan.copy_of("makers"))

    def __contains__(self, name: str) -> bool:
        return name in self._specs or name in self.nodes

    def __getitem__(self, name: str) -> Node:
        node = self.nodes.get(name)
        if node is None:
            fields, needs, users = self.plan.load(self._specs[name])
            node = self.nodes[name] = Node(Spec._make(fields), needs, users, None)
        return node

    def shrink(self, node: Node) -> None:
        """Keep only what other tasks and the account need. This is most of the memory of a very large run."""
        spec, record = node.spec, node.record
        if not node.parent:
            kept = {"outputs": spec.outputs, "options": spec.options or _NOTHING, "where": sys.intern(spec.where)}
            node.spec = _SHRUNK._replace(name=node.name, **kept)  # type: ignore[arg-type]
        if record and spec.outputs and not record.due and not record.note:
            was = record.entry
            origin = Origin._make([*map(sys.intern, was.origin[:3]), was.origin.seconds])
            entry = Entry(_NOTHING, (), _NOTHING, was.value, origin, unsigned=was.unsigned)
            node.record = Record(record.key and "shrunk", _NOTHING, entry, "", ())

    def fill(self, node: Node) -> None:
        """Undo `shrink`."""
        if not node.spec.ident:
            node.spec = Spec._make(self.plan.load(self._specs[node.name])[0])
        if node.record and not node.record.outcome:
            node.record = self._history.record(node.name)

    def needed(self, node: Node) -> list[Node]:
        """Return the tasks behind a task's handles, in their order."""
        return [self[self.names[ident]] for _, ident in node.spec.needs]

    def blob(self, digest: str) -> bytes:
        return self._blobs.get(digest) or self.plan.load(self.plan["blobs"][digest])

    def is_upstream(self, name: str, node: Node) -> bool:
        if name in node.needs:
            return True
        if self._above[0] != node.name:
            seen, todo = {node.name}, [node]
            while todo:
                one = todo.pop()
                # A task is added only after its parent has run, and so after all that the parent needed.
                lineage = self[one.parent] if one.parent else None
                earlier = [*one.needs, *([one.awaited] if one.awaited and one is not node else ())]
                while lineage and "\0" + lineage.name not in seen:
                    seen.update((lineage.name, "\0" + lineage.name))
                    earlier += lineage.needs
                    lineage = self[lineage.parent] if lineage.parent else None
                todo += [self[need] for need in earlier if need not in seen]
                seen.update(earlier)
            self._above = node.name, seen
        return name != node.name and name in self._above[1]

    def extend(self, parent: Node, data: bytes) -> Node:
        """Add the tasks that a task returned, and return the one whose result it stands for."""
        goal, rows, longer, blobs = marshal.loads(data)
        if parent.depth >= self._max_rounds:
            raise Mistake(
                f"tasks have returned further tasks {self._max_rounds:,} times over, so this loop may never end; "
                "fix its condition, or raise the setting max_rounds"
            )
        if len(self.nodes) + len(rows) > MAX_TASKS:
            raise Mistake(f"the graph has grown past {MAX_TASKS:,} tasks; fix the recursion, or give each more work")
        specs = [spec for spec in map(Spec._make, rows) if spec.ident not in self.names]
        known = {spec.ident for spec in specs}
        wanted = [
            goal,
            *(one for s in specs for one in (*(ident for _, ident in s.needs), *s.options.get("after", ()))),
        ]
        if not all(ident in known or ident in self.names for ident in wanted):
            raise StaleExtension
        added: dict[str, Spec] = {}
        for spec in specs:
            name = self._name(spec, longer[spec.ident], parent, added)
            added[name] = spec._replace(name=name)
            self.makers.claim(added[name], lambda other: (added.get(other) or self[other].spec).where)
        self.names.update({spec.ident: name for name, spec in added.items()})
        renamed = {spec.name: self.names[spec.ident] for spec in specs}
        for name, spec in added.items():
            if "reports" in spec.options:
                spec.options["reports"] = [renamed.get(one, one) for one in spec.options["reports"]]
            self.nodes[name] = Node(spec, layout.needs_of(spec, self.names, self.makers), [], parent)
        self._blobs.update(blobs)
        return self[self.names[goal]]

    def _name(self, spec: Spec, longer: str, parent: Node, added: dict[str, Spec]) -> str:
        """Choose so that a task keeps its name from run to run, in whichever order extensions arrive."""
        tasks = self._history.tables["task"]
        holder = self._history.record(spec.name) if longer not in tasks or longer == spec.name else None
        mine = holder.parent in (parent.name, "") if holder else longer not in tasks
        for name in (spec.name, longer) if mine else (longer,):
            if name not in self and name not in added:
                return name
        return f"{longer}#{spec.ident[:12]}"
