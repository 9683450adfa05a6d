"""Writes certificates, and reads from one which tasks a change concerns.

The tail of a certificate gives the *users* of each path and variable: task names, SET and a digest for a shared set,
PLAN, or GROWTH for every task that another task added. Paths are kept sorted, in runs of one folder each, so that a
small change rewrites only a few runs.
"""

from __future__ import annotations

import marshal
from bisect import bisect_right
from typing import Any

from ensue.engine.graph import Graph, Node
from ensue.engine.planner import keep_newest
from ensue.engine.world import SET, World
from ensue.fingerprint import certificate, signature
from ensue.fingerprint.certificate import Check
from ensue.formats import frames
from ensue.paths import HISTORY

PLAN, GROWTH = "\2plan", "\2growth"
_RUN = 400

Rows = dict[str, list[Any]]  # name -> [signature or state, user, user...]


def _split(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder or slash or ".", name


class Certifier:
    old: dict[str, Any]  # the tail of the last certificate, while it is trusted
    suspects: set[str]
    covered: set[str]  # the plan's tasks that are known to be up to date
    _runs: list[tuple[certificate.Folder, bytes]]
    _starts: list[tuple[str, str]]
    _variables: Rows

    def __init__(self, call: bytes, check: Check | None) -> None:
        self._call = call
        self.forget()
        found_frames = frames.read(certificate.path_for(call)) if check else []
        if check and len(found_frames) == 2 and found_frames[0]["serial"] == check.head["serial"]:
            self.old, self._runs = (
                found_frames[1],
                list(zip(check.head["folders"], found_frames[1]["users"], strict=True)),
            )
            self._starts = [(folder, names.partition("\0")[0]) for (folder, names, _), _ in self._runs]
            self._variables = {
                name: [state, *self.old["variables"][name]] for name, state in check.head["variables"].items()
            }
            self.suspects = set(check.head["due"])
            for name in check.variables:
                self.suspects.update(self._variables.pop(name)[1:])
            for folder, name in check.paths:
                self.suspects.update(self._rows(folder, name).pop(name)[1:])
            self.covered = set(self.old["covered"])

    def forget(self) -> None:
        """Trust nothing of the old certificate."""
        self.old, self._runs, self._starts, self._variables = {}, [], [], {}
        self.suspects, self.covered = set(), set()
        self._opened: dict[tuple[str, int], Rows] = {}
        self._new: Rows = {}
        self._sets: set[str] = set()

    def _rows(self, folder: str, name: str) -> Rows:
        """Return the run in which a path belongs, decoded."""
        starts = self._starts
        index = bisect_right(starts, (folder, name)) - 1
        if index < 0 or starts[index][0] != folder:
            index = index + 1 if index + 1 < len(starts) and starts[index + 1][0] == folder else -1
        rows = self._opened.get((folder, index))
        if rows is None:
            rows = self._opened[folder, index] = {}
            if index >= 0:
                (_, names, signatures), users = self._runs[index]
                for one, signed, who in zip(
                    names.split("\0"), marshal.loads(signatures), marshal.loads(users), strict=True
                ):
                    rows[one] = [signed, *who]
        return rows

    def narrow(self, world: World) -> bool:
        """Stop trusting the tasks that the changes reach. Returns False if none can be trusted."""
        graph: Graph = world.graph
        if not self.old or self.old["plan"] != graph.plan.stamp:
            return False
        world.view(None)
        sets = [user[1:] for user in self.suspects if user[0] == SET]
        if any(world.set_differences(digest) for digest in sets):
            return False
        self._sets.update(sets)
        growing = set(self.old["growing"])
        todo = [user for user in self.suspects if user[0] != SET and user != PLAN]
        for name in todo:
            if name == GROWTH:
                following = self.old["roots"]
            else:
                following = [*graph[name].users, *([GROWTH] if name in growing else ())]
            todo += [one for one in following if one not in self.suspects]
            self.suspects.update(following)
        self.covered -= self.suspects
        return True

    def add(self, user: str, deps: dict[str, Any]) -> None:
        new = self._new
        for path, signed in deps.items():
            if path[0] == SET:
                self._sets.add(path[1:])
            elif (row := new.get(path)) is None:
                new[path] = [signed, user]
            else:
                if row[0] != signed:
                    row[0] = signature.UNKNOWN
                if row[-1] != user:
                    row.append(user)

    def write(self, world: World, nodes: list[Node], plan_deps: dict[str, Any] | None, extra: dict[str, Any]) -> None:
        """Certify the tasks decided in this run, with those that the old certificate still covers."""
        for digest in list(self._sets):
            if world.has_moved(world.set_deps[digest]):
                world.rejudge(digest)
                if world.set_differences(digest):
                    return
            self.add(SET + digest, world.set_deps[digest])
        if plan_deps is not None:
            self.add(PLAN, plan_deps)
        for path in world.files.settle() & self._new.keys():
            self._new[path][0] = signature.UNKNOWN
        redone = self.suspects | {SET + digest for digest in self._sets} | ({PLAN} if plan_deps is not None else set())
        while self._new:
            path, row = self._new.popitem()
            folder, name = ("", path[1:]) if path[0] == "\0" else _split(path)
            rows = self._rows(folder, name) if folder else self._variables
            others = [user for user in rows[name][1:] if user not in redone and user not in row] if name in rows else []
            rows[name] = [row[0] if not others or rows[name][0] == row[0] else signature.UNKNOWN, *row[1:], *others]
        runs = self._all_runs()
        tail = self._tail(world.graph, nodes)
        tail |= {
            "users": [users for _, users in runs],
            "variables": {name: row[1:] for name, row in self._variables.items()},
        }
        due = [node for node in nodes if node.spec.options.get("always") or (node.record and node.record.due)]
        head = {
            "call": self._call,
            "serial": world.history.run,
            "history": signature.of_path(HISTORY),
            "variables": {name: row[0] for name, row in self._variables.items()},
            "folders": [folder for folder, _ in runs],
            "paths": sum(names.count("\0") + 1 for (_, names, _), _ in runs),
            "due": list({GROWTH if node.parent else node.name for node in due}),
            "tasks": len(tail["covered"])
            + len(tail["added"])
            + sum(len(names) - 1 for names in tail["shown"].values()),
            **extra,
        }
        frames.replace(path := certificate.path_for(self._call), frames.frame(head), [frames.frame(tail)])
        keep_newest(path.rpartition("/")[0])

    def _all_runs(self) -> list[tuple[certificate.Folder, bytes]]:
        runs = [run for index, run in enumerate(self._runs) if (run[0][0], index) not in self._opened]
        for (folder, _), rows in self._opened.items():
            names = sorted(rows)
            for start in range(0, len(names), _RUN) if len(names) > 2 * _RUN else range(bool(names)):
                part = names[start : start + _RUN] if len(names) > 2 * _RUN else names
                signatures = certificate.pack([rows[name][0] for name in part])
                runs.append(((folder, "\0".join(part), signatures), frames.encode([rows[name][1:] for name in part])))
        return sorted(runs, key=lambda run: run[0][:2])

    def _tail(self, graph: Graph, nodes: list[Node]) -> dict[str, Any]:
        kept = self.old if GROWTH not in self.suspects else {}
        added = list(dict.fromkeys([*kept.get("added", ()), *(node.name for node in nodes if node.parent)]))
        roots = list({*kept.get("roots", ()), *(node.name for node in nodes if node.awaited and not node.parent)})
        feeders = {name for node in nodes for name in (*(node.needs if node.parent else ()), node.awaited)}
        covered = self.covered | {node.name for node in nodes if not node.parent}
        shown = {name: names for name, names in self.old.get("shown", {}).items() if name in covered or name in added}
        shown |= {node.name: node.shown_as for node in nodes if node.shown_as != [node.name]}
        growing = [*{*kept.get("growing", ()), *roots, *(feeders & covered)}]
        return {
            "plan": graph.plan.stamp,
            "covered": list(covered),
            "added": added,
            "roots": roots,
            "growing": growing,
            "shown": shown,
        }

    def untouched_names(self) -> set[str]:
        """Return the names under which the tasks that were trusted without a look are reported."""
        names = self.covered.union(self.old.get("added", ()) if GROWTH not in self.suspects else ())
        renamed = {name: shown for name, shown in self.old.get("shown", {}).items() if name in names}
        return names.difference(renamed).union(*renamed.values()) if renamed else names

    def untouched(self) -> list[tuple[str, list[str]]]:
        """Return the tasks that were trusted without a look, each with the names under which it is reported."""
        added = self.old.get("added", ()) if GROWTH not in self.suspects else ()
        return [(name, self.old["shown"].get(name, [name])) for name in (*sorted(self.covered), *added)]
