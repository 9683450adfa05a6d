"""Measure what keeping history adds to a run, and how long each question takes. Prints two Markdown tables.

Usage: python benchmarks/history.py [overhead] [questions]

What history adds is less than a machine's noise, so it is timed inside the run: all that is spent importing and calling
its code, over the rest of the whole command's wall time. Each figure is a median.
"""

import json
import os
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
# Runs Ensue's command line, and writes the seconds that history has taken to a file. A daemon that it starts does too.
TIMING = """
import contextlib, time
from ensue.cli import commands, start

def dispatch(*arguments, plain=commands.dispatch):
    from ensue.engine.build import Build

    @contextlib.contextmanager
    def timed(*arguments, plain=Build._on_record):
        began = time.perf_counter()
        with plain(*arguments):
            paused = time.perf_counter()
            yield
            resumed = time.perf_counter()
        seconds = paused - began + time.perf_counter() - resumed
        with open("../seconds", "w") as file:
            file.write(str(seconds))

    Build._on_record, commands.dispatch = timed, plain
    return plain(*arguments)

commands.dispatch = dispatch
start.main()
"""


def contest_for(scratch, shape, *arguments):
    contest = engine.Contest(scratch, shape, *arguments, tools=("ensue",))
    contest.env["ENSUE_DAEMON"] = "false"  # It starts only when it is told to.
    return contest


def share_row(work, contest, before, rounds):
    times = []
    for _ in range(rounds):
        contest.edits += 1
        if before:
            before(contest, "ensue")
        (contest.top / "seconds").write_text("0")
        whole = contest.call("ensue", [sys.executable, "-c", TIMING, "run", "-j2"])
        added = float((contest.top / "seconds").read_text())
        times.append((whole - added, added))
    rest, added = map(statistics.median, zip(*times, strict=True))
    print(f"| {work} | {rest:.3f} | {added * 1000:.1f} | {added / rest:.1%} |", flush=True)


def overhead(scratch):
    print("| Work | The rest of the run, s | History, ms | Added |\n|---|---|---|---|")
    contest = contest_for(scratch, shapes.copies, 10_000)
    share_row("10,000 small commands, from cold", contest, engine.cold, 1)
    share_row("… nothing changed", contest, None, 5)
    share_row("… one source edited", contest, engine.edit, 15)
    share_row("… outputs deleted", contest, engine.delete, 3)
    share_row("… every source touched", contest, engine.touch, 3)
    contest.call("ensue", [sys.executable, "-c", TIMING, "daemon", "start"])
    try:
        share_row("… with the daemon, one source edited", contest, engine.edit, 15)
    finally:
        contest.daemon("stop")
    contest = contest_for(scratch, shapes.functions, 1000)
    share_row("1,000 small functions, from cold", contest, engine.cold, 1)
    share_row("… one source edited", contest, engine.edit, 15)
    for work, shape, count in [
        ("A chain of 500 commands", shapes.chain, 500),
        ("One command with 2,000 inputs", shapes.fan_in, 2000),
        ("One command on a folder of 10,000 files", shapes.folder, 10_000),
    ]:
        share_row(f"{work}, from cold", contest_for(scratch, shape, count), engine.cold, 3)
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
    print(f"| Question | {' | '.join(f'{head}, s' for head in heads)} |\n|---|---|---|")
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
        cells = [statistics.median(one.call("ensue", [ENSUE, *words.split()]) for _ in range(3)) for one in contests]
        print(f"| `{words}` | {' | '.join(f'{seconds:.2f}' for seconds in cells)} |", flush=True)


if __name__ == "__main__":
    sections = {"overhead": overhead, "questions": questions}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or sections:
            sections[name](Path(scratch))
