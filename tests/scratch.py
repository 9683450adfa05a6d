"""A throw-away project that tests drive through the installed command."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

SCRIPTS = str(Path(sys.executable).parent)
PRELUDE = (
    "import os\nfrom pathlib import Path\nfrom ensue import Changes, env, glob, out, out_dir, param, sh, state, task\n"
)


class Build:
    """What `ensue run --json` said."""

    def __init__(self, process):
        self.stderr = process.stderr
        self.tasks = {one["name"]: one for one in json.loads(process.stdout)["tasks"]}
        self.ran, self.restored, self.failed = map(self.named, ("executed", "from-cache", "failed"))
        self.rested = self.named("up-to-date") == sorted(self.tasks)

    def named(self, outcome):
        return sorted(name for name in self.tasks if self.tasks[name]["outcome"] == outcome)

    def why(self, name):
        return "; ".join(self.tasks[name]["reasons"])


class Project:
    def __init__(self, root, cache):
        self.root, self.cache = root, cache
        root.mkdir(parents=True, exist_ok=True)
        dropped = ("ENSUE_", "PYTHONDONTWRITEBYTECODE", "GITHUB_ACTIONS")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self.env.update(ENSUE_CACHE_DIR=str(cache), PATH=SCRIPTS + os.pathsep + os.environ["PATH"])
        self.env["ENSUE_DAEMON"] = "false"  # On a busy machine, any import may be slow enough to start one.

    def __truediv__(self, path):
        return self.root / path

    def write(self, path, text, executable=False):
        target = self / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(dedent(text))
        if executable:
            target.chmod(0o755)
        return target

    def read(self, path):
        return (self / path).read_text()

    def replace(self, path, old, new):
        text = self.read(path)
        assert old in text
        (self / path).write_text(text.replace(old, new))

    def declare(self, text):
        """Write the build file, with the usual imports."""
        self.write("ensuefile.py", PRELUDE + dedent(text))

    def spawn(self, *words, **variables):
        return subprocess.Popen(
            ["ensue", *map(str, words)],
            cwd=self.root,
            env={**self.env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )

    def ensue(self, *words, status=0, **variables):
        """Run a command to its end. Upper-case keywords are variables."""
        process = self.spawn(*words, **variables)
        try:
            stdout, stderr = process.communicate(timeout=240)
        finally:
            process.kill()
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(words, status, stdout, stderr)

    def build(self, *words, **options):
        return Build(self.ensue("run", "--json", *words, **options))

    def value(self, *words, **options):
        return json.loads(self.ensue("get", *words, **options).stdout)

    def error(self, *words, status=2, **variables):
        message = self.ensue(*words, status=status, **variables).stderr
        assert "/ensue/" not in message.replace(str(self.root), ""), message
        return message

    def script(self, text):
        self.write("script.py", text)
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=self.root, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def clone(self, name, share_cache=True):
        """Copy the sources to another place, without history or the folder `build`."""
        place = self.root.parent / name
        shutil.copytree(
            self.root, place, symlinks=True, ignore=shutil.ignore_patterns("build", ".ensue", "__pycache__")
        )
        other = Project(place, self.cache if share_cache else place.with_name(name + ".cache"))
        other.env = {**self.env, "ENSUE_CACHE_DIR": str(other.cache)}
        return other

    def rescued(self):
        return sorted(path.read_text() for path in (self / ".ensue/rescued").rglob("*") if path.is_file())


def eventually(condition, patience=60):
    started = time.monotonic()
    while not (result := condition()):
        assert time.monotonic() - started < patience, "it never happened"
        time.sleep(0.01)
    return result
