"""`kind_of` and `sort_files`, on facts and traces that are written out here."""

import pytest

from ensue.execute.job import Trace
from ensue.fingerprint.states import MISSING
from ensue.observe.classify import Start, sort_files
from ensue.project.file_kinds import FileFacts, FileKind, kind_of

CREATED = FileFacts(created=True)


@pytest.mark.parametrize(
    "path, facts, is_tracked, kind",
    [
        ("a", FileFacts(declared=True), True, FileKind.OUTPUT),
        ("out/a.lock", CREATED._replace(in_output_folder=True), False, FileKind.OUTPUT),
        ("out/a", FileFacts(in_output_folder=True), False, FileKind.USERS),
        ("a", CREATED, False, FileKind.BY_PRODUCT),
        ("a", CREATED, True, FileKind.USERS),
        ("a", CREATED._replace(changed_since=True), False, FileKind.USERS),
        ("a-wal", CREATED._replace(beside_users_database=True), False, FileKind.USERS),
        ("package-lock.json", CREATED, False, FileKind.USERS),
        ("lib/go.sum", CREATED, False, FileKind.USERS),
        (".git/a", CREATED, False, FileKind.USERS),
        ("a", CREATED._replace(only_appended=True), False, FileKind.LOG),
        ("work/a", FileFacts(in_state=True), False, FileKind.STATE),
        ("work/a", FileFacts(in_state=True), True, FileKind.USERS),
    ],
)
def test_kinds(path, facts, is_tracked, kind):
    assert kind_of(path, facts, lambda _: is_tracked) is kind


def test_a_trace_is_sorted_without_touching_the_disk(project, opened):
    project.declare('sh("true", d=out_dir("site")).options(name="t")')
    names = ["site/page", "side", "run.log", "formatted", "replaced", "source", "cache/CACHEDIR.TAG", "cache/x"]
    for name in names:
        project.write(name, name)
    older = "0" * 64
    with opened() as build:
        view = build.checker.observer.view(build.open().project.graph["t"])
        read = {"rsource": build.project.files.state("source"), "rformatted": older, "sside": 0}
        written = dict.fromkeys(["site/page", "side", "run.log", "cache/x"], MISSING)
        written |= {"formatted": older, "replaced": older}
        found = sort_files(view, Trace({"task": read}, written, appended={"run.log"}, probed={"side"}), Start())
    assert (found.made, found.probed, found.logs) == (["site/page", "side"], ["side"], ["run.log"])
    assert (found.edited, list(found.overwritten), found.state) == (["formatted"], ["replaced"], {"cache"})
    assert found.in_project.keys() == {"rsource", "rreplaced"}
    assert [project.read(name) for name in names] == names
