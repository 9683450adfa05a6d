"""`run --watch` runs once for each change that matters, and never for its own."""

import queue
import signal
import threading

import pytest
from scratch import eventually


class Watcher:
    def __init__(self, process):
        self.process, self._lines = process, queue.Queue()
        self.reader = threading.Thread(target=lambda: [*map(self._lines.put, process.stderr), self._lines.put("")])
        self.reader.start()

    def rest(self):
        """Return what it printed until it next came to rest."""
        text = ""
        while "watching for changes" not in (line := self._lines.get(timeout=60)):
            assert line and text.count(" changed\n") < 20, text
            text += line
        return text


@pytest.fixture
def watch(project):
    started = []

    def watch(*words):
        started.append(Watcher(project.spawn("run", "--watch", *words)))
        return started[0]

    yield watch
    for watcher in started:
        watcher.process.send_signal(signal.SIGINT)
        assert watcher.process.wait(60) == 130
        watcher.reader.join()


def test_it_follows_hidden_inputs_globs_and_code(project, watch):
    project.write("../outside.txt", "o")
    project.write("src/a.txt", "a")
    project.write("helper.py", "WORD = 'w'")
    project.declare("""
        import helper

        @task
        def join(files, to):
            to.write_text(helper.WORD + open("../outside.txt").read() + "".join(f.read_text() for f in files))

        join(glob("src/**/*.txt"), out("build/all"))
    """)
    watcher = watch()
    watcher.rest()
    for path, text, result in [
        ("../outside.txt", "O", "wOa"),
        ("src/b.txt", "b", "wOab"),
        ("src/deep/c.txt", "c", "wOabc"),
        ("src/deep/d.txt", "d", "wOabcd"),
        ("helper.py", "WORD = 'W'", "WOabcd"),
        ("src/a.txt", "A", "WOAbcd"),
    ]:
        project.write(path, text)
        eventually(lambda: watcher.rest() and project.read("build/all") == result)  # noqa: B023
    (project / "build/all").unlink()
    assert "from cache" in watcher.rest()


def test_it_goes_on_after_failures_and_mistakes(project, watch):
    project.write("ensue.toml", "jobs = [")
    project.write("helper.py", "1 / 0")
    project.write("hidden.txt", "bad")
    (project / "src").mkdir()
    project.declare("""
        import helper
        sh("cat {a} {b} > {o}; grep -q good hidden.txt", a=glob("src/*.c")[0], b=Path("late.txt"), o=out("build/o"))
    """)
    watcher = watch()
    assert "not valid TOML" in watcher.rest()
    for path, text, said in [
        ("ensue.toml", "", "ZeroDivisionError"),
        ("helper.py", "import extra", "No module named"),
        ("extra.py", "", "IndexError"),
        ("src/a.c", "", "late.txt, the input"),
        ("late.txt", "", "1 failed"),
        ("hidden.txt", "good", "1 executed"),
    ]:
        project.write(path, text)
        assert said in watcher.rest()


def test_neither_its_own_writes_nor_unrelated_files_set_it_off(project, watch):
    project.write("src/a.c", "1")
    project.write("shared.log", "")
    project.declare("""
        stamp = sh("ls . > {o}; date +%N >> {o}; mktemp ./made.XXXX", o=out("stamp")).options(always=True)
        sh("cat {s} {c} shared.log > {o}; echo >> shared.log", s=stamp, c=glob("src/*.c"), o=out("all"))
        sh("touch {o} left.$$; false", o=out("half"))
    """)
    watcher = watch("-k")
    assert "1 failed" in watcher.rest()
    for text in "23":
        project.write(f"src/.a.c.{text}.swp", "")
        project.write(f"src/notes{text}.txt", "")
        project.write("src/a.c", text)
        said = watcher.rest()
        assert said.startswith("ensue: src/a.c changed\n") and said.count("3 tasks") == 1, said


@pytest.mark.parametrize("ending", ["true", "test $(cat {o}) = two"])
def test_an_edit_during_a_run_is_not_missed(project, watch, ending):
    project.write("hidden.txt", "one")
    wait = "touch ../read; while [ ! -e ../go ]; do sleep 0.02; done"
    project.declare(f'sh("cat hidden.txt > {{o}}; {wait}; {ending}", o=out("o")).options(ignore=["/**/go"])')
    watcher = watch()
    eventually((project / "../read").exists)
    project.write("hidden.txt", "two")
    project.write("../go", "")
    watcher.rest()
    assert project.read("o") == "two"


@pytest.mark.parametrize("word", ["buidl", "rate=1"])
def test_a_mistake_in_the_call_ends_it(project, word):
    project.declare('sh("true").options(name="build")')
    assert word.partition("=")[0] in project.error("run", "--watch", word)


def test_a_function_runs_again_without_a_new_import(project, watch):
    project.write("in.txt", "1")
    project.declare("""
        os.system("echo >> ../imports")

        @task
        def copy(src, to):
            to.write_text(src.read_text())

        copy(Path("in.txt"), out("out.txt"))
    """)
    watcher = watch()
    watcher.rest()
    project.write("in.txt", "2")
    watcher.rest()
    assert (project.read("out.txt"), project.read("../imports")) == ("2", "\n")


def test_the_manuals_example_and_a_new_link_to_a_library(project, watch):
    project.write("name.txt", "world")
    library = project.write("../library", "hello")
    project.declare('sh("echo $(cat ../library name.txt) > {to}", to=out("build/greeting"))')
    watcher = watch()
    watcher.rest()
    (project / "../link").hardlink_to(library)
    project.write("name.txt", "there")
    assert watcher.rest().startswith("ensue: name.txt changed\nexecuted   build/greeting")
    project.write("../link", "hi")
    watcher.rest()
    assert project.read("build/greeting") == "hithere\n"
