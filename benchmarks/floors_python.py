"""Time the rows with Python functions with only the work that the promises force, beside the same peers.

Usage: python benchmarks/floors_python.py
"""

import tempfile

import shapes
from engine import Contest, cold, row
from floors import in_place_of_ensue

# Two processes that each fork once for every other source, with the modules that any host has loaded.
FORKS = f"""
import gc, os, ensue.execute.forkserver
from pathlib import Path
{shapes.SHOUT}
os.mkdir("build")
names = sorted(os.listdir("src"))
gc.freeze()
other = os.fork()
for name in names[bool(other)::2]:
    if not (pid := os.fork()):
        shout(f"src/{{name}}", f"build/{{name}}")
        os._exit(0)
    os.waitpid(pid, 0)
if other:
    os.waitpid(other, 0)
"""


def main(scratch):
    print("| Work | Floor, s | Peer, s | Ratio | Target |\n|---|---|---|---|---|")
    in_place_of_ensue(FORKS)
    contest = Contest(scratch, shapes.functions, 1000, tools=("ensue", "doit"))
    row("1,000 small functions, each in a bare fork", contest.time(cold, 3), "doit", 3.0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
