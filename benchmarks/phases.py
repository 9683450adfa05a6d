"""Split the rows that miss their targets into the phases of a run. Prints a Markdown table of medians, in milliseconds.

Usage: python benchmarks/phases.py [pipelines] [calls] [compilers] [commands] [functions]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import c_projects
import edits
import engine
import shapes
from engine import Contest

# As `sitecustomize`, this reaches the engine wherever it runs: in the command, in the daemon, or behind `ensue.run`.
HOOK = """
import sys, time

def instrument(Build):
    begin, settle = Build.__init__, Build._until_settled

    def noting_the_time(self, *arguments, **keywords):
        self.marks = {"begun": time.monotonic()}
        begin(self, *arguments, **keywords)

    def measuring(self, *arguments):
        self.marks["planned"], before = time.monotonic(), time.process_time()
        settle(self, *arguments)
        self.marks.update(settled=time.monotonic(), engine=time.process_time() - before, workers=0)
        self.marks["import"] = sum(
            began + seconds - max(began, self.marks["planned"])
            for began, seconds in self.hosts.late_imports
            if began + seconds > self.marks["planned"]
        )
        for worker in self._pool._idle:
            with open(f"/proc/{worker.pid}/schedstat") as file:
                self.marks["workers"] += int(file.read().split()[0]) / 1e9
        with open(MARKS, "a") as file:
            print(repr(self.marks).replace("'", '"'), file=file)

    Build.__init__, Build._until_settled = noting_the_time, measuring

class Finder:
    def find_spec(name, path, target=None):
        if name == "ensue.engine.build":
            from importlib.machinery import PathFinder

            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), instrument(module.Build))
            return spec

sys.meta_path.insert(0, Finder)
"""
MISSES = """
import time, ensue
@libraries

@ensue.task
def work(n):
    return @body

for n in range(40):
    began = time.monotonic()
    ensue.run(work(n), quiet=True)
    print(began, time.monotonic())
"""


class Profiler:
    def __init__(self, scratch):
        self.scratch, hook = Path(scratch), Path(scratch, "hook")
        self.marks, self.env = self.scratch / "marks", {"PYTHONPATH": str(hook)}
        hook.mkdir()
        (hook / "sitecustomize.py").write_text(f"MARKS = {str(self.marks)!r}\n{HOOK}")

    def contest(self, shape, *arguments):
        contest = Contest(self.scratch, shape, *arguments, tools=("ensue",))
        contest.env |= self.env
        return contest

    def copy(self, files, blanks, command):
        copy = edits.Copy(Path(tempfile.mkdtemp(dir=self.scratch)), files, blanks, command)
        copy.env |= self.env
        return copy

    def after_change(self, work, contest, change, rounds):
        spans = []
        for _ in range(rounds):
            contest.edits += 1
            change(contest, "ensue")
            began = time.monotonic()
            spans.append((began, began + contest.call("ensue")))
        self.row(work, spans)

    def row(self, work, spans):
        """`spans` has the start and the end of each call, as its caller saw them."""
        runs, figures = [json.loads(line) for line in self.marks.read_text().splitlines()], []
        for began, ended in spans:
            (run,) = [run for run in runs if began < run["begun"] < ended]
            start, plan = run["begun"] - began, run["planned"] - run["begun"]
            tasks, end = run["settled"] - run["planned"] - run["import"], ended - run["settled"]
            figures.append((ended - began, start, plan + run["import"], tasks, end, run["engine"], run["workers"]))
        medians = (f"{statistics.median(column) * 1000:,.0f}" for column in zip(*figures, strict=True))
        print(f"| {work} | {' | '.join(medians)} |", flush=True)


def pipelines(profiler):
    for shape, files in edits.PIPELINES.items():
        copy = profiler.copy(files, edits.FOR_ENSUE, [edits.ENSUE, "get", "report"])
        copy.run()
        copy.call(edits.ENSUE, "daemon", "start")
        for work, change in [("one function", copy.edit_code), ("the data", copy.edit_data)]:
            spans = []
            for number in range(1, 9):
                change(number)
                seconds, _ = copy.run()
                spans.append((time.monotonic() - seconds, time.monotonic()))
            profiler.row(f"A pipeline in {shape}, {work} edited", spans)
        copy.call(edits.ENSUE, "daemon", "stop")


def calls(profiler):
    for shape, blanks in edits.FUNCTIONS.items():
        printed = profiler.copy({"calls.py": MISSES}, blanks, []).call(sys.executable, "calls.py")
        spans = [tuple(map(float, line.split())) for line in printed.splitlines()]
        profiler.row(f"`ensue.run`, a miss, with {shape}", spans)


def compilers(profiler):
    for project in (c_projects.BROTLI, c_projects.LUA):
        contest = profiler.contest(c_projects.compiled, project)
        profiler.after_change(f"{project.title}, from cold", contest, engine.cold, 3)
        contest = profiler.contest(c_projects.compiled, project, "ccache cc")
        contest.call("ensue")
        profiler.after_change("… with ccache, a comment added", contest, engine.comment_in(project.header), 5)
        profiler.after_change("… one script", profiler.contest(c_projects.scripted, project), engine.cold, 3)


def commands(profiler):
    for title, shape in [("in 250 folders", shapes.tree), ("in one folder", shapes.copies)]:
        contest = profiler.contest(shape, 10_000)
        profiler.after_change(f"10,000 small commands {title}, from cold", contest, engine.cold, 1)
        profiler.after_change("… one source edited", contest, engine.edit, 9)
        profiler.after_change("… outputs deleted", contest, engine.delete, 3)
        contest.daemon("start")
        profiler.after_change("… with the daemon, one source edited", contest, engine.edit, 9)
        contest.daemon("stop")


def functions(profiler):
    contest = profiler.contest(shapes.functions, 1000, "", shapes.SHOUT)
    profiler.after_change("1,000 functions, from cold", contest, engine.cold, 3)
    profiler.after_change("… one source edited", contest, engine.edit, 7)


SECTIONS = {section.__name__: section for section in (pipelines, calls, compilers, commands, functions)}

if __name__ == "__main__":
    print(
        "| Work | Whole | Start | Plan | Tasks | End | Engine's CPU | Workers' CPU |\n|---|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        chosen = Profiler(folder)
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](chosen)
