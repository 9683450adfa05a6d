"""Time how long an edit takes to show its result, beside the same work under `joblib.Memory`. Prints a Markdown table.

    python benchmarks/edits.py [ROUNDS]

Each figure is a median of wall-clock times. It needs pandas, scikit-learn and matplotlib.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import accounts

ENSUE = str(Path(sys.executable).with_name("ensue"))

# A pipeline's code is the same for both tools but for these lines. Under joblib, a file counts by its bytes.
FOR_ENSUE = {
    "@import": "from ensue import task",
    "@source": 'Path("data.csv")',
    "@opened": "source",
    "@finish": "",
}
FOR_JOBLIB = {
    "@import": 'import io\nfrom joblib import Memory\ntask = Memory("../cache", verbose=0).cache',
    "@source": 'Path("data.csv").read_bytes()',
    "@opened": "io.BytesIO(source)",
    "@finish": "print(result)",
}

ONE_FILE = {
    "ensuefile.py": """
from pathlib import Path
import matplotlib
matplotlib.use("Agg")
import matplotlib.pyplot as plt
import pandas as pd
from sklearn.linear_model import LogisticRegression
@import

@task
def load(source):
    return pd.read_csv(@opened)

@task
def fit(frame):
    return LogisticRegression().fit(frame[["x", "y"]], frame.label)

@task
def colours(frame):
    return float(plt.get_cmap("viridis")(frame.x.to_numpy()).mean())

@task
def report(model, frame, shade):
    return [round(model.score(frame[["x", "y"]], frame.label), 6), round(shade, 6), len(frame), @edit]

frame = load(@source)
result = report(fit(frame), frame, colours(frame))
@finish
"""
}
MODULES = {
    "steps/__init__.py": "",
    "steps/data.py": """
import pandas as pd
@import

COLUMNS = ["x", "y"]

@task
def load(source):
    frame = pd.read_csv(@opened)
    return frame[COLUMNS].to_numpy(), frame.label.to_numpy()
""",
    "steps/summary.py": """
import numpy as np
from matplotlib import mlab
@import

@task
def report(data, scores):
    density = mlab.GaussianKDE(data[0][:, 0])([0.5])[0]
    return [round(float(np.mean(scores)), 6), round(float(density), 6), len(data[1]), @edit]
""",
    "steps/model.py": """
from sklearn.tree import DecisionTreeClassifier
@import

@task
def score(data, depth):
    return float(DecisionTreeClassifier(max_depth=depth, random_state=0).fit(*data).score(*data))
""",
    "ensuefile.py": """
from pathlib import Path
from steps import data, summary, model

table = data.load(@source)
result = summary.report(table, [model.score(table, depth) for depth in (2, 4, 6)])
@finish
""",
}
PIPELINES = {"one file": ONE_FILE, "a package of steps": MODULES}

CALLS = """
import json, statistics, sys, time
@libraries
if sys.argv[1] == "ensue":
    import ensue
    from ensue.formats import frames
    task, value = ensue.task, lambda handle: ensue.run(handle, quiet=True)
    recording = lambda: frames.read(".ensue/last-run")[0]["recording"]
else:
    from joblib import Memory
    task, value = Memory("../cache", verbose=0).cache, lambda result: result
    recording = lambda: 0.0

@task
def work(n):
    return @body

def timed(numbers):
    times, values, recordings = [], [], []
    for n in numbers:
        start = time.perf_counter()
        values.append(value(work(n)))
        times.append(time.perf_counter() - start)
        recordings.append(recording())
    return statistics.median(times), values, statistics.median(recordings)

rows = {"a miss": range(40), "a hit among 40 different calls": range(40), "a hit, repeated": [7] * 40}
print(json.dumps({name: timed(numbers) for name, numbers in rows.items()}))
"""
FUNCTIONS = {
    "plain Python": {"@libraries": "", "@body": "sum(range(n))"},
    "NumPy": {"@libraries": "import numpy as np", "@body": "float(np.arange(n).sum())"},
    "pandas": {"@libraries": "import pandas as pd", "@body": "int(pd.Series(range(n)).sum())"},
}


def filled(text, blanks):
    for blank, filling in blanks.items():
        text = text.replace(blank, filling)
    return text


class Copy:
    """One tool's copy of some files, with a cache of its own."""

    def __init__(self, place, files, blanks, command):
        self.root, self.cache = place / "project", place / "cache"
        self.files, self.blanks, self.command = files, blanks, command
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.env["ENSUE_CACHE_DIR"] = str(self.cache)
        self.recording = accounts.Recording(self.root)
        self.edit_code(0)
        self.edit_data(0)

    def edit_code(self, number):
        for name, text in self.files.items():
            path = self.root / name
            if "@edit" in text or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(filled(text, self.blanks | {"@edit": str(10**number)}))

    def edit_data(self, number):
        draw = random.Random(number).random
        points = [(draw(), draw()) for _ in range(2000 + number)]
        rows = (f"{x},{y},{int(x + draw() / 3 > y)}\n" for x, y in points)
        (self.root / "data.csv").write_text("x,y,label\n" + "".join(rows))

    def forget(self, number):
        for folder in (self.cache, self.root / ".ensue"):
            shutil.rmtree(folder, ignore_errors=True)

    def call(self, *command):
        done = subprocess.run(command, cwd=self.root, env=self.env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def run(self):
        """Return the time that the command takes, and its result."""
        time.sleep(0.3)  # The last command's processes end meanwhile.
        start = time.perf_counter()
        printed = self.call(*self.command)
        return time.perf_counter() - start, json.loads(printed)


def compare(copies, change, numbers):
    """Make each change in both copies, and return the two median times, and what history has added to the first."""
    times, shares = [[] for _ in copies], []
    for number in numbers:
        results = []
        for copy, taken in zip(copies, times, strict=True):
            change(copy, number)
            seconds, result = copy.run()
            taken.append(seconds)
            results.append(result)
        shares.append(copies[0].recording.share_of(times[0][-1]))
        if results[0] != results[1]:
            sys.exit(f"the results differ: {results}")
    return [statistics.median(taken) for taken in (*times, shares)]


def row(work, shape, ours, theirs, history_share, target):
    figures = f"{ours * 1000:.1f} | {theirs * 1000:.1f} | {ours / theirs:.2f}"
    history = f" {history_share:.1%} |" if history_share else ""
    print(f"| {work} | {shape} | {figures} | {target} |{history}", flush=True)


def pipeline_rows(place, shape, files, rounds):
    ours = Copy(place / "ensue", files, FOR_ENSUE, [ENSUE, "get", "report"])
    copies = ours, Copy(place / "joblib", files, FOR_JOBLIB, [sys.executable, "ensuefile.py"])
    row("From cold", shape, *compare(copies, Copy.forget, range(min(rounds, 3))), "1.5 ×")
    ours.call(ENSUE, "daemon", "start")
    try:
        compare(copies, Copy.edit_code, [1])  # The daemon loads the libraries.
        row(
            "One function edited, with the daemon",
            shape,
            *compare(copies, Copy.edit_code, range(2, 2 + rounds)),
            "0.1 ×",
        )
        row("The data edited, with the daemon", shape, *compare(copies, Copy.edit_data, range(1, 1 + rounds)), "200 ms")
    finally:
        ours.call(ENSUE, "daemon", "stop")


def call_rows(place, shape, blanks):
    ours, theirs = (
        Copy(place / tool, {"calls.py": CALLS}, blanks, [sys.executable, "calls.py", tool]).run()[1]
        for tool in ("ensue", "joblib")
    )
    for name, (seconds, values, recording) in ours.items():
        if values != theirs[name][1]:
            sys.exit(f"the results of {name} differ")
        # A hit starts no run, and so leaves no account of its own.
        share, target = (recording / (seconds - recording), "30 ms") if name == "a miss" else (0.0, "4 ms")
        row(f"`ensue.run`, {name}", shape, seconds, theirs[name][0], share, target)


def main(rounds):
    print("| Work | Shape | Ensue, ms | joblib.Memory, ms | Ratio | Target | History adds |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for number, (shape, files) in enumerate(PIPELINES.items()):
            pipeline_rows(Path(folder, f"pipeline{number}"), shape, files, rounds)
        for number, (shape, blanks) in enumerate(FUNCTIONS.items()):
            call_rows(Path(folder, f"calls{number}"), shape, blanks)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
