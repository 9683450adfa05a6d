"""Time some rows of `engine.py` or `ninja_projects.py` with part of Ensue's work taken out, beside the same peers.

Usage: python benchmarks/floors.py [commands] [compilers]
       python benchmarks/floors.py FOLDER --cmake NAME ...    as for `ninja_projects.py`
"""

import shutil
import sys
import tempfile
from pathlib import Path

import c_projects
import engine
import ninja_projects
import shapes
from engine import Contest, cold, row
from ninja_projects import Place

# Each call of a command stops, and then goes ahead unread. So the engine has no observations to check either.
# A worker's code is loaded only if a task runs, as it is without this.
BLIND = """
import sys

class Blind:
    def find_spec(name, path, target=None):
        if name == "ensue.execute.supervisor":
            from ensue.trace.dispatch import Dispatcher

            def handle(self, pid, registers, plain=Dispatcher.handle):
                if self.recorder.observations.scope.in_python:
                    plain(self, pid, registers)

            Dispatcher.handle = handle

sys.meta_path.insert(0, Blind)
"""
BLIND_ENSUE = f"{BLIND}from ensue.cli.start import main\nmain()\n"
BLIND_NINJA = f"{BLIND}from ensue.cli.ninja import main\nmain()\n"
# One process that reads, checks and writes each output, and keeps no record.
COPIES = """
import os, blake3
for folder, _, names in os.walk("../ninja/build"):
    os.mkdir(target := folder.removeprefix("../ninja/"))
    for name in names:
        with open(f"{folder}/{name}", "rb", buffering=0) as old, open(f"{target}/{name}", "xb", buffering=0) as new:
            blake3.blake3(data := old.read()).hexdigest()
            new.write(data)
"""


def in_place_of_ensue(code, *words):
    engine.COMMANDS["ensue"] = [sys.executable, "-c", code, *words]


def commands(scratch):
    in_place_of_ensue(BLIND_ENSUE, "run", "-j2")
    contest = Contest(scratch, shapes.chain, 500)
    row("A chain of 500 commands from cold, with a tracer that reads nothing", contest.time(cold, 3), "ninja")
    contest = Contest(scratch, shapes.tree, 4000)
    times = contest.time(cold, 1)
    row("4,000 small commands from cold, with a tracer that reads nothing", times, "ninja", 1.5)
    in_place_of_ensue(COPIES)
    row("… their outputs copied by a bare loop", times | contest.time(engine.delete, 3, ["ensue"]), "ninja", 0.2)


def compilers(scratch):
    in_place_of_ensue(BLIND_ENSUE, "run", "-j2", "--force")
    contest = Contest(scratch, c_projects.compiled, c_projects.LUA)
    row("Lua from cold, with a tracer that reads nothing", contest.time(cold, 3), "ninja", 1.1)
    contest = Contest(scratch, c_projects.compiled, c_projects.LUA, "ccache cc")
    contest.time(None, 1)
    times = contest.time(engine.comment_in(c_projects.LUA.header), 5)
    row("… with ccache, a comment added to a header", times, "ninja", 1.3, engine.WITH_CCACHE)
    contest = Contest(scratch, c_projects.scripted, c_projects.LUA, tools=("ensue", "by hand"))
    row("… one script that compiles all in turn", contest.time(cold, 3), "by hand", 1.4)


class BlindBenchmark(ninja_projects.Benchmark):
    def files_to_edit(self, users):
        """A blind tracer misses an edit of the header, so both tools get it in each source that includes that."""
        (header,) = super().files_to_edit(users)
        return sorted(set(users[header]))


def same_in_two_checkouts(scratch, project):
    """Say how many of Ninja's own outputs do not depend on the checkout. No others can be restored in a second one."""
    with Place(scratch / "work", ninja_projects.PEER) as place:
        built = []
        for name in ("first", "second"):
            source = place.checkout(project, name)
            place.configure(project, source)
            place.build(source)
            built.append(ninja_projects.built_files(place, source))
    return f"{len(built[0].items() & built[1].items())} of {len(built[1])}"


def projects(scratch, given):
    ninja_projects.OURS = str(shutil.copy(ninja_projects.OURS, scratch))  # It starts the program beside it.
    program = scratch / "ensue-ninja-python"
    program.write_text(f"#!{sys.executable}\n{BLIND_NINJA}")
    program.chmod(0o755)
    benchmark = BlindBenchmark(scratch, only_checks=False)
    ninja_projects.measure(benchmark, given)
    for name, work, ours, peer, target in benchmark.rows:
        if work != "Configure":
            row(f"{name}, with a tracer that reads nothing: {work}", {"ensue": ours, "ninja": peer}, "ninja", target)
    for project in ninja_projects.projects_in(given):
        if project.kind == "cmake":
            work = f"{project.source.name}: files for which Ninja gives the same bytes in a second checkout"
            engine.note(work, same_in_two_checkouts(scratch, project), "Nine tenths")


SECTIONS = {section.__name__: section for section in (commands, compilers)}


def main(scratch):
    given = None if SECTIONS.keys() >= set(sys.argv[1:]) else ninja_projects.arguments()
    print("| Work | Floor, s | Peer, s | Ratio | Target |\n|---|---|---|---|---|")
    if given:
        projects(scratch, given)
    else:
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
