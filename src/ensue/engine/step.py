"""Brings one task up to date. Whenever it must wait, it yields what for, and the schedule resumes it."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

from ensue.engine import decide
from ensue.engine.execution import FAILED, Execution
from ensue.engine.graph import Node
from ensue.engine.history import sets_of
from ensue.engine.machine import Shape, shape_of
from ensue.engine.manifest import key_of
from ensue.engine.results import Bundle
from ensue.errors import EnsueError
from ensue.fingerprint.files import FOLDER, MISSING
from ensue.records import Entry, Manifest, Record

if TYPE_CHECKING:
    from ensue.engine.session import Session

EXPENSIVE = 600  # seconds


class Room(NamedTuple):
    """Wait for a reservation. The answer is the cores and GPUs granted."""

    shape: Shape


class Redo(NamedTuple):
    """Wait while a task whose value was lost makes it again."""

    node: Node


# A step may also yield a node (wait until it has finished), a future, a job with its execution, or None (pause).
Steps = Generator[Any, Any, Any]


class Stepper:
    def __init__(self, session: Session) -> None:
        self._session, self._world, self._mode = session, session.world, session.request.mode
        self._twins: dict[str, Node] = {}  # by key: the task that is doing that work in this run
        self._former: dict[str, str] | None = None
        self._touched: set[str] = set()

    def step(self, node: Node) -> Steps:
        session, world = self._session, self._world
        while True:
            world.view(node)
            if node.name in self._touched:
                self._touched.discard(node.name)
                node.record = session.history.record(node.name)
            manifest = session.manifests.of(node)
            key, given = key_of(manifest), dict(node.deps)
            if (node.record is None or node.record.key != key) and not node.spec.options.get("always"):
                self._adopt(node, key)
            node.reasons = self._reasons(node, key, manifest)
            if not node.reasons:
                node.outcome, node.reasons = "up-to-date", ["nothing that it depends on has changed"]
                if self._mode == "verify":
                    from ensue.engine import verify

                    yield from verify.trial(self, session, Execution(session, node, key, manifest, given), node)
                return
            if self._mode == "dry":
                node.outcome, node.broken = "would-run", True
                node.reasons += ["the cache has its result"] * bool(
                    self._may_reuse(node, key) and self._local(node, key)
                )
                return
            if self._session.verifying and self._would_replace(node):
                raise EnsueError(f"it is due ({node.reasons[0]}), and verify changes no output; run it first")
            if self._mode == "accept" and node.name not in session.chosen:
                raise EnsueError(f"it is due ({node.reasons[0]}); accept it too, or run it first")
            if self._mode == "accept":
                finished = yield from self._accept(node, key, manifest)
            else:
                finished = yield from self._update(node, key, manifest, given)
            if finished:
                return

    def _would_replace(self, node: Node) -> bool:
        """Tell whether an edit has made it due, so that a run would put other outputs in place of those there."""
        record, graph = node.record, self._world.graph
        if not record or record.due or node.force or node.spec.options.get("always"):
            return False
        if any(graph[name].source.outcome in ("executed", "from-cache") for name in node.needs):
            return False
        return bool(record.entry.outputs) and not all(one.endswith(" is missing") for one in node.reasons)

    def _reasons(self, node: Node, key: str, manifest: Manifest) -> list[str]:
        always = node.spec.options.get("always") and node.name not in self._session.settled
        if always and self._mode != "accept":
            return ["it is an effect, and so runs every time" if node.spec.options.get("effect") else "it always runs"]
        left = bool(self._session.history.left(node.name))
        reasons = decide.reasons_to_run(node.record, key, manifest, left, self._world)
        for (leaf, _), need in zip(node.spec.needs, self._world.graph.needed(node) if reasons else (), strict=False):
            if need.spec.options.get("explains") and need.outcome != "up-to-date":
                reasons = [
                    one for was in reasons for one in (need.reasons if was == f"argument {leaf} changed" else [was])
                ]
        return [*filter(None, [node.force]), *reasons]

    def _adopt(self, node: Node, key: str) -> None:
        """A task that only has a new name takes over the record of its old one."""
        history, graph = self._session.history, self._world.graph
        if history.owned(node.name, node.record):
            return
        if self._former is None:
            gone = [name for name in history.tables["task"] if name not in graph]
            self._former = {record.key: name for name in gone if (record := history.record(name))}
        # One that has changed as well is known by its output files.
        files = [path for _, path, is_folder, _ in node.spec.outputs if not is_folder and self._former]
        old = self._former.get(key) or next(filter(None, map(history.owners.get, files)), None)
        if old is None or old in graph or history.left(old):
            return
        record = history.record(old)
        if record is None:
            return
        node.record = record._replace(parent=node.parent)
        if self._mode != "dry":
            self._session.workspace.pass_log(old, node.name)
            history.write(node.name, node.record)
            if record.entry.outputs:
                history.write(old, None)

    def _may_reuse(self, node: Node, key: str) -> bool:
        options, record = node.spec.options, node.record
        if node.force or options.get("always") or not options.get("cache", True):
            return False
        # An earlier success does not cancel a failure on the very same inputs.
        return not (record and record.due == FAILED and record.key == key and decide.holds(record.entry, self._world))

    def _usable(self, node: Node, entry: Entry, foreign: bool) -> bool:
        if foreign or entry.unsigned:
            from ensue.store.trust import allowed

            declared = [(path, is_folder) for _, path, is_folder, _ in node.spec.outputs]
            if (entry.unsigned and self._session.settings.cache_secret) or not allowed(entry, declared):
                return False
        for path, state in entry.outputs.items():
            other = self._world.maker(path)
            if other and other != node.name and state != FOLDER and self._world.is_claimed(path, other):
                return False
        return decide.holds(entry, self._world)

    def _local(self, node: Node, key: str) -> Entry | None:
        found = (entry for entry in self._session.store.entries(key) if self._usable(node, entry, False))
        return next(filter(self._session.results.is_complete, found), None)

    def _shared(self, node: Node, key: str) -> Steps:
        results = self._session.results
        for entry in (yield results.remote.entries(key)):
            if self._usable(node, entry, True) and (yield results.remote.fetch(entry)):
                results.save(Bundle("/", [], ""), key, entry, push=False)
                return entry
        return None

    def lock(self, node: Node) -> bool:
        """Try for a task's lock. Returns False, after which it must be decided anew, if another run is or was at it."""
        session = self._session
        if not session.locks.take(node.name):
            if node.name not in session.waited_for:
                session.waited_for.add(node.name)
                session.listener.say(f"waiting for another run, which is working on '{node.name}'")
            return False
        if touched := session.history.refresh():
            self._touched |= touched
            self._world.forget()
        if node.name in self._touched:
            session.locks.release(node.name)
            return False
        node.locked = True
        return True

    def _update(self, node: Node, key: str, manifest: Manifest, given: dict[str, Any]) -> Steps:
        session, options = self._session, node.spec.options
        twin = node if node.spec.outputs or options.get("effect") else self._twins.setdefault(key, node)
        if twin is not node:
            yield twin
            if twin.record and twin.outcome in ("executed", "from-cache") and not twin.record.entry.outputs:
                self._reuse(node, key, manifest, twin.record.entry, twin.record.due)
                decide.holds(twin.record.entry, self._world)
                return True
        if self._may_reuse(node, key):
            entry = self._local(node, key)
            if entry is None and session.settings.remote:
                entry = yield from self._shared(node, key)
            if entry is not None:
                if not self.lock(node):
                    yield None
                    return False
                if session.workspace.restore(node, entry):
                    self._reuse(node, key, manifest, entry, "")
                    return True
                session.unlock(node)
        record = node.record
        if (
            record
            and record.entry.origin.seconds > EXPENSIVE
            and all(one.endswith(decide.OUTSIDE) for one in node.reasons)
        ):
            if not session.listener.confirm(node):
                return (yield from self._accept(node, key, manifest))
        execution = Execution(session, node, key, manifest, given)
        granted = yield from self.reserve(node)
        if granted is None:
            return False
        execution.clear()
        execution.conclude((yield execution.job(*granted), execution))
        if node.outcome == "failed" and node.tries < options.get("retries", 0) and not session.stopping:
            node.tries += 1
            session.listener.say(
                f"'{node.name}' failed: {node.error}; try {node.tries + 1} of {options['retries'] + 1}"
            )
            node.outcome, node.broken, node.error, node.hints = "", False, "", []
            session.unlock(node)
            return False
        return True

    def reserve(self, node: Node) -> Steps:
        """Wait for the task's arguments, its reservation and its lock. None means that it must be decided anew."""
        session, results = self._session, []
        needs = list(self._world.graph.needed(node)) if node.spec.needs else []
        if session.settings.remote:
            records = [need.source.record for need in needs]
            for download in session.results.downloads(record.entry for record in records if record):
                if not (yield download):
                    break
        for need in needs:
            result = session.result_of(need)
            if result is None:
                yield Redo(need.source)
                return None
            results.append(result)
        shape = shape_of(node.spec.options)
        makers = self._world.graph.makers
        if not session.is_traced(node) and any(one[2] and len(makers.of(one[1])) > 1 for one in node.spec.outputs):
            shape = (session.capacity.jobs, *shape[1:])  # alone, so that what appears in a shared folder is its own
        cpus, gpus = yield Room(shape)
        if not self.lock(node) or any(
            tag == "file" and session.files.fresh(item)[1] == MISSING for tag, item in results
        ):
            session.unlock(node)
            yield None
            return None
        return results, min(cpus, node.spec.options.get("cpus", 1)), gpus

    def _reuse(self, node: Node, key: str, manifest: Manifest, entry: Entry, due: str) -> None:
        files = ""
        if "changes" in node.spec.options:
            from ensue.engine import incremental

            files = incremental.changes(node, manifest, self._world, True)[0]
        entry = entry._replace(inline={})
        self._record(node, Record(key, manifest, entry, "from-cache", tuple(node.reasons), due, node.parent, "", files))
        self._session.workspace.succeeded(node.name)
        node.outcome = "from-cache"

    def _record(self, node: Node, record: Record) -> None:
        node.record = record
        if not record.due:
            self._session.history.keep_sets(sets_of(record))
            self._session.history.write(node.name, record)
        decide.output_changes(record.entry.outputs, self._world)

    def _accept(self, node: Node, key: str, manifest: Manifest) -> Steps:
        """Take what is there as the task's current result."""
        session, world = self._session, self._world
        old = node.record.entry if node.record and node.record.outcome != "failed" else None
        if not node.spec.outputs and not (old and old.value):
            raise EnsueError("it has no outputs and no earlier result to accept; run it")
        if not self.lock(node):
            yield None
            return False
        found = set(session.history.owned(node.name, node.record))
        for _, path, is_folder, _ in node.spec.outputs:
            if world.files.fresh(path)[1] == MISSING:
                raise EnsueError(f"its output {path} is missing, so there is nothing to accept; run it")
            found |= {
                path,
                *(world.tree(path) if is_folder and not old and len(world.graph.makers.of(path)) == 1 else ()),
            }
        outputs = {path: state for path in sorted(found) if (state := world.files.fresh(path)[1]) != MISSING}
        observed = {one: world.state(one) for one in (old.observed if old else ())}
        with world.impersonal():
            earlier = [world.find_set(digest) or {} for digest in (old.sets if old else ())]
            sets = [session.history.intern({one: world.state(one) for one in keys}) for keys in earlier]
        origin = old.origin if old else session.origin(0.0)
        entry = Entry(observed, tuple(sets), outputs, old.value if old else None, origin, old.log if old else "")
        note = f"it was accepted by run {session.run}"
        self._record(node, Record(key, manifest, entry, "accepted", tuple(node.reasons), "", node.parent, note))
        decide.holds(entry, world)
        node.outcome, node.reasons = "up-to-date", [f"accepted, although {reason}" for reason in node.reasons]
        return True
