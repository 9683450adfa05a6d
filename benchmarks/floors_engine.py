"""Time the rows that rest on the engine's own work with only what the promises force, beside the same peers.

Usage: python benchmarks/floors_engine.py [edits] [idle]
"""

import sys
import tempfile

import engine
import shapes
from engine import Contest, row

# Runs the commands that an edit makes due, untraced, and hashes and stores their outputs. It decides nothing.
COMMANDS = """
import os, blake3
for command, output in {steps!r}:
    os.unlink(output)
    os.waitpid(os.posix_spawnp("sh", ["sh", "-c", command], os.environ), 0)
    hasher = blake3.blake3()
    with open(output, "rb", buffering=0) as made, open(f"../{{os.urandom(8).hex()}}", "wb", buffering=0) as stored:
        while data := made.read(1 << 20):
            hasher.update(data)
            stored.write(data)
os._exit(0)
"""
# Before that, a process without a daemon must look at every path, while it imports the engine.
LOOK = """
import os
from ensue.certificate import check
from ensue.formats import frames
with open(next(os.scandir(".ensue/certificates")), "rb") as file:
    header = file.read(12)
    (head,) = frames.parse(header + file.read(frames.size_of_body(header)))[0]
scan = check.Scan(check.Head(head))
import ensue.cli.run
scan.finish()
"""
# Reads each task's record and entry, looks at its inputs, writes its files and appends its record. It decides nothing.
RESTORE = """
import gc, os, ensue.cli.run
from ensue.formats import frames, labels
from ensue.project.history import History
from ensue.store.local import Store
gc.disable()
history, store = History(), Store(os.environ["ENSUE_CACHE_DIR"], 1 << 40)
for name in list(history.recorded):
    record = history.record(name)
    for path in labels.input_states(record.manifest):
        os.path.lexists(path)
    entry = store.entries(record.key)[0]
    for path, digest in entry.outputs.items():
        file = frames.create(path)
        os.write(file, entry.inline[digest]) if digest in entry.inline else store.copy_out(digest, file)
        os.utime(file, ns=(record.times[path],) * 2)
        os.fstat(file)
        os.close(file)
    history.write(name, record)
os._exit(0)
"""
# Looks at each folder, and at as many files as the daemon has no watches for.
POLL = """
import os
for first in range(0, 100_000, 40):
    os.stat(f"src/{{first // 40}}")
    os.stat(f"src/{{first // 40}}")
for number in range({unwatched}):
    os.lstat(f"src/{{number // 40}}/{{number:06}}")
os._exit(0)
"""


def due_after_an_edit(contest):
    """Return each command that Ninja would run, with its output."""
    engine.edit(contest, "ninja")
    contest.call("ninja", ["ninja", "-n", "-v"])
    commands = [line.partition("] ")[2] for line in contest.said.decode().splitlines()]
    return [(command, command.split()[-1]) for command in commands]


def timed_in_place_of_ensue(contest, code, *how):
    plain, engine.COMMANDS["ensue"] = engine.COMMANDS["ensue"], [sys.executable, "-c", code]
    try:
        return contest.time(*how)
    finally:
        engine.COMMANDS["ensue"] = plain


def edits(scratch):
    for title, shape in [("in 250 folders", shapes.tree), ("in one folder", shapes.copies)]:
        contest = Contest(scratch, shape, 10_000)
        cold = contest.time(None, 1)
        times = timed_in_place_of_ensue(contest, RESTORE, engine.delete, 3, ["ensue"])
        row(f"10,000 small commands {title}, outputs deleted", cold | times, "ninja", 0.2)
        commands = COMMANDS.format(steps=due_after_an_edit(contest))
        row("… one source edited", timed_in_place_of_ensue(contest, LOOK + commands, engine.edit, 9), "ninja", 2.0)
        row("… with the daemon", timed_in_place_of_ensue(contest, commands, engine.edit, 9), "ninja", 0.8)


def idle(scratch):
    with open("/proc/sys/fs/inotify/max_user_watches") as limit:
        unwatched = min(100_000, max(0, 202_501 - int(limit.read()) * 7 // 8))
    contest = Contest(scratch, shapes.tree, 100_000)
    contest.call("ninja")
    engine.COMMANDS["ensue"] = [sys.executable, "-c", POLL.format(unwatched=unwatched)]
    times = contest.time(None, 5, ["ensue"]) | contest.time(None, 5, ["ninja"])
    row(
        f"100,000 small commands, nothing changed, with the daemon and {unwatched:,} files unwatched",
        times,
        "ninja",
        0.1,
    )


if __name__ == "__main__":
    print("| Work | Floor, s | Peer, s | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for section in sys.argv[1:] or ["edits", "idle"]:
            {"edits": edits, "idle": idle}[section](folder)
