"""Time Ensue beside Ninja, ccache, Make and doit, with two jobs each, and print a Markdown table.

Usage: python benchmarks/engine.py [SECTION...]; the sections are the functions in SECTIONS. Tracing and caching are on.
Each tool has its own copy of the project. Tools take turns, and a figure is the whole command's median wall time.
"""

import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import accounts
import c_projects
import shapes

BIN = Path(sys.executable).parent
COMMANDS = {
    "ensue": [BIN / "ensue", "run", "-j2"],
    "ninja": ["ninja", "-j2"],
    "make": ["make", "-j2"],
    "doit": [BIN / "doit", "-n", "2"],
    "by hand": ["sh", "build.sh"],
}
NAMES = {"ninja": "Ninja", "doit": "doit", "by hand": "By hand"}
WITH_CCACHE = "Ninja with ccache"
# A small parent, since a child's peak memory starts at its parent's.
PEAK = "import os,sys;p=os.posix_spawn(sys.argv[1],sys.argv[1:],os.environ);print(os.wait4(p,0)[2].ru_maxrss)"


class Contest:
    def __init__(self, scratch, shape, *arguments, tools=("ensue", "ninja")):
        self.top = Path(tempfile.mkdtemp(dir=scratch))
        self.roots = {tool: self.top / tool for tool in tools}
        shape(self.roots["ensue"], *arguments)
        for tool in tools[1:]:
            shutil.copytree(self.roots["ensue"], self.roots[tool])
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("ENSUE_", "PYTHON"))}
        self.env["ENSUE_CACHE_DIR"] = str(self.top / "cache")
        self.edits = 0
        self.recording, self.history_share = accounts.Recording(self.roots["ensue"]), 0.0
        self.source = min(self.roots["ensue"].glob("src/**/000000"), default=self.roots["ensue"])

    def call(self, tool, command=None):
        env = {**self.env, "CCACHE_DIR": f"{self.roots[tool]}.ccache"}
        started = time.perf_counter()
        done = subprocess.run(command or COMMANDS[tool], cwd=self.roots[tool], env=env, capture_output=True)
        seconds = time.perf_counter() - started
        assert done.returncode == 0, (done.stdout + done.stderr)[-2000:].decode()
        self.said = done.stdout
        if tool == "ensue":
            self.history_share = self.recording.share_of(seconds)
        return seconds

    def time(self, before=None, rounds=7, tools=None):
        times = {tool: [] for tool in tools or self.roots}
        shares = []
        for _ in range(rounds):
            self.edits += 1
            for tool in times:
                if before:
                    before(self, tool)
                times[tool].append(self.call(tool))
            shares.append(self.history_share)
        made = {digest(self.roots[tool] / "build") for tool in times}
        assert len(made) == 1, "the tools made different outputs"
        return {name: statistics.median(figures) for name, figures in (times | {"history": shares}).items()}

    def peak(self):
        self.call("ensue", [sys.executable, "-S", "-c", PEAK, *COMMANDS["ensue"]])
        return int(self.said) / 1024

    def daemon(self, verb):
        self.call("ensue", [BIN / "ensue", "daemon", verb])
        self.call("ensue")
        if verb == "start":  # this returns once every path is watched
            self.call("ensue", [BIN / "ensue", "daemon", "status"])


def digest(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(bytes(path.relative_to(folder)) + path.read_bytes() for path in files)).digest()


def discard(contest, path):
    """Move instead of deleting: for some seconds ext4 is slow to reuse the inodes of deleted files."""
    if path.exists():
        path.rename(Path(tempfile.mkdtemp(dir=contest.top)) / "gone")


def cold(contest, tool):
    root = contest.roots[tool]
    for path in [root / "build", root / ".ensue", *root.glob(".ninja*"), *root.glob(".doit*")]:
        discard(contest, path)
    if tool == "ensue":
        discard(contest, contest.top / "cache")
    os.sync()


def edit(contest, tool):
    source = contest.roots[tool] / contest.source.relative_to(contest.roots["ensue"])
    source.write_text(f"edit {contest.edits}\n")


def delete(contest, tool):
    discard(contest, contest.roots[tool] / "build")
    os.sync()


def touch(contest, tool):
    for path in (contest.roots[tool] / "src").rglob("*"):
        path.touch()


def comment_in(header):
    def comment(contest, tool):
        with open(contest.roots[tool] / header, "a") as file:
            file.write(f"/* Edit {contest.edits}. */\n")

    return comment


def row(work, times, peer="", target="", peers_name=""):
    theirs = f"{peers_name or NAMES[peer]} {times[peer]:.3f}" if peer else ""
    if "make" in times:
        theirs += f", Make {times['make']:.3f}"
    ratio = f"{times['ensue'] / times[peer]:.2f}" if peer else ""
    history = f" {times['history']:.1%} |" if times.get("history") else ""
    print(f"| {work} | {times['ensue']:.3f} | {theirs} | {ratio} | {target} |{history}", flush=True)


def note(work, figure, target=""):
    print(f"| {work} | {figure} | | | {target} |", flush=True)


def commands(scratch):
    pair = ("ensue", "ninja")
    for title, shape, tools in [
        ("in 250 folders", shapes.tree, pair),
        ("in one folder", shapes.copies, (*pair, "make", "doit")),
    ]:
        contest, quick = Contest(scratch, shape, 10_000, tools=tools), tools[:3]
        row(f"10,000 small commands {title}, from cold", contest.time(cold, 1, quick), "ninja", 1.5)
        row("… nothing changed", contest.time(None, 15, quick), "ninja", 1.0)
        if "doit" in tools:
            note("… peak memory of that", f"{contest.peak():.0f} MB", "30 MB")
        row("… one source edited", contest.time(edit, 9, quick), "ninja", 2.0)
        row("… outputs deleted", contest.time(delete, 1, pair), "ninja", 0.2)
        if "doit" in tools:
            shutil.copy(contest.source, contest.roots["doit"] / "src")
            contest.call("doit")
            row("… every source touched", contest.time(touch, 3, ("ensue", "doit")), "doit", 0.5)
        contest.daemon("start")
        row("… with the daemon, nothing changed", contest.time(None, 15, pair), "ninja", 0.5)
        row("… with the daemon, one source edited", contest.time(edit, 9, pair), "ninja", 0.8)
        contest.daemon("stop")


def huge(scratch):
    for title, shape in [("in 2,500 folders", shapes.tree), ("in one folder", shapes.copies)]:
        contest = Contest(scratch, shape, 100_000)
        started = time.perf_counter()
        peak = contest.peak()
        times = {"ensue": time.perf_counter() - started, "history": contest.history_share}
        times["ninja"] = contest.call("ninja")
        row(f"100,000 small commands {title}, from cold", times, "ninja")
        note("… peak memory of that", f"{peak:.0f} MB", "500 MB")
        row("… nothing changed", contest.time(None, 5), "ninja")
        contest.daemon("start")
        row("… with the daemon, nothing changed", contest.time(None, 5), "ninja", 0.1)
        contest.daemon("stop")
        # Without its outputs, Ninja does all the work again.
        row("… outputs deleted, against Ninja from cold", times | contest.time(delete, 1, ["ensue"]), "ninja", 0.2)
        shutil.rmtree(contest.top)


def functions(scratch):
    for title, preamble, function in [
        ("reverse a text", "", shapes.SHOUT),
        ("write digests as JSON", "import hashlib, json\n", shapes.DIGEST),
    ]:
        contest = Contest(scratch, shapes.functions, 1000, preamble, function, tools=("ensue", "doit"))
        row(f"1,000 functions that {title}, from cold", contest.time(cold, 3), "doit", 3.0)
        row("… nothing changed", contest.time(), "doit", 0.2)
        row("… one source edited", contest.time(edit), "doit", 1.0)
    contest = Contest(scratch, shapes.functions, 10, "import pandas\n", tools=("ensue",))
    contest.call("ensue")
    row("10 functions that import pandas, nothing changed", contest.time(None, 15))


def compilers(scratch):
    for project in (c_projects.BROTLI, c_projects.LUA):

        def undo(contest, tool, header=project.header):
            path = contest.roots[tool] / header
            text = path.read_text()
            path.write_text(f"{text}\n#ifndef EDITED\n#define EDITED\n__attribute__((weak)) int edited = 1;\n#endif\n")
            contest.call(tool)
            path.write_text(text)

        contest = Contest(scratch, c_projects.compiled, project)
        row(f"{project.title}, from cold", contest.time(cold, 3), "ninja", 1.1)
        contest = Contest(scratch, c_projects.compiled, project, "ccache cc")
        contest.time(None, 1)
        row(
            "… with ccache, a comment added to a header",
            contest.time(comment_in(project.header), 5),
            "ninja",
            1.3,
            WITH_CCACHE,
        )
        row("… a header edit undone", contest.time(undo, 1), "ninja", 0.5, WITH_CCACHE)
        contest = Contest(scratch, c_projects.scripted, project, tools=("ensue", "by hand"))
        row("… one script that compiles all in turn", contest.time(cold, 3), "by hand", 1.4)


def others(scratch):
    for name, shape, counts in [
        ("A chain of {:,} commands", shapes.chain, (500, 5000)),
        ("One command with {:,} inputs", shapes.fan_in, (2000, 20_000)),
        ("One command on a folder of {:,} files", shapes.folder, (10_000, 100_000)),
    ]:
        for count in counts:
            contest = Contest(scratch, shape, count)
            row(f"{name.format(count)}, from cold", contest.time(cold, 1), "ninja")
        row("… nothing changed", contest.time(None, 5), "ninja")


def growth(scratch):
    for grown in (False, True):
        contest = Contest(scratch, shapes.fan_out, 10_000, grown, tools=("ensue",))
        row(f"10,000 functions, {'returned by a task' if grown else 'flat'}, from cold", contest.time(None, 1))
        row("… nothing changed", contest.time(None, 15))


def large(scratch):
    contest = Contest(scratch, shapes.large_output, 2048, tools=("ensue",))
    whole = contest.call("ensue", [sys.executable, "-S", "-c", PEAK, *COMMANDS["ensue"]])
    peak = int(contest.said) / 1024
    os.sync()
    bare = contest.call("ensue", ["bash", "-c", "head -c 2048M <(yes) > ../bare"])
    os.sync()
    copy = contest.call("ensue", ["cp", "build/large", "../copy"])
    note(
        "A 2 GB output: the run, less the command alone", f"{whole - bare:.2f} s, {(whole - bare) / copy:.2f} × cp", 1.5
    )
    note("… peak memory of that", f"{peak:.0f} MB")
    shutil.rmtree(contest.top)
    contest = Contest(scratch, shapes.large_value, 1024, tools=("ensue",))
    row("A 1 GB array from one function to another, from cold", contest.time(None, 1))
    row("… nothing changed", contest.time())


SECTIONS = {section.__name__: section for section in (commands, functions, compilers, others, growth, large, huge)}

if __name__ == "__main__":
    print("| Work | Ensue, s | Peer, s | Ratio | Target | History adds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](scratch)
