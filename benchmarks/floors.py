"""Time some rows of `engine.py` with part of Ensue's work taken out, beside the same peers.

Usage: python benchmarks/floors.py
"""

import sys
import tempfile

import c_projects
import engine
import shapes
from engine import Contest, cold, row

# Ensue, with a tracer that lets each call of a command go ahead without reading it.
BLIND = """
from ensue.trace import tracer
def on_notification(self, listener, plain=tracer.Tracer.on_notification):
    dispatcher, self.dispatcher = self.dispatcher, None
    plain(self, listener)
    self.dispatcher = dispatcher
tracer.Tracer.on_notification = on_notification
from ensue.cli.start import main
main()
"""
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


def main(scratch):
    print("| Work | Floor, s | Peer, s | Ratio | Target |\n|---|---|---|---|---|")
    in_place_of_ensue(BLIND, "run", "-j2")
    contest = Contest(scratch, shapes.tree, 4000)
    times = contest.time(cold, 1)
    row("4,000 small commands from cold, with a tracer that reads nothing", times, "ninja", 1.5)
    in_place_of_ensue(COPIES)
    row("… their outputs copied by a bare loop", times | contest.time(engine.delete, 3, ["ensue"]), "ninja", 0.2)
    in_place_of_ensue(BLIND, "run", "-j2", "--force")
    contest = Contest(scratch, c_projects.compiled, c_projects.LUA)
    row("Lua from cold, with a tracer that reads nothing", contest.time(cold, 3), "ninja", 1.1)
    contest = Contest(scratch, c_projects.compiled, c_projects.LUA, "ccache cc")
    contest.time(None, 1)
    times = contest.time(engine.comment_in(c_projects.LUA.header), 5)
    row("… with ccache, a comment added to a header", times, "ninja", 1.3, engine.WITH_CCACHE)
    contest = Contest(scratch, c_projects.scripted, c_projects.LUA, tools=("ensue", "by hand"))
    row("… one script that compiles all in turn", contest.time(cold, 3), "by hand", 1.4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
