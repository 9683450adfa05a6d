"""Measure what keeping history adds to a run, and how long each question takes. Prints two Markdown tables.

Usage: python benchmarks/history.py [overhead] [questions]

Each figure is a median. `engine.py` and `edits.py` give what history adds to each of their rows.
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

from ensue.engine import archive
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


def overhead(scratch):
    """Time whole runs with and without history, in turns. Only short runs can be repeated often enough for that."""
    print("| Work | Without history, ms | With it, ms | Added |\n|---|---|---|---|")
    for work, shape, count, before in [
        ("10,000 small commands, nothing changed", shapes.copies, 10_000, None),
        ("200 small commands, one source edited", shapes.copies, 200, engine.edit),
        ("200 small functions, one source edited", shapes.functions, 200, engine.edit),
    ]:
        contests = [contest_for(scratch, shape, count) for _ in range(2)]
        (contests[0].roots["ensue"] / "ensue.toml").write_text("history_runs = 0\n")
        (contests[1].roots["ensue"] / "ensue.toml").write_text("history_runs = 10000\n")
        rounds = [[contest.time(before, 1)["ensue"] for contest in contests] for _ in range(101)][1:]
        without, kept = (statistics.median(seconds) * 1000 for seconds in zip(*rounds, strict=True))
        print(f"| {work} | {without:.1f} | {kept:.1f} | {kept / without - 1:.1%} |", flush=True)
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
    model.batches, model.most_runs, contest.model = [frames.encode(rows)], 2 * runs, model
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


def first_question(contest, start):
    """A question first moves the journal into the database."""
    root = str(contest.roots["ensue"])
    with journal.Journal(root) as opened:
        for number in range(start, start + archive.MOST_RUNS_UNFOLDED):
            if opened.size < 0.95 * archive.LARGEST_JOURNAL:
                opened.append(like(contest.model, number), "")
    return contest.call("ensue", [ENSUE, "history", "train[0]"])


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
    cells = [statistics.median(first_question(one, 10_000 + 100 * turn) for turn in range(5)) for one in contests]
    cells = " | ".join(f"{seconds:.2f}" for seconds in cells)
    print(f"| `history train[0]`, with the fullest journal that a run leaves | {cells} |")


if __name__ == "__main__":
    sections = {"overhead": overhead, "questions": questions}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or sections:
            sections[name](Path(scratch))
