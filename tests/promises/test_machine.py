"""Random pipelines under random abuse keep the promises: nothing stale, nothing lost, and no needless work.

MACHINE_STEPS sets the number of steps, MACHINE_SEED picks other ones, and MACHINE_DAEMON=1 takes them all through the
daemon. `pytest -s` shows what was done. A failure leaves its project in place, and prints the steps that led there.
"""

import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from promises.pipelines import SOURCES, Pipeline, random_task
from promises.processes import kill_tree, working_in
from scratch import Build, Project, eventually

STEPS_EACH = 40
LIBRARY = "import os\nprint('library loaded by', os.getpid())\n"
OPTIONAL = [*SOURCES["undeclared"], *SOURCES["glob"], *SOURCES["folder"][1:]]


def outputs_of(project):
    return {str(path.relative_to(project.root)): path.read_text() for path in files_in(project / "build")}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


class Abuse(RuleBasedStateMachine):
    """Hypothesis picks the steps and a seed. Details come from the seed, since what is on disk after a kill varies."""

    def __init__(self, folder, daemon, counts):
        super().__init__()
        self.project = Project((place := Path(tempfile.mkdtemp(dir=folder))) / "project", place / "cache")
        self.daemon, self.counts, self.model = daemon, counts, Pipeline()
        self.story, self.written, self.versions = [], {}, collections.defaultdict(list)
        self.precious = set()  # what the user wrote among the outputs
        self.stamps = set()  # what uncached tasks have made
        self.log = ""
        self.cached = {}  # by id: a task, and what it read, when it was last stored or restored
        self.serial, self.sound = 0, False
        self.project.env["PYTHONPATH"] = str(self.project.write("../site/library.py", LIBRARY).parent)
        self.model.imports = "import library\n"
        self.loaders = set()  # the processes that have loaded the library

    @initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        self.random = random
        for folder in ("notes", "src", "tree/deep", "build/site", "locks", "stamps"):
            (self.project / folder).mkdir(parents=True)
        for path in [*SOURCES["declared"], "tree/0", *random.sample(OPTIONAL, 6)]:
            self.model.files[path] = self.fresh_text()
        (self.project / "current").symlink_to(self.model.link)
        for _ in range(random.randint(3, 6)):
            self.new_task()
        self.save()
        if self.daemon:
            self.project.ensue("daemon", "start")
        self.check(["run"])

    def fresh_text(self):
        self.serial += 1
        return f"user {self.serial:04}\n"  # all of one size, so that size tells nothing

    def new_task(self):
        self.serial += 1
        id = f"t{self.serial}"
        self.model.tasks[id] = random_task(self.random, id, id, list(self.model.tasks))

    def did(self, what, *details):
        self.counts["steps"] += 1
        self.counts[what] += 1
        self.story.append(" ".join(map(str, (what, *details))))
        self.save()

    def save(self):
        wanted = self.model.sources()
        for path in self.written.keys() - wanted.keys():
            (self.project / path).unlink(missing_ok=True)
        for path, text in wanted.items():
            if self.written.get(path) != text:
                self.put(path, text)
                self.versions[path].append(text)
        self.written = wanted

    def put(self, path, text):
        """Write in place, or by renaming as editors do, or keeping the old time as `rsync -t` and `tar` do."""
        target, how = self.project / path, self.random.randrange(3)
        before = target.stat() if target.exists() else None
        if how == 0 and before:
            self.project.write("../draft", text).replace(target)
        else:
            self.project.write(path, text)
        if how == 1 and before:
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))

    def some_task(self):
        return self.random.choice(list(self.model.tasks.values()))

    # Hypothesis favours the rule whose name comes first. Plain edits keep the plan, and so test the certificate most.
    @rule()
    def edit(self):
        path = self.random.choice([path for paths in SOURCES.values() for path in paths])
        self.model.files[path] = self.fresh_text()
        self.did("edit", path)

    @rule()
    def undo(self):
        path = self.random.choice([path for path in self.versions if not path.endswith(".py")])
        self.model.files[path] = self.random.choice(self.versions[path][-3:])
        self.did("undo", path)

    @rule()
    def touch(self):
        path = self.random.choice(list(self.written))
        self.put(path, self.written[path])
        self.model.comments += self.random.random() < 0.3
        self.did("touch", path, self.model.comments)

    @rule()
    def remove_or_rename(self):
        old, new = self.random.sample(OPTIONAL, 2)
        if (text := self.model.files.pop(old, None)) and self.random.random() < 0.6:
            (self.project / old).replace(self.project / new)
            self.model.files[new] = self.written[new] = text
            self.did("rename", old, new)
        else:
            self.did("delete", old)

    @rule()
    def vary_surroundings(self):
        model, what = self.model, self.random.choice(["link", "variable", "script", "parameter", "helper", "helper"])
        if what == "link":
            model.link = self.random.choice(SOURCES["undeclared"])
            (self.project / "current").unlink()
            (self.project / "current").symlink_to(model.link)
        elif what == "variable":
            model.flavour = self.random.choice([None, "sweet", "sour"])
        elif what == "script":
            model.spice = self.random.choice([None, "mace", "dill"])
        elif what == "parameter":
            model.level = self.random.randrange(2)
        else:
            model.helper[self.random.randrange(2)] = self.random.randrange(4)
        self.did(what, model.link, model.flavour, model.spice, model.level, model.helper)

    @rule()
    def rework_graph(self):
        tasks, task = self.model.tasks, self.some_task()
        what = self.random.choice(["code", "code", "rewrite task", "add task", "remove task", "rename task"])
        if what == "add task" and len(tasks) < 8:
            self.new_task()
        elif what == "remove task" and len(tasks) > 2:
            del tasks[task.id]
        elif what == "rewrite task":
            tasks[task.id] = random_task(self.random, task.id, task.name, list(tasks)[: list(tasks).index(task.id)])
        elif what == "rename task":
            # Runs on both sides: a task that is renamed and changed at once is a new one, beside an orphan.
            self.check(["run"])
            tasks[task.id] = task._replace(name=task.name + "x")
        else:
            # Three versions take turns. After `accept`, they are three new ones: the accepted code must not come back.
            what, tasks[task.id] = "code", task._replace(salt=task.salt // 3 * 3 + (task.salt + 1) % 3)
        self.did(what, task.id)
        if what == "rename task":
            self.check(["run", "--json"])

    @rule()
    def hand_edit(self):
        there = outputs_of(self.project)
        path = self.random.choice([*filter(self.is_current, sorted(there)), "build/mine", "build/site/mine"])
        self.precious.discard(there.get(path))
        self.precious.add(text := self.fresh_text())
        self.put(path, text)
        self.did("hand edit", path)

    @rule()
    def pin(self):
        """Update a lock file, or remove it to ask for a new one."""
        path = f"locks/{self.some_task().id}.lock"
        if self.random.random() < 0.7:
            self.model.files[path] = self.fresh_text()
        else:
            self.model.files.pop(path, None)
            (self.project / path).unlink(missing_ok=True)
        self.did("lock file", path)

    @rule()
    def note_in_log(self):
        with open(self.project / "runs.log", "a") as log:
            log.write(self.fresh_text())
        self.did("append to the log")

    @rule()
    def git_commit(self):
        """By-products that are committed become the user's."""
        git = "git -c user.name=a -c user.email=a@example.org"
        script = f"git init -q . && git add -A -- . :!work && {git} commit -q --allow-empty -m all"
        subprocess.run(script, shell=True, check=True, cwd=self.project.root)
        self.did("commit")

    @rule()
    def keep_an_edit(self):
        """Accept a hand edit. The change of code that follows must rescue it."""
        task = self.some_task()
        if task.makes not in ("file", "site") or any(self.is_restless(one) for one in self.model.closure(task.id)):
            return
        self.check(["run"])
        path = f"build/{task.id}.txt" if task.makes == "file" else f"build/site/{task.id}-index"
        self.precious.add(text := self.fresh_text())
        self.put(path, text)
        self.project.ensue("accept", task.name, *self.parameters(), **self.variables())
        self.project.ensue("run", task.name, *self.parameters(), **self.variables())
        assert self.project.read(path) == text, "an accepted file was replaced"
        self.serial += 1
        self.model.tasks[task.id] = task._replace(salt=3 * self.serial)
        self.did("accept", path)

    @rule()
    def save_during_a_run(self):
        self.model.files[self.random.choice(SOURCES["declared"])] = self.fresh_text()
        self.save()
        process = self.project.spawn("run", *self.parameters(), **self.variables())
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self.random.uniform(0.02, 0.4))
        self.counts["saves that hit"] += process.returncode is None
        self.precious.add(text := self.fresh_text())
        with contextlib.suppress(FileNotFoundError):  # The run may just have removed the empty folder.
            self.put(f"build/site/note{self.serial}", text)
        if not (self.project / f"build/site/note{self.serial}").exists():
            self.precious.discard(text)
        path = self.random.choice([*SOURCES["declared"], *SOURCES["undeclared"], "tree/0"])
        self.model.files[path] = self.fresh_text()
        self.did("save during a run", path)
        self.story.append("    " + process.communicate(timeout=240)[1].strip().replace("\n", "\n    "))
        self.cached.clear()

    @rule()
    def lose_outputs(self):
        there = outputs_of(self.project)
        if there and self.random.random() < 0.7:
            (self.project / (path := self.random.choice(sorted(there)))).unlink()
            self.precious.discard(there[path])
        else:
            shutil.rmtree(self.project / (path := "build"), ignore_errors=True)
            self.precious -= set(there.values())
        self.did("delete output", path)

    def is_current(self, path):
        """Tell whether a path is an output of a task that is still there."""
        return ".piece" not in path and re.split(r"[-.]", Path(path).name)[0] in self.model.tasks

    @rule()
    def tidy(self):
        what = self.random.choice(["wipe cache", "clean", "clean orphans", "dry run"])
        if what == "wipe cache":
            shutil.rmtree(self.project.cache, ignore_errors=True)
            self.cached.clear()
        elif what == "clean":
            self.project.ensue("clean", **self.variables())
        elif what == "dry run":
            before = outputs_of(self.project)
            self.project.ensue("run", "-n", *self.parameters(), **self.variables())
            assert outputs_of(self.project) == before
        else:
            self.check(["run"])
            self.project.ensue("clean", "--orphans", *self.parameters(), **self.variables())
            found = {path: text for path, text in outputs_of(self.project).items() if text not in self.precious}
            expected = self.expected(self.model.tasks)
            assert {path for path in found.keys() ^ expected.keys() if not path.endswith(".side")} == set()
        self.did(what)

    @rule()
    def kill(self):
        self.model.files["tree/0"] = self.fresh_text()
        self.model.files[self.random.choice(SOURCES["undeclared"])] = self.fresh_text()
        self.save()
        delay, whole = self.random.uniform(0.02, 0.5), self.random.random() < 0.5
        process = self.project.spawn("run", *self.parameters(), **self.variables())
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(delay)
        if process.returncode is None:
            self.counts["kills that hit"] += 1
            kill_tree(process.pid) if whole else process.kill()
        process.communicate()
        self.cached.clear()
        self.did("kill", f"{delay:.3f}", "all" if whole else "engine")
        if self.daemon:
            self.check(["run"])
        else:
            eventually(lambda: not working_in(self.project))

    @invariant()
    def run_now_and_then(self):
        """Half the steps are followed by a run. After the others, edits pile up."""
        if self.random.random() < 0.5:
            task = self.some_task()
            single = ["get" if task.makes in ("value", "handles") else "run", task.name]
            words = self.random.choice([["run"], ["run"], ["run", "--json"], ["run", "--json"], single])
            self.check(words, task if words is single else None)
        self.check_that_nothing_is_lost()
        self.sound = True

    def parameters(self):
        return [f"level={self.model.level}"] * bool(self.model.level)

    def variables(self):
        wanted = {"FLAVOUR": self.model.flavour, "SPICE": self.model.spice, "UNRELATED": str(self.serial // 4)}
        return {name: value for name, value in wanted.items() if value}

    def is_restless(self, id):
        """Tell whether a task runs every time, or follows one that does."""
        return any(self.model.tasks[one].policy == "always" for one in self.model.closure(id))

    def check_that_nothing_is_lost(self):
        def texts_in(*folders):
            return {path.read_text(errors="replace") for one in folders for path in files_in(self.project / one)}

        assert {path: self.project.read(path) for path in self.written} == self.written, "a source has changed"
        assert not self.precious - texts_in("build", ".ensue/rescued"), "the user's bytes are lost"
        assert not self.stamps - texts_in("stamps", ".ensue/trash", ".ensue/rescued"), "an uncached result is lost"
        self.stamps |= texts_in("stamps") - {""}
        log = self.project.read("runs.log") if (self.project / "runs.log").exists() else ""
        assert log.startswith(self.log), "the log has lost lines"
        self.log = log

    def expected(self, ids):
        made = self.model.evaluate()[2]
        return {path: text for id in ids for path, text in made[id].items()}

    def check(self, words, target=None):
        self.sound = False
        self.counts["checked runs"] += 1
        self.story.append(" ".join(["  ensue", *words]))
        model, words = self.model, [*words, *self.parameters()]
        ids = model.closure(target.id) if target else set(model.tasks)
        seen, results, _ = model.evaluate()
        first = self.project.ensue(*words, **self.variables())
        self.story.append("    " + first.stderr.strip().replace("\n", "\n    "))

        for loader in re.findall(r"library loaded by (\d+)", first.stderr):
            self.counts["plans with the library kept"] += loader in self.loaders
            self.loaders.add(loader)

        found, expected = outputs_of(self.project), self.expected(ids)
        assert {path: found.get(path) for path in expected} == expected, "an output is stale"
        if words[0] == "get":
            assert json.loads(first.stdout) == results[target.id], "a value is stale"
        leftovers = [path for path in found.keys() - expected.keys() if self.is_current(path) and ".side" not in path]
        assert not [path for path in leftovers if re.split(r"[-.]", Path(path).name)[0] in ids], "old outputs are left"

        for id in ids:
            task, reads = model.tasks[id], model.reads_of(model.tasks[id])
            # The model does not say all that counts for these: a whole shared folder, a whole module, a link's text.
            vague = ("site", "helper", "link", "lock", "state")
            exact = task.makes != "mirror" and not task.policy and not any(kind in vague for kind, _ in reads)
            # Nor does it say when a by-product has become the user's.
            exact = exact and not task.side and not self.is_restless(id)
            case = (task._replace(name=""), reads, seen[id], [model.tasks.get(what) for _, what in reads])
            if "--json" in words and exact and self.cached.get(id) == case:
                assert task.name not in Build(first).ran, f"{task.name} ran needlessly: {Build(first).why(task.name)}"
            if re.search(rf"(executed|from cache) +{task.name} ", first.stderr):
                self.cached[id] = case

        second = self.project.ensue(*words, **self.variables())
        worked = set(re.findall(r"^(?:executed|from cache) +(\S+)", second.stderr, re.M))
        always = {model.tasks[id].name for id in ids if model.tasks[id].policy == "always"}
        assert worked == always, "the second run did something else:\n" + second.stderr
        assert "--json" in words or second.stdout == first.stdout
        self.check_that_nothing_is_lost()

    def teardown(self):
        try:
            if self.sound and sys.exception() is None:
                self.check(["run"])
                self.compare_with_a_clean_run()
                if self.daemon:
                    status = self.project.ensue("daemon", "status")
                    assert re.search("calls served: [1-9]", status.stdout + status.stderr)
                    assert "the libraries are loaded" in status.stdout
                self.counts["pipelines"] += 1
        finally:
            if self.daemon:
                self.project.ensue("daemon", "stop")
            if isinstance(sys.exception(), Exception):  # not when Hypothesis merely gives an example up
                print(*self.story, self.project.root, sep="\n")
            else:
                shutil.rmtree(self.project.root.parent)

    def compare_with_a_clean_run(self):
        clean = self.project.clone("clean", share_cache=False)
        for folder in ("work", ".git"):
            shutil.rmtree(clean / folder, ignore_errors=True)
        clean.ensue("run", *self.parameters(), **self.variables())
        assert outputs_of(clean) == self.expected(self.model.tasks), "the model is wrong"


@pytest.mark.parametrize("daemon", [False, True], ids=["alone", "daemon"])
def test_random_abuse(tmp_path, daemon):
    steps = int(os.environ.get("MACHINE_STEPS", 40 if daemon else 80))
    if "MACHINE_STEPS" in os.environ and daemon != bool(os.environ.get("MACHINE_DAEMON")):
        pytest.skip("MACHINE_DAEMON chooses which of the two runs at length")
    counts, number = collections.Counter(), int(os.environ.get("MACHINE_SEED", 0))
    try:
        while counts["steps"] < steps:  # Hypothesis ends some examples early
            limits = settings(
                max_examples=-(-(steps - counts["steps"]) // STEPS_EACH),
                stateful_step_count=STEPS_EACH + 1,
                phases=[Phase.generate],
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            machine = seed(number + counts["steps"])(lambda: Abuse(tmp_path, daemon, counts))
            run_state_machine_as_test(machine, settings=limits)
        if daemon and steps >= 150:
            assert counts["plans with the library kept"]
    finally:
        print(dict(counts.most_common()))
