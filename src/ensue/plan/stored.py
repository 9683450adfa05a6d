"""The plan on disk: a table of sections and tasks, each of which is decoded only by those who need it."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from ensue import observations, paths
from ensue.errors import EnsueError
from ensue.formats import codec, frames
from ensue.formats.table import Table, TableWriter
from ensue.plan import validate
from ensue.records import Manifest, Observed
from ensue.spec import TaskSpec

PLANS = f"{paths.STATE}/plans"
FORMAT = 3  # Plans are private to one version of Ensue; this is part of each one's name.


class Code(NamedTuple):
    """The fingerprint of a function."""

    parts: Manifest
    covered: dict[str, str]  # The project's modules that it accounts for, with their digests.
    sees_import: bool  # What the build file read as it was imported counts for it.


class Basis(NamedTuple):
    """What a plan rests on. It is written once the frontend has finished."""

    stamp: str  # It is new for each planning.
    observed: Observed
    environment: dict[str, str]  # The state of every variable.


def write_plan(path: str, specs: list[TaskSpec], blobs: dict[str, bytes], more: dict[str, Any]) -> None:
    """Check the tasks, and write their plan. `more` may give `codes`, `params`, `param_data` and `goal`."""
    layout = validate.checked(specs)
    writer = TableWriter(path)

    def add(data: object) -> int:
        return writer.add(frames.encode(data))

    rows = {}
    for spec in specs:
        rows[spec.name] = add((codec.encode_spec(spec), layout.needs[spec.name], layout.users.get(spec.name, [])))
    sections = {
        "codes": {},
        "params": {},
        "param_data": {},
        "goal": "",
        **more,
        "specs": rows,
        "names": layout.names,
        "defaults": [spec.name for spec in specs if spec.options.default],
        "producers": layout.producers.flat(),
        "hidden": {spec.name for spec in specs if spec.traits.hidden},
        "temporary": {one.path: spec.name for spec in specs for one in spec.outputs if one.temporary},
        "stand_ins": {name: spec.name for spec in specs for name in spec.traits.reports},
        "secrets": sorted({(one.name, one.default or "") for spec in specs for one in spec.variables if one.secret}),
        "blobs": {digest: add(data) for digest, data in blobs.items()},
    }
    writer.save({name: add(section) for name, section in sections.items()})


class Plan:
    """An open plan. The empty one stands in until the real one is loaded."""

    def __init__(self, table: Table | None, basis: Basis, later_frames: list[Any], path: str = "") -> None:
        self.table, self.basis, self.path = table, basis, path
        self.later_frames = later_frames  # The fingerprints that later runs added.
        self._decoded: dict[str, Any] = {}

    @staticmethod
    def empty() -> Plan:
        return Plan(None, Basis("", {}, {}), [])

    @staticmethod
    def read(path: str) -> Plan | None:
        try:
            table = Table(path)
        except OSError:
            return None
        found = table.frames(table.end)[0] if table.head else []
        if not found or not isinstance(found[0], tuple):
            return None
        return Plan(table, Basis(*found[0]), found[1:], path)

    def preload(self) -> None:
        """Decode the large sections ahead of time."""
        for name in ("specs", "defaults", "codes", "names", "producers"):
            self._section(name)

    def _section(self, name: str) -> Any:
        if name not in self._decoded:
            self._decoded[name] = self._row(self.table.head[name]) if self.table else {}
        return self._decoded[name]

    def _row(self, row: int) -> Any:
        found = self.table and self.table.load(row)
        if found is None:  # The loader finds all damage but the disk's own decay.
            paths.remove_tree(PLANS)
            raise EnsueError("the disk has damaged the stored plan, which is now removed; run again")
        return found

    @property
    def tasks(self) -> dict[str, int]:
        """The names of all tasks, in the order declared."""
        return self._section("specs")  # type: ignore[no-any-return]

    @property
    def defaults(self) -> list[str]:
        return self._section("defaults")  # type: ignore[no-any-return]

    @property
    def hidden(self) -> set[str]:
        return self._section("hidden")  # type: ignore[no-any-return]

    @property
    def temporary(self) -> dict[str, str]:
        """The task that makes each temporary output."""
        return self._section("temporary")  # type: ignore[no-any-return]

    @property
    def stand_ins(self) -> dict[str, str]:
        """For each name that another task reports for, that task."""
        return self._section("stand_ins")  # type: ignore[no-any-return]

    @property
    def params(self) -> dict[str, str]:
        return self._section("params")  # type: ignore[no-any-return]

    @property
    def param_data(self) -> dict[str, Any]:
        """The value of each parameter, as data that JSON can hold."""
        return self._section("param_data")  # type: ignore[no-any-return]

    @property
    def goal(self) -> str:
        """The ident of the task that `ensue.run` was given, if any."""
        return self._section("goal") or ""

    @property
    def includes(self) -> list[str]:
        """The folders of the sub-projects."""
        return self._section("includes") if self.table and "includes" in self.table.head else []

    @property
    def secrets(self) -> list[tuple[str, str]]:
        """The name and default of each declared secret."""
        return self._section("secrets") or []

    @cached_property
    def modules(self) -> list[str]:
        """The project's Python files that were read to make it."""
        read = [key[1:] for key in self.basis.observed if key[0] == observations.READ]
        return [path for path in read if path.endswith(".py") and paths.inside(path)]

    @property
    def has_functions(self) -> bool:
        return bool(self._section("codes"))

    def code(self, reference: str | bytes) -> Code | None:
        found = self._section("codes").get(reference)
        return Code(*found) if found else None

    def blob(self, digest: str) -> bytes:
        return self._row(self._section("blobs")[digest])  # type: ignore[no-any-return]

    def task(self, name: str) -> tuple[TaskSpec, tuple[str, ...], list[str]]:
        """Return a task's spec, the tasks that it needs, and those that need it."""
        flat, needs, users = self._row(self.tasks[name])
        return codec.decode_spec(flat), needs, users

    def take_names(self) -> dict[str, str]:
        """Return each task's name by its ident. The caller may add to it."""
        names: dict[str, str] = self._section("names")
        del self._decoded["names"]
        return names

    def take_producers(self) -> validate.Producers:
        """Return the declared outputs. The caller may add to them."""
        producers = validate.Producers(*self._section("producers"))
        del self._decoded["producers"]
        return producers
