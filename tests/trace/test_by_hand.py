"""Generated commands leave the same files, output and exit status as tasks as they do by hand."""

import os
import random
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

NAMES = ["a", "b", "with space", "it's", "d/c", "d", "link", "none", "none/x", "new", "5", "*"]
PROGRAMS = ["./script", "./no-first-line", "./bad-interpreter", "./a", "./d", "no-such-program"]
COMMANDS = [
    "cat {x}",
    "sort < {x} > {y}",
    "sort > {y} < {x}",
    "cat a b > {x}",
    "cp -p {x} {y}",
    "mv {x} {y}",
    "ln {x} {y}",
    "ln -s {x} {y}",
    "rm -r {x}",
    "mkdir -p {x}",
    "chmod 700 {x}",
    "touch {x}",
    "truncate -s 1 {x}",
    "ls {x}",
    "sed -i s/1/2/ {x}",
    "{program} {x}",
    "{program} > {x}",
    "echo {x} >> {y}",
    "echo {x} >&2",
    "test -e {x}",
    "cd {x}",
    "tar cf - {x} | tar tf -",
    "diff <(cat a) <(echo {x})",
    "cat {x} > /dev/stderr",
    "exec 5< {x}; cat /dev/fd/5",
    "cat {x} & wait $!",
    "yes | head -1",
    "sh -c 'exit 127'",
]
JOINS = ["; ", " && ", " || ", "\n"]


def generate(chance):
    """Return a task's text, its arguments, and the same command as a person would type it."""
    text, typed, arguments = "", "", {}
    for index in range(chance.choice([1, 1, 2, 3, 4])):
        command = (chance.choice(JOINS) if index else "") + chance.choice(COMMANDS)
        x, y = chance.sample(NAMES, 2)
        values = {"x": x, "y": y, "program": chance.choice(PROGRAMS)}
        text += command.format(**{name: f"{{{name}{index}}}" for name in values})
        typed += command.format(**{name: shlex.quote(value) for name, value in values.items()})
        arguments |= {f"{name}{index}": value for name, value in values.items()}
    return text, arguments, typed


def lay_out(root):
    for path in root.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    (root / "d").mkdir()
    for name in ("a", "b", "with space", "it's", "d/c"):
        (root / name).write_text(f"1 {name}\n0\n")
    (root / "link").symlink_to("d/c")
    scripts = {"script": "#!/bin/sh\necho $1; exit 3", "no-first-line": "echo ran", "bad-interpreter": "#!/none"}
    for name, text in scripts.items():
        (root / name).write_text(text + "\n")
        (root / name).chmod(0o755)


def files(root):
    found = {}
    for path in root.rglob("*"):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            found[str(path.relative_to(root))] = os.readlink(path)
        else:
            found[str(path.relative_to(root))] = mode, path.read_bytes() if stat.S_ISREG(mode) else None
    return {path: one for path, one in found.items() if not path.startswith(".ensue")}


@pytest.mark.parametrize("traced", [True, False])
def test_generated_commands(bench, way, traced):
    chance, errors = random.Random(f"{way} {traced}"), Path(f"{bench.log}.stderr")
    for _ in range(int(os.environ.get("COMMANDS", 120))):
        text, arguments, typed = generate(chance)
        lay_out(bench.root)
        env = {"PATH": os.environ["PATH"]}
        argv = ["bash", "-e", "-o", "pipefail", "-c", typed]
        by_hand = subprocess.run(argv, cwd=bench.root, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        expected = by_hand.returncode, by_hand.stdout, by_hand.stderr, files(bench.root)
        lay_out(bench.root)
        report = bench.attempt(text, tree=arguments, traced=traced)
        stderr = errors.read_bytes() if errors.exists() else b""
        assert (report.status, report.stdout, stderr, files(bench.root)) == expected, typed
        assert not report.ending and not report.trace.troubles, typed


def test_each_command_gets_its_own_variables_in_their_order(bench):
    for names in ("AB", "AB", "BA", "A", "AB"):
        env = {**{name: names for name in names}, "PATH": os.environ["PATH"]}
        assert bench.run("env", env=env).stdout.decode().split()[: len(names)] == [f"{one}={names}" for one in names]
