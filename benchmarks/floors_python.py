"""Time the rows with Python functions with only the work that the promises force, beside the same peers.

Usage: python benchmarks/floors_python.py [SECTION...]; the sections are the functions in SECTIONS.

No floor makes a plan, takes a fingerprint or keeps history. Those with kept libraries are not traced either.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import edits
import shapes
from engine import Contest, cold, edit, row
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
# The same under Ensue's filter. A parent lets each call go ahead unread, hashes both files, and writes an entry.
TRACED_FORKS = f"""
import fcntl, gc, os, select, socket, struct, blake3, ensue.execute.forkserver
from pathlib import Path
from ensue.trace import probe, seccomp, syscalls
{shapes.SHOUT}
os.mkdir("build"), os.makedirs("../cache")
names, program = sorted(os.listdir("src")), seccomp.program(True, probe.support().fstats)
gc.freeze()
other = os.fork()
names = names[bool(other)::2]
tracer, launcher = socket.socketpair()
if not os.fork():
    socket.send_fds(launcher, [b"!"], [syscalls.install_notifying_filter(program)])
    for name in names:
        if not (pid := os.fork()):
            shout(f"src/{{name}}", f"build/{{name}}")
            os._exit(0)
        os.waitpid(pid, 0)
        launcher.send(b"!")
    os._exit(0)
(listener,) = socket.recv_fds(tracer, 1, 1)[1]
for name in names:
    while tracer not in select.select([listener, tracer], [], [])[0]:
        fcntl.ioctl(listener, 0xC0502100, call := bytearray(80))
        fcntl.ioctl(listener, 0xC0182101, call[:8] + struct.pack("12xI", 1))
    tracer.recv(1)
    key, made = (Path(folder, name).read_bytes() for folder in ("src", "build"))
    Path("../cache", blake3.blake3(key).hexdigest()).write_bytes(blake3.blake3(made).digest() + made)
if other:
    os.waitpid(other, 0)
"""
# One interpreter looks at every source. A second, untraced, imports the build file and calls the function once.
ONE_EDIT = """
import os, sys
stale = [name for name in os.listdir("src") if os.path.getmtime(f"src/{name}") > os.path.getmtime(f"build/{name}")]
code = f"import ensuefile\\nfor name in {stale}: ensuefile.shout.__wrapped__('src/' + name, 'build/' + name)"
os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ), 0)
"""
# With the libraries loaded, one fork stands for planning, and a second runs the function. Each hands back a result.
IN_FORKS = """
import gc, os, pickle, statistics, time

def in_a_fork(function):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        with open(writer, "wb") as pipe:
            pickle.dump(function(), pipe)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        return pid, pickle.load(pipe)

def print_median(*steps):
    gc.freeze()
    times = []
    for _ in range(21):
        start = time.perf_counter()
        forks = [in_a_fork(step)[0] for step in steps]
        times.append(time.perf_counter() - start)
        for pid in forks:
            os.waitpid(pid, 0)
    print(statistics.median(times))
"""
# As in Ensue, the library's files are looked at first, since an upgrade must be noticed.
ONE_CALL = """
import sys
@libraries
files = [path for module in list(sys.modules.values()) if (path := getattr(module, "__file__", None))]
n = 20
print_median(lambda: len([os.lstat(path) for path in files]), lambda: @body)
"""
# A pipeline's calls are noted, and then timed. An edit of the code reruns the last one, and an edit of the data all.
STEPS = """
import builtins
calls = []

def task(function):
    def call(*args):
        calls.append((function, pickle.dumps(args)))
        return in_a_fork(lambda: function(*args))[1]
    return call

builtins.task = task
import ensuefile
steps = [lambda function=function, data=data: function(*pickle.loads(data)) for function, data in calls]
source = open("ensuefile.py").read()
print_median(lambda: compile(source, "", "exec").co_code, steps[-1])
print_median(*steps)
"""


def functions(scratch):
    for title, code in [("each in a bare fork", FORKS), ("each in a traced fork, hashed and stored", TRACED_FORKS)]:
        in_place_of_ensue(code)
        contest = Contest(scratch, shapes.functions, 1000, tools=("ensue", "doit"))
        row(f"1,000 small functions, {title}", contest.time(cold, 3), "doit", 3.0)
    in_place_of_ensue(ONE_EDIT)
    row("… one source edited: the import, untraced, and one call", contest.time(edit), "doit", 1.0)


def calls(scratch):
    for number, (shape, blanks) in enumerate(edits.FUNCTIONS.items()):
        copy = edits.Copy(Path(scratch, f"calls{number}"), {"floor.py": IN_FORKS + ONE_CALL}, blanks, [])
        seconds = float(copy.call(sys.executable, "floor.py"))
        print(f"| `ensue.run`, a miss, with {shape}: two bare forks | {seconds:.3f} | | | 0.03 s |", flush=True)


def pipelines(scratch):
    for number, (shape, files) in enumerate(edits.PIPELINES.items()):
        place, blanks = Path(scratch, f"pipeline{number}"), edits.FOR_ENSUE | {"@import": ""}
        ours = edits.Copy(place / "floor", files | {"floor.py": IN_FORKS + STEPS}, blanks, [])
        floor, all_steps = map(float, ours.call(sys.executable, "floor.py").split())
        theirs = edits.Copy(place / "joblib", files, edits.FOR_JOBLIB, [sys.executable, "ensuefile.py"])
        times = []
        for change in range(3):
            theirs.edit_code(change)
            times.append(theirs.run()[0])
        peer = statistics.median(times)
        work = f"A pipeline in {shape}, one function edited: two bare forks"
        print(f"| {work} | {floor:.3f} | joblib {peer:.3f} | {floor / peer:.2f} | 0.1 |", flush=True)
        print(f"| … the data edited: each step in a bare fork, in turn | {all_steps:.3f} | | | 0.2 s |", flush=True)


SECTIONS = {section.__name__: section for section in (functions, calls, pipelines)}

if __name__ == "__main__":
    print("| Work | Floor, s | Peer, s | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](folder)
