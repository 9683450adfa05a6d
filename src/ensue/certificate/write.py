"""Reads from the last certificate which tasks a change concerns, and writes the next one.

A *user* of a path or a variable is a task of the plan, a shared set, the plan itself, or all added tasks together.
"""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from ensue.certificate import check
from ensue.certificate.check import Check, Head
from ensue.certificate.covered import Covered, Untouched
from ensue.certificate.rows import PathRows, Rows, add_user, merge_row
from ensue.execute.job import Result
from ensue.fingerprint import signature
from ensue.fingerprint.files import Files
from ensue.formats import frames
from ensue.frontends.loader import keep_newest
from ensue.observe.observer import Observer
from ensue.observe.view import Consulted
from ensue.paths import HISTORY
from ensue.plan.task import Task, TaskResult

# No task's name holds a control character.
_SET, _PLAN, _ADDED = "\1", "\2plan", "\2added"
_MOST_VARYING = 200
_MOST_EDITED = 16
_MOST_AMENDMENTS = 16  # An idle run reads them all.


class Tail(NamedTuple):
    """The part of a certificate that only a run with work to do reads."""

    plan: str = ""  # The stamp of the plan.
    plan_paths: dict[str, int] = {}  # The project's paths on which that rests.
    left_out: set[str] = set()  # The plan's tasks that the call did not need. The others are up to date.
    added: set[str] = set()  # The tasks that others have added.
    roots: set[str] = set()  # The plan's tasks that add others.
    feeders: set[str] = set()  # Those, and the plan's tasks that added ones need.
    shown: dict[str, list[str]] = {}  # The names under which a task is reported, where that is not just its own.
    followers: dict[str, list[str]] = {}  # The tasks that read each task's by-products without depending on it.
    path_users: list[bytes] = []
    variable_users: dict[str, set[str]] = {}
    pushed: bool = False  # The shared cache was offered all its results.
    sets: set[str] = set()  # The shared sets whose paths and variables are listed.


class Certifier:
    def __init__(self, call: bytes, last: Check | None) -> None:
        """Without `call`, no certificate is kept."""
        self._call, self.is_kept = call, bool(call)
        self.varying: frozenset[str] = frozenset()
        self._edited: list[str] = []
        self.forget()
        if last:
            changed = [] if last.new_variables else last.paths[:_MOST_EDITED]
            edited = [f"{folder}/{name}" for folder, name in changed]
            self._edited = list(dict.fromkeys([*edited, *last.head.edited]))[:_MOST_EDITED]
            known = last.head.varying if len(last.head.varying) < _MOST_VARYING else frozenset()
            self.varying = known | last.new_variables
            if not last.new_variables:
                self._read(last)

    def forget(self) -> None:
        """Trust nothing of the last certificate."""
        self._old = Tail()
        self._old_head: Head | None = None
        self.covered = Covered((), set())  # The plan's tasks that are known to be up to date.
        self._suspects: set[str] = set()
        self._changed_paths: dict[str, list[str]] = {}  # For each suspect that nothing but its own paths has reached.
        self._partly_checked: set[str] = set()  # The suspects whose other paths were taken on trust.
        self._perhaps_touched: list[tuple[str, str]] = []  # Paths with new signatures, on which only tasks rest.
        self._paths = PathRows([], [])
        self._variables: Rows = {}
        self._new_paths: Rows = {}
        self._new_variables: Rows = {}
        self._sets: set[str] = set()
        self._shown: dict[str, list[str]] = {}
        self._due: set[str] = set()

    def _read(self, last: Check) -> None:
        head, found = last.head, frames.read(check.path_for(self._call), skip=1)
        if not found or found[0][:2] != ("tail", [*head.runs_before, head.run][0]):
            return
        self._old, self._old_head = Tail(*found[0][2:]), head
        self._paths = PathRows(head.folders, self._old.path_users)
        self._variables = {name: [state, *self._old.variable_users[name]] for name, state in head.variables.items()}
        self._suspects = set(head.due)
        for name in last.variables:
            self._suspects.update(self._variables.pop(name)[1:])
        for folder, name in last.paths:
            users = self._paths.block_of(folder, name)[name][1:]
            if any(user == _PLAN or user[0] == _SET for user in users):
                self._suspects.update(self._paths.block_of(folder, name).pop(name)[1:])
            else:
                self._perhaps_touched.append((folder, name))

    def _compare_contents(self, files: Files) -> None:
        """A file that was only touched, as by a switch to another branch and back, concerns none of its users."""
        for folder, name in self._perhaps_touched:
            path, rows = name if folder == "." else f"{folder}/{name}", self._paths.block_of(folder, name)
            if signed := files.new_signature_if_same(path, rows[name][0]):
                rows[name][0] = signed
                continue
            for user in rows.pop(name)[1:]:
                if user not in self._suspects:
                    self._changed_paths.setdefault(user, []).append(path)
        self._suspects.update(self._changed_paths)

    @property
    def vouched_plan(self) -> str:
        """The stamp of a plan that is known to be current."""
        return "" if _PLAN in self._suspects else self._old.plan

    def has_plan_changed(self) -> bool:
        """Look again at the project's paths on which the vouched plan rests."""
        return signature.of_names(list(self._old.plan_paths)) != list(self._old.plan_paths.values())

    def narrow(self, observer: Observer, pushes: bool) -> bool:
        """Stop trusting the tasks that the changes reach. Returns False if none can be trusted."""
        graph, old = observer.project.graph, self._old
        sets = [user[1:] for user in self._suspects if user[0] == _SET]
        is_usable = old.plan == graph.plan.basis.stamp and (old.pushed or not pushes)
        # Another run may have written history since the certificate was read.
        is_usable &= self._old_head is not None and self._old_head.history == signature.of_path(HISTORY)
        if not is_usable or any(observer.set_differences(observer.view(None), digest) for digest in sets):
            self.forget()
            return False
        self._sets.update(sets)
        self._compare_contents(observer.project.files)
        todo = [user for user in self._suspects if user[0] != _SET and user != _PLAN]
        for name in todo:
            following = list(old.roots if name == _ADDED else graph[name].users)
            following += old.followers.get(name, ())
            if name in old.feeders:
                following.append(_ADDED)
            todo += [one for one in following if one not in self._suspects]
            self._suspects.update(following)
            for one in following:
                self._changed_paths.pop(one, None)
        self.covered = Covered(graph.plan.tasks, old.left_out.union(name for name in todo if name != _ADDED))
        return True

    def vouches_for_all_but(self, name: str, outputs: Container[str]) -> bool:
        """Tell whether only these paths have changed of all that a task rests on. It says so only once for a task."""
        changed = self._changed_paths.pop(name, None)
        if changed is None or not all(path in outputs for path in changed):
            return False
        self._partly_checked.add(name)
        return True

    def _kept_added(self) -> Tail:
        """Return the old tail if what it says of added tasks still holds."""
        return Tail() if _ADDED in self._suspects else self._old

    @property
    def untouched(self) -> Untouched:
        return Untouched(self.covered, self._kept_added().added, self._old.shown)

    def decided(self, task: Task, result: TaskResult, consulted: Consulted) -> None:
        if self.is_kept:
            user = _ADDED if task.parent else task.name
            self._add(user, consulted)
            if result.due or task.spec.options.always:
                self._due.add(user)
            if (names := task.shown_as(False)) != [task.name]:
                self._shown[task.name] = names

    def wrote(self, written: Iterable[str]) -> None:
        pass

    def _add(self, user: str, consulted: Consulted) -> None:
        add_user(self._new_paths, consulted.paths, user)
        add_user(self._new_variables, consulted.variables, user)
        self._sets |= consulted.sets

    def write(
        self,
        observer: Observer,
        decided: list[Task],
        plan: Consulted | None,
        environment: dict[str, str],
        answers: dict[str, Result],
        pushed: bool,
    ) -> None:
        """Certify the tasks decided in this run, with those that the last certificate still covers."""
        project = observer.project
        # One set may rest on thousands of paths. If none of them has changed, their rows stay as they are.
        self._sets = {one for one in self._sets if one not in self._old.sets or _SET + one in self._suspects}
        for digest in list(self._sets):
            if not observer.still_holds(digest):
                return
            self._add(_SET + digest, observer.consulted_by_set(digest))
        if plan is not None:
            self._add(_PLAN, plan)
        for name, (tag, file) in answers.items():
            if tag == "file":
                add_user(
                    self._new_paths,
                    {file: project.files.look(file)[0]},
                    project.ownership.planned_ancestor(name) or _ADDED,
                )
        self._merge(project.files.settle(), has_plan=plan is not None)
        tail = self._tail(observer, decided, plan)._replace(pushed=pushed)
        task_count = len(project.graph.plan.tasks) - len(tail.left_out) + len(tail.added)
        is_refused = project.settings.trace and observer.probe.untraced_because()
        holds_a_secret = any(task.result and task.result.secret for task in decided)
        head = {
            "call": self._call,
            "run": project.run,
            "history": signature.of_path(HISTORY),
            "boot": signature.boot(),
            "confinement": check.confinement() if is_refused else None,
            "variables": {name: row[0] for name, row in self._variables.items()},
            "environment": environment,
            "varying": self.varying,
            "edited": dict(zip(self._edited, signature.of_names(self._edited), strict=True)),
            "task_count": task_count + sum(len(names) - 1 for names in tail.shown.values()),
            "due": list(self._due),
            "answers": {} if self._due and holds_a_secret else answers,
        }
        if not self._amend(head, tail):
            self._write_whole(head, tail)

    def _amend(self, head: dict[str, Any], tail: Tail) -> bool:
        """Append what is new to the last certificate, if that has the same paths and users. Tells whether it has."""
        old = self._old_head
        if old is None or len(old.runs_before) >= _MOST_AMENDMENTS or tail != self._old:
            return False
        signatures = self._paths.new_signatures()
        if signatures is None:
            return False
        fields = {name: value for name, value in head.items() if value != getattr(old, name)}
        fields["runs_before"] = [*old.runs_before, old.run]
        with open(check.path_for(self._call), "ab", buffering=0) as file:
            file.write(frames.frame((old.run, fields, signatures)))
        return True

    def _write_whole(self, head: dict[str, Any], tail: Tail) -> None:
        folders, path_users = self._paths.encoded()
        path_count = sum(names.count("\0") + 1 for _, names, _ in folders)
        head = {**head, "runs_before": [], "folders": folders, "path_count": path_count}
        path, tail = check.path_for(self._call), tail._replace(path_users=path_users)
        frames.replace(path, frames.frame(head), [frames.frame(("tail", head["run"], *tail))])
        keep_newest(path.rpartition("/")[0])

    def _merge(self, unvouched: set[str], has_plan: bool) -> None:
        for path in unvouched & self._new_paths.keys():
            self._new_paths[path][0] = signature.UNKNOWN
        redone = self._suspects - self._partly_checked
        redone |= {_SET + digest for digest in self._sets} | ({_PLAN} if has_plan else set())
        self._paths.merge(self._new_paths, redone)
        for name, row in self._new_variables.items():
            merge_row(self._variables, name, row, redone)

    def _tail(self, observer: Observer, decided: list[Task], plan: Consulted | None) -> Tail:
        old, kept = self._old, self._kept_added()
        plan_tasks = observer.project.graph.plan.tasks
        added = kept.added.union(task.name for task in decided if task.parent)
        roots = {*kept.roots, *(task.name for task in decided if task.returned and not task.parent)}
        needed = {name for task in decided for name in (*(task.needs if task.parent else ()), task.returned)}
        left_out = self.covered.left_out_of(plan_tasks).difference(task.name for task in decided)
        covered = Covered(plan_tasks, left_out)
        followers = {name: list(names) for name, names in old.followers.items()}
        for task in decided:
            for name in task.result.after if task.result else ():
                producer, reader = name if name in covered else _ADDED, _ADDED if task.parent else task.name
                if reader not in followers.setdefault(producer, []):
                    followers[producer].append(reader)
        shown = {name: names for name, names in old.shown.items() if name in covered or name in added}
        return Tail(
            plan=observer.project.graph.plan.basis.stamp,
            plan_paths={path: one for path, one in plan.paths.items() if path[0] != "/"} if plan else old.plan_paths,
            left_out=left_out,
            added=added,
            roots=roots,
            feeders={*kept.feeders, *roots, *(name for name in needed if name in covered)},
            shown=shown | self._shown,
            followers=followers,
            sets=old.sets | self._sets,
            path_users=old.path_users,
            variable_users={name: set(row[1:]) for name, row in self._variables.items()},
        )
