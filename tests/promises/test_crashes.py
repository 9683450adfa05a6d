"""A run is killed at random moments, and the next one is right each time. CRASHES sets how many."""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import time

from promises.pipelines import SOURCES, Pipeline, Task
from promises.processes import kill_tree, working_in
from scratch import eventually

TASKS = [
    Task("a", "a", True, "file", (("declared", "fixed/0"), ("undeclared", "notes/0")), 0, True, False),
    Task("b", "b", False, "value", (("handle", "a"), ("helper", "first")), 0, False, False),
    Task("c", "c", True, "site", (("handle", "b"), ("glob", "")), 0, True, False),
    Task("d", "d", False, "site", (("side", "a"), ("folder", "")), 0, True, False),
    Task("e", "e", False, "mirror", (("variable", ""),), 0, False, False),
    Task("f", "f", False, "handles", (("handle", "c"), ("handle", "d"), ("handle", "e")), 0, False, False),
    Task("g", "g", True, "file", (("handle", "f"), ("path", "a")), 0, False, False),
]
WAYS = {
    "engine": subprocess.Popen.kill,
    "everything": lambda process: kill_tree(process.pid),
    "SIGINT": lambda process: process.send_signal(signal.SIGINT),
    "SIGTERM": subprocess.Popen.terminate,
}


def test_the_run_after_a_crash_is_right(project):
    chance, model, counts, precious = random.Random(0), Pipeline(), collections.Counter(), set()
    model.tasks = {task.id: task for task in TASKS}
    model.files = {path: "first\n" for paths in SOURCES.values() for path in paths}
    written, durations = {}, collections.defaultdict(lambda: 0.5)
    for round in itertools.count():
        if counts.total() >= int(os.environ.get("CRASHES", 12)):
            break
        # What the run has to do: execute, restore, or plan too, with a hand edit to rescue on the way.
        work = chance.choice(["execute", "execute", "restore", "plan"])
        for path in ("fixed/0", "tree/0"):
            model.files[path] = f"{round % 2 if work == 'restore' else round}\n"
        model.comments += work == "plan"
        for path, text in model.sources().items() - written.items():
            written[path] = project.write(path, text).read_text()
        if chance.random() < 0.2:
            shutil.rmtree(project / "build", ignore_errors=True)
            precious &= set(project.rescued())
        elif round:
            precious.add(
                project.write(chance.choice(["build/a.txt", "build/site/c-index"]), f"mine {round}").read_text()
            )

        way = chance.choice(["engine", "engine", "everything", "everything", "SIGINT", "SIGTERM"])
        process, began = project.spawn("run"), time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(chance.uniform(0.01, durations[work]))
        if process.returncode is None:
            WAYS[way](process)
        said = process.communicate(timeout=60)[1]
        # Moments are spread over the time that such a run takes, on a machine of any speed.
        durations[work] = durations[work] * 1.1 if process.returncode else time.monotonic() - began
        counts[way] += process.returncode != 0
        story = f"round {round}, {work}, {way}:\n{said}"
        assert process.returncode in (0, 130, -2, -9, -15) or "KeyboardInterrupt" in said, story

        project.ensue("run")  # at once, while what is left of the other may still be ending
        expected = {path: text for made in model.evaluate()[2].values() for path, text in made.items()}
        assert {path: project.read(path) for path in expected} == expected, story
        assert {f"build/site/{name}" for name in os.listdir(project / "build/site")} <= expected.keys(), story
        assert project.build().rested, story
        assert precious <= set(project.rescued()), story
        eventually(lambda: not working_in(project))
    print(f"{counts.total()} runs of {round} were stopped before their end: {dict(counts)}")
