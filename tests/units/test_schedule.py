"""The scheduler, with work that only notes what it is asked."""

import time

import pytest

from ensue.engine import schedule, waits
from ensue.engine.resources import LocalCapacity, Pools
from ensue.formats.table import Table
from ensue.plan.graph import Graph
from ensue.plan.stored import Basis, Plan, write_plan
from ensue.plan.task import TaskResult
from ensue.records import Outcome
from ensue.spec import Command, Resources, TaskSpec


class Work:
    stops_asked = 0

    def __init__(self, seconds=(), failing=(), resources=Resources()):  # noqa: B008
        self.seconds, self.failing, self.resources = dict(seconds), failing, resources
        self.capacity, self.started, self.running, self.most = LocalCapacity(2), [], 0, 0

    def estimate(self, task):
        return self.seconds.get(task.name, 1.0)

    def steps(self, task, forced):
        yield waits.Reserve(self.capacity, self.resources)
        self.started.append(task.spec.name)
        self.running += 1
        self.most = max(self.most, self.running)
        yield waits.Pause()
        self.running -= 1
        return TaskResult(Outcome.FAILED if task.name in self.failing else Outcome.EXECUTED)

    def learned_needs(self, task):
        return ()

    def nothing(self, *_):
        return None

    known_result = finished = tick = wait = wake = recall = stop_tasks = nothing


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_TICK", 0)

    def run(needs, work, keep_going=False):
        """`needs` gives, for each task, the letters of those that it needs. Returns the outcomes."""
        specs = [TaskSpec(name, name, Command(""), needs=[(one, one) for one in needs[name]]) for name in needs]
        write_plan(str(tmp_path / "plan"), specs, {}, {})
        graph = Graph(Plan(Table(str(tmp_path / "plan")), Basis("", {}, {}), []), 10, lambda _: None)
        one = schedule.Schedule(graph, work, work, Pools({}), keep_going, time.monotonic)
        one.want(needs)
        one.run()
        return {name: graph[name].result.outcome.value for name in needs}

    return run


def test_the_longest_path_goes_first(run):
    work = Work({"c": 10.0}, resources=Resources(cpus=2))
    run({"a": "", "b": "", "c": "b"}, work)
    assert work.started == ["b", "c", "a"]


@pytest.mark.parametrize("resources, most", [(Resources(), 2), (Resources(pools=(("db", 1),)), 1), (Resources(9), 1)])
def test_cores_and_pools_bound_what_runs_together(run, resources, most):
    work = Work(resources=resources)
    assert set(run(dict.fromkeys("abcde", ""), work).values()) == {"executed"}
    assert work.most == most


@pytest.mark.parametrize("keep_going, other", [(False, "skipped"), (True, "executed")])
def test_a_failure_skips_what_needs_it(run, keep_going, other):
    work = Work(failing="a", resources=Resources(cpus=2))
    assert run({"a": "", "b": "a", "c": ""}, work, keep_going) == {"a": "failed", "b": "skipped", "c": other}


def test_a_graph_past_the_thresholds_keeps_its_order(run, monkeypatch):
    monkeypatch.setattr(schedule, "MANY", 2)
    monkeypatch.setattr(schedule, "AHEAD", 1)
    needs, work = {**dict.fromkeys("abcdef", ""), "g": "abc", "h": "gdef"}, Work()
    assert set(run(needs, work).values()) == {"executed"}
    assert all(work.started.index(one) < work.started.index(name) for name in needs for one in needs[name])
