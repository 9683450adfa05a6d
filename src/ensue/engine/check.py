"""Why a task is due. Runs, dry runs, `why` and `--watch` all ask here, and nothing here changes anything."""

from typing import NamedTuple

from ensue import variables
from ensue.engine import manifest as manifests
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.formats import labels
from ensue.frontends.hosts import Hosts
from ensue.observe.observer import Observer
from ensue.observe.variables import Reach, VariableCheck
from ensue.observe.view import Consulted, View
from ensue.plan.task import Task
from ensue.project.file_kinds import FileKind, is_lock_file
from ensue.reasons import Reason, Why, shortened
from ensue.records import Entry, Key, Manifest, Record
from ensue.spec import Command, Function

_CONTAINER_PROGRAMS = frozenset({"apptainer", "singularity", "bwrap", "unshare", "chroot"})
_NEVER_RAN = Reason(Why.NEVER_RAN)


class Decision(NamedTuple):
    key: Key
    manifest: Manifest
    reasons: list[Reason]  # Why the task is due; empty if it is up to date.
    consulted: Consulted  # All that the answer rests on.
    given: Consulted  # The part of that on which the manifest rests.
    is_vouched: bool = False  # The manifest is the last record's, on a certificate's word, and so `given` is empty.
    refuted: Entry | None = None  # The last record's entry, if something that it observed is different now.


class Checker:
    """Decides for the tasks that run on one machine."""

    def __init__(self, observer: Observer, hosts: Hosts) -> None:
        self.observer, self._project, self._hosts = observer, observer.project, hosts
        self.manifests = manifests.Manifests(observer, hosts)
        self.variables = VariableCheck(observer)
        self._has_container: dict[str, bool] = {}  # By the digest of a set of observations.

    def declaration(self, task: Task) -> Decision:
        """Work out the manifest and the key. The decision has no reasons yet."""
        view = self.observer.view(task)
        manifest = self.manifests.of(task, view)
        return Decision(manifests.key_of(manifest), manifest, [], view.consulted, view.consulted)

    def vouched(self, task: Task, record: Record) -> Decision:
        """Decide for a task of which a certificate shows that nothing has changed but its outputs."""
        view = self.observer.view(task)
        reasons = shortened(self.output_changes(view, record))
        return Decision(record.key, record.manifest, reasons, view.consulted, Consulted(), is_vouched=True)

    def decide(self, task: Task, declared: Decision, record: Record | None) -> Decision:
        """Compare a task with its last record."""
        view = self.observer.view(task)
        view.consulted.add(declared.given)
        is_unfinished = self._project.history.has_unfinished(task.name)
        refuted = None
        if record is None:
            reasons = [Reason(Why.CUT_SHORT) if is_unfinished else _NEVER_RAN]
        else:
            reasons = self._changes_since(record, task, view, declared)
            if reasons and record.key == declared.key and reasons[0].kind is not Why.PROJECT_MOVED:
                refuted = record.entry
            if record.due or is_unfinished:
                reasons.append(record.due or Reason(Why.CUT_SHORT))
            reasons = shortened(reasons + self.output_changes(view, record))
        return Decision(declared.key, declared.manifest, reasons, view.consulted, declared.given, refuted=refuted)

    def _changes_since(self, record: Record, task: Task, view: View, declared: Decision) -> list[Reason]:
        if record.key != declared.key and record.key != self.manifests.released_key(declared.manifest):
            changes = list(manifests.changes(record.manifest, declared.manifest, self._project.find_set))
            return changes or [Reason(Why.NOT_ON_RECORD)]
        return self.misfits(task, view, record.entry, declared, record.key)

    def misfits(self, task: Task, view: View, entry: Entry, declared: Decision, key: Key) -> list[Reason]:
        """Say which of the things that an entry observed are different now. `key` is the one that it came under."""
        found = self.observer.reasons(view, entry.observed, entry.sets)
        if entry.place not in ("", self._project.root, view.machine.place):
            found.append(Reason(Why.PROJECT_MOVED, entry.place))
        for path, before in entry.amended.items():
            claim = self._project.ownership.upstream_claim(path, task) if before else None
            if before and (claim is None or claim.state != before):
                found.append(Reason(Why.CHANGED, f"file {path}"))
        for path in map(view.machine.places.local, entry.left_outside):
            if view.look(path) == MISSING:  # It is not stored, so only the task can make it again.
                found.append(Reason(Why.OUTPUT_MISSING, path))
        if not entry.environment and not entry.unread and self._ran_in_a_container(entry):
            found.append(Reason(Why.NOT_ON_RECORD))
        if found:
            return found
        differing = self.variables.differing_from(entry)
        if differing is None:
            return [Reason(Why.NOT_ON_RECORD)]
        if key != declared.key:  # That key covers them.
            differing -= manifests.RELEASED_IN_EVERY_KEY
        counting = self.counting_variables(task, view, entry, declared.manifest, differing)
        return [Reason(Why.CHANGED, f"variable {name}") for name in sorted(counting & differing)]

    def _ran_in_a_container(self, entry: Entry) -> bool:
        """The first release did not follow a task's own mounts, so such an entry of its lacks files."""
        for digest in entry.sets:
            if digest not in self._has_container:
                names = {key[1:].rpartition("/")[2] for key in self._project.find_set(digest) or ()}
                self._has_container[digest] = not _CONTAINER_PROGRAMS.isdisjoint(names)
        return any(self._has_container[digest] for digest in entry.sets)

    def counting_variables(
        self, task: Task, view: View, entry: Entry, manifest: Manifest, names: frozenset[str] = frozenset()
    ) -> set[str]:
        """Return which of these variables count for a task, and which of those that have varied lately."""
        names |= self.variables.varying
        return self.variables.counting(view, self.reach(task, entry, manifest), names) if names else set()

    def reach(self, task: Task, entry: Entry, manifest: Manifest) -> Reach:
        spec = task.spec
        inputs, exempt = {}, {*variables.IN_EVERY_KEY, *spec.options.set_variables}
        for label, state in manifest.items():
            if labels.is_input(label):
                inputs[labels.input_in(label)[1]] = state
            elif name := labels.variable_in(label):
                exempt.add(name)
        exempt.update([one.name for one in spec.variables if one.secret])
        if spec.options.gpus is not None or spec.traits.device:
            exempt.add("CUDA_VISIBLE_DEVICES")
        texts = [spec.action.text if isinstance(spec.action, Command) else "", *spec.options.wrap]
        texts += _texts_in(list(spec.tree.values()))
        reach = Reach(entry.observed, entry.sets, "\n".join(texts), inputs, exempt=frozenset(exempt))
        if not isinstance(spec.action, Function):
            return reach
        modules = [*self._project.graph.plan.modules, *self._hosts.code(spec.action.reference).covered]
        return reach._replace(modules=modules, script=self._hosts.source.payload)

    def output_changes(self, view: View, record: Record) -> list[Reason]:
        assert view.task
        ownership, name, found = self._project.ownership, view.task.name, []
        for path, made in record.entry.outputs.items():
            now = view.look(path)
            if now == made or (now != MISSING and ownership.is_amended(path, by_other_than=name)):
                continue
            if now == MISSING:
                found.append(Reason(Why.OUTPUT_MISSING, path))
            elif ownership.is_output_of(name, path):
                found.append(Reason(Why.OUTPUT_CHANGED, path))
            else:
                found.append(Reason(Why.CHANGED, f"file {path}"))
        return found

    def obstacle(self, task: Task, entry: Entry) -> str:
        """Return a path at which an entry cannot be restored, because another task or the user has a file there."""
        ownership, files = self._project.ownership, self._project.files
        record, probed = self._project.history.record(task.name), set(entry.probed)
        declared = {output.path for output in task.spec.outputs}
        for path, state in entry.outputs.items():
            if state == FOLDER or path in declared or path in entry.amended:
                continue
            other = ownership.producer(path)
            if other and other != task.name and ownership.is_settled(path, other):
                return path
            if ownership.is_output_of(task.name, path):
                continue
            now = files.fresh(path)[1]
            claim = ownership.claim(task.name, path) if now == MISSING else ownership.current_claim(path)
            is_users = ownership.kind(path, claim) is not FileKind.BY_PRODUCT if claim else now != MISSING
            if now == MISSING:  # Removing a lock file is how people ask for a new one.
                if is_users and record and is_lock_file(path):
                    return path
            elif is_users and (now != state or path in probed):
                return path
        for portable, state in entry.left_outside.items():  # A hit would leave there what some other run has written.
            if files.fresh(path := self.observer.probe.machine.places.local(portable))[1] != state:
                return path
        return ""


def _texts_in(nodes: list[object]) -> list[str]:
    """Return the strings in trees of arguments."""
    found = []
    for node in nodes:  # It grows as it goes.
        if type(node) is str:
            found.append(node)
        elif type(node) is tuple and node[0] in ("list", "tuple", "set", "dict", "object", "words"):
            nodes += node[-1]
    return found
