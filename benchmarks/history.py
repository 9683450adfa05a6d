"""Measure what keeping history adds to a run, and how long each question takes. Prints two Markdown tables.

Usage: python benchmarks/history.py [overhead] [questions]

One copy of each project keeps history and another does not. They take turns, and swap places in every round. A figure
is the whole command's median, in wall time and in the CPU time of the command and its children. A daemon's
CPU time is not seen.
"""

import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import engine
import shapes

from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.provenance import database, folding, journal
from ensue.provenance.writer import Writer
from ensue.values import pack

ENSUE = engine.BIN / "ensue"
SWEEP = f"""{shapes.IMPORTS}from ensue import param
@task
def train(data, fold, rate):
    return {{"loss": rate / (fold + 1), "accuracy": 1 - rate}}
@task
def draw(scores, to):
    to.write_text(repr(scores))
scores = [train(Path("src/000000"), fold, param("rate", 0.5)) for fold in range(param("folds", 1))]
draw(scores[0], out("build/figure"))
"""


def contest_for(scratch, shape, *arguments):
    contest = engine.Contest(scratch, shape, *arguments, tools=("ensue",))
    contest.env["ENSUE_DAEMON"] = "false"  # It starts only when it is told to.
    return contest


def cpu_so_far():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(contest, command=None):
    """Return the wall time and the CPU time of one command."""
    before = cpu_so_far()
    wall = contest.call("ensue", command)
    return wall, cpu_so_far() - before


def medians(times):
    return [statistics.median(column) for column in zip(*times, strict=True)]


class Pair:
    """A project with history, and the same without."""

    def __init__(self, scratch, shape, *arguments):
        self.on, self.off = (contest_for(scratch, shape, *arguments) for _ in range(2))
        self.off.env["ENSUE_HISTORY_RUNS"] = "0"

    def row(self, work, before, rounds):
        times = {self.on: [], self.off: []}
        for number in range(rounds):
            for contest in (self.on, self.off) if number % 2 else (self.off, self.on):
                contest.edits += 1
                if before:
                    before(contest, "ensue")
                times[contest].append(timed(contest))
        (wall_on, cpu_on), (wall_off, cpu_off) = medians(times[self.on]), medians(times[self.off])
        added = f"{wall_on / wall_off - 1:+.1%} | {cpu_on / cpu_off - 1:+.1%}"
        print(f"| {work} | {rounds} | {wall_off:.3f} | {wall_on:.3f} | {added} |", flush=True)

    def daemon(self, verb):
        for contest in (self.on, self.off):
            contest.daemon(verb)


def overhead(scratch):
    print("| Work | Rounds | Without history, s | With, s | Added, wall | Added, CPU |\n|---|---|---|---|---|---|")
    pair = Pair(scratch, shapes.copies, 10_000)
    pair.row("10,000 small commands, from cold", engine.cold, 1)
    pair.row("… nothing changed", None, 21)
    pair.row("… one source edited", engine.edit, 41)
    pair.row("… outputs deleted", engine.delete, 3)
    pair.row("… every source touched", engine.touch, 3)
    pair.daemon("start")
    try:
        pair.row("… with the daemon, one source edited", engine.edit, 31)
    finally:
        pair.daemon("stop")
    pair = Pair(scratch, shapes.functions, 1000)
    pair.row("1,000 small functions, from cold", engine.cold, 3)
    pair.row("… one source edited", engine.edit, 21)
    Pair(scratch, shapes.chain, 500).row("A chain of 500 commands, from cold", engine.cold, 3)
    Pair(scratch, shapes.fan_in, 2000).row("One command with 2,000 inputs, from cold", engine.cold, 7)
    Pair(scratch, shapes.folder, 10_000).row("One command on a folder of 10,000 files, from cold", engine.cold, 3)
    print()


def sweep(root):
    shapes.sources(root, 1)
    (root / "ensuefile.py").write_text(SWEEP)


def like(model, number):
    """Return a run like a real one, with another rate, in which each task has had a new result."""
    rate, run = 1 / (number + 3), f"20200101-000000-{number:06x}"
    data = b"".join(pack({"loss": rate, "accuracy": 1 - rate}).chunks)
    blob, rows = of_bytes(data), []
    for row in model.rows():
        arguments, *details = row.details
        changed = row._replace(
            origin=(run, *row.origin[1:]),
            key=of_bytes(f"{row.key} {number}".encode()),
            value=(blob, len(data), data, False) if row.value and not row.outputs else row.value,
            outputs=dict.fromkeys(row.outputs, blob),
            details=(arguments | {"rate": rate}, *details),
        )
        rows.append(tuple(changed))
    params = model.run.params | {"rate": rate}
    return journal.Ending(model.run._replace(id=run, params=params), [frames.encode(rows)], True, model.most_runs)


def long_history(scratch, runs, tasks):
    """Really running so often would take hours, so one real run is copied. The first and last runs are real."""
    contest = contest_for(scratch, sweep)
    root = contest.roots["ensue"]
    (root / "ensue.toml").write_text(f"[params]\nfolds = {tasks - 1}\n")
    contest.call("ensue")
    shutil.rmtree(root / ".ensue")  # A restore is too short to fold the journal, which is wanted here.
    contest.call("ensue")
    with journal.Journal(str(root)) as opened:
        (model,) = opened.endings()
    rows = [tuple(row._replace(outcome="executed")) for row in model.rows()]
    model.batches = [frames.encode(rows)]
    folding.fold(str(root), print)
    with database.opened(str(root), to_write=True) as connection:
        connection.execute("PRAGMA cache_size = -1000000")
        for start in range(0, runs - 2, 100):
            Writer(connection).add([like(model, number) for number in range(start, min(start + 100, runs - 2))])
    contest.call("ensue", [ENSUE, "run", "rate=0.75"])
    contest.call("ensue", [ENSUE, "runs", "--json"])
    assert len(json.loads(contest.said)) == runs
    os.sync()
    return contest


def questions(scratch):
    sizes = [(10_000, 3), (10_000, 100)]
    heads = [f"{runs:,} runs, {runs * tasks:,} rows" for runs, tasks in sizes]
    print(f"| Question | {' | '.join(f'{head}: wall, s | CPU, s' for head in heads)} |\n|---|---|---|---|---|")
    contests = [long_history(scratch, *size) for size in sizes]
    for words in [
        "runs",
        "history train[0]",
        "history train[0] --json",
        "history train[0] --sort loss --csv",
        "diff last~1 last",
        "diff last~9999 last",
        "origin build/figure",
        "get train[0] --run last~9999",
        "get train --run last~9999",
        "why build/figure rate=0.75",
    ]:
        cells = [medians([timed(contest, [ENSUE, *words.split()]) for _ in range(3)]) for contest in contests]
        print(f"| `{words}` | {' | '.join(f'{wall:.2f} | {cpu:.2f}' for wall, cpu in cells)} |", flush=True)


if __name__ == "__main__":
    sections = {"overhead": overhead, "questions": questions}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or sections:
            sections[name](Path(scratch))
