"""The projects that `engine.py` times, each written for Ensue and for its peers."""

from pathlib import Path

IMPORTS = "from pathlib import Path\nfrom ensue import glob, out, out_dir, sh, task\n"
GROUP = 100


def sources(root, count):
    (root / "src").mkdir(parents=True)
    names = [f"{number:06}" for number in range(count)]
    for name in names:
        (root / "src" / name).write_text(f"{name}\n" * 20)
    return names


def write_peers(root, steps):
    """Each step is a command, its inputs and its output."""
    folders = " ".join(sorted({str(Path(output).parent) for _, _, output in steps}))
    ninja = ["rule run\n  command = $c"] + [f"build {o}: run {' '.join(i)}\n  c = {c}" for c, i, o in steps]
    make = ["MAKEFLAGS += -r", f"$(shell mkdir -p {folders})", f"all: {' '.join(o for _, _, o in steps)}"]
    (root / "build.ninja").write_text("\n".join(ninja) + "\n")
    (root / "Makefile").write_text("\n".join(make + [f"{o}: {' '.join(i)}\n\t{c}" for c, i, o in steps]) + "\n")
    (root / "dodo.py").write_text(
        f"import os\nfor folder in {folders.split()}: os.makedirs(folder, exist_ok=True)\n"
        f"def task_all():\n    for c, i, o in {steps!r}:\n"
        "        yield dict(name=o, actions=[c], file_dep=i, targets=[o])\n"
    )


def copies(root, count):
    """Copy each file, then join the copies in groups."""
    names = sources(root, count)
    groups = [[f"build/copy/{name}" for name in names[at : at + GROUP]] for at in range(0, count, GROUP)]
    steps = [(f"cp src/{name} build/copy/{name}", [f"src/{name}"], f"build/copy/{name}") for name in names]
    steps += [(f"cat {' '.join(g)} > build/join/{n}", g, f"build/join/{n}") for n, g in enumerate(groups)]
    write_peers(root, steps)
    (root / "ensuefile.py").write_text(f"""{IMPORTS}
copies = [sh("cp {{a}} {{b}}", a=file, b=out(f"build/copy/{{file.name}}")) for file in glob("src/*")]
for at in range(0, len(copies), {GROUP}):
    sh("cat {{parts}} > {{b}}", parts=copies[at : at + {GROUP}], b=out(f"build/join/{{at // {GROUP}}}"))
""")


def tree(root, count):
    """Copy files of 2 KB in folders of forty, join each folder's copies, and join those."""
    steps, joined = [], []
    for first in range(0, count, 40):
        (root / f"src/{first // 40}").mkdir(parents=True)
        names = [f"{first // 40}/{number:06}" for number in range(first, first + 40)]
        for name in names:
            (root / "src" / name).write_text(f"{name:>15}\n" * 128)
            steps.append((f"cp src/{name} build/copy/{name}", [f"src/{name}"], f"build/copy/{name}"))
        parts = [f"build/copy/{name}" for name in names]
        joined.append(f"build/join/{first // 40}")
        steps.append((f"cat {' '.join(parts)} > {joined[-1]}", parts, joined[-1]))
    write_peers(root, [*steps, (f"cat {' '.join(joined)} > build/all", joined, "build/all")])
    (root / "ensuefile.py").write_text(f"""{IMPORTS}
joined = []
for n in range({count // 40}):
    parts = [sh("cp {{a}} {{b}}", a=a, b=out(f"build/copy/{{n}}/{{a.name}}")) for a in glob(f"src/{{n}}/*")]
    joined.append(sh("cat {{parts}} > {{b}}", parts=parts, b=out(f"build/join/{{n}}")))
sh("cat {{parts}} > {{b}}", parts=joined, b=out("build/all"))
""")


def chain(root, count):
    sources(root, 1)
    files = ["src/000000", *(f"build/{number}" for number in range(count))]
    write_peers(root, [(f"cp {a} {b}", [a], b) for a, b in zip(files, files[1:], strict=False)])
    (root / "ensuefile.py").write_text(f"""{IMPORTS}
last = Path("src/000000")
for number in range({count}):
    last = sh("cp {{a}} {{b}}", a=last, b=out(f"build/{{number}}"))
""")


def fan_in(root, count):
    """One task with every file as an argument."""
    files = [f"src/{name}" for name in sources(root, count)]
    write_peers(root, [("cat src/* > build/all", files, "build/all")])
    (root / "ensuefile.py").write_text(IMPORTS + 'sh("cat {parts} > {b}", parts=glob("src/*"), b=out("build/all"))\n')


def folder(root, count):
    """One task with a large folder as its argument."""
    files = [f"src/{name}" for name in sources(root, count)]
    command = "find src -type f | sort | xargs cat > build/all"
    write_peers(root, [(command, files, "build/all")])
    (root / "ensuefile.py").write_text(f'{IMPORTS}sh("{command}", a=Path("src"), b=out("build/all"))\n')


SHOUT = "def shout(a, b):\n    Path(b).write_text(Path(a).read_text()[::-1])\n"
DIGEST = (
    "def shout(a, b):\n    words = sorted(set(Path(a).read_text().split()))\n"
    "    Path(b).write_text(json.dumps({word: hashlib.sha256(word.encode()).hexdigest() for word in words}))\n"
)


def functions(root, count, preamble="", function=SHOUT):
    sources(root, count)
    (root / "dodo.py").write_text(f"""{preamble}from pathlib import Path
{function}
def task_all():
    Path("build").mkdir(exist_ok=True)
    for a in sorted(Path("src").iterdir()):
        b = f"build/{{a.name}}"
        yield dict(name=b, actions=[(shout, [a, b])], file_dep=[a], targets=[b])
""")
    (root / "ensuefile.py").write_text(
        f'{preamble}{IMPORTS}@task\n{function}for a in glob("src/*"):\n    shout(a, out(f"build/{{a.name}}"))\n'
    )


def fan_out(root, count, grown):
    calls = f"[square(n) for n in range({count})]"
    tail = f"@task\ndef study():\n    return total({calls})\nstudy()\n" if grown else f"total({calls})\n"
    root.mkdir(parents=True)
    (root / "ensuefile.py").write_text(
        f"{IMPORTS}@task\ndef square(n):\n    return n * n\n@task\ndef total(all):\n    return sum(all)\n{tail}"
    )


def large_value(root, megabytes):
    root.mkdir(parents=True)
    (root / "ensuefile.py").write_text(f"""{IMPORTS}import numpy as np
@task
def make():
    return np.arange({megabytes} << 17)
@task
def total(array):
    return int(array.sum())
total(make())
""")


def large_output(root, megabytes):
    root.mkdir(parents=True)
    command = f"head -c {megabytes}M <(yes)"  # Zeros would be stored as a hole.
    (root / "ensuefile.py").write_text(f'{IMPORTS}sh("{command} > {{b}}", b=out("build/large"))\n')
