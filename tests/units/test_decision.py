"""`Checker.decide` gives typed reasons and all that it consulted, and changes nothing."""

import pytest

from ensue.reasons import Reason, Why


@pytest.fixture
def decide(project, opened):
    project.write("declared", "1")
    project.write("script.sh", 'cat hidden; echo "$FLAVOUR"')
    project.write("hidden", "1")
    project.declare('sh("sh script.sh > {o}", i=Path("declared"), o=out("o"))')

    def decide():
        with opened() as build:
            task = build.open().project.graph["o"]
            return build.checker.decide(task, build.checker.declaration(task), build.project.history.record("o"))

    return decide


def test_a_new_task_is_due_and_deciding_leaves_it_so(decide, project):
    assert decide().reasons == decide().reasons == [Reason(Why.NEVER_RAN)]
    assert not (project / "o").exists()


def test_it_names_all_that_the_answer_rests_on(decide, project):
    project.build()
    decision = decide()
    assert decision.reasons == []
    assert {"declared", "hidden", "script.sh", "o"} <= decision.consulted.paths.keys()
    assert decision.given.paths.keys() == {"declared"}


@pytest.mark.parametrize(
    "path, kind, subject, has_new_key",
    [
        ("declared", Why.CHANGED, "input i (declared)", True),
        ("hidden", Why.CHANGED, "file hidden", False),
        ("o", Why.OUTPUT_CHANGED, "o", False),
    ],
)
def test_each_edit_has_its_reason(decide, project, path, kind, subject, has_new_key):
    project.build()
    before = decide()
    project.write(path, "2")
    after = decide()
    assert after.reasons == [Reason(kind, subject)]
    assert (after.key != before.key) == has_new_key
    assert project.read(path) == "2"


def test_a_variable_counts_if_a_file_that_was_read_names_it(decide, project, monkeypatch):
    project.build()
    monkeypatch.setenv("UNRELATED", "x")
    assert decide().reasons == []
    monkeypatch.setenv("FLAVOUR", "mint")
    assert decide().reasons == [Reason(Why.CHANGED, "variable FLAVOUR")]
