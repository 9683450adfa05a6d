"""`ensue.run` keeps its engine between calls, and answers as a fresh one would."""

import os
import sys
from textwrap import dedent

import pytest
from scratch import eventually

TOP = """
import os, random, resource, subprocess
from pathlib import Path
import ensue
"""


def script(project, text):
    return project.script(TOP + dedent(text)).split("\n")[:-1]


def test_calls_that_take_turns_are_answered_without_a_run_until_an_input_changes(project):
    project.write("in.txt", "a")
    printed = script(
        project,
        """
        @ensue.task
        def read(times):
            return open("in.txt").read() * times

        def some():
            print(*(ensue.run(read(times)) for times in (1, 2, 3)), len(os.listdir(".ensue/plans")))

        some()
        subprocess.run("rm .ensue/plans/*", shell=True)
        some()
        Path("in.txt").write_text("b")
        some()
    """,
    )
    assert printed == ["a aa aaa 3", "a aa aaa 0", "b bb bbb 3"]


def test_a_result_that_is_not_cached_or_was_replaced_is_not_remembered(project):
    project.declare("@task\ndef draw(n):\n    return os.urandom(8).hex()\ndraw(param('n', 0))")
    printed = script(
        project,
        """
        @ensue.task(cache=False)
        def fresh(n):
            return os.urandom(8).hex()

        print(len({ensue.run(fresh(n)) for n in (1, 2, 1)}))
        first, _, again = (ensue.run("draw", params={"n": n}) for n in (1, 2, 1))
        subprocess.run(["ensue", "run", "draw", "n=1", "--force"], check=True)
        print(first == again, first == ensue.run("draw", params={"n": 1}))
    """,
    )
    assert printed == ["3", "True False"]


def test_calls_that_share_an_output_each_leave_their_own(project):
    printed = script(
        project,
        """
        for word in "aba":
            print(ensue.run(ensue.sh("printf {w} > {o}", w=word, o=ensue.out("word"))).read_text())
    """,
    )
    assert printed == list("aba")


def test_what_the_script_changes_between_calls_counts(project):
    project.write("config.py", "RATE = 1")
    printed = script(
        project,
        """
        import config

        @ensue.task
        def look(n):
            mask, files = os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return [config.RATE, os.environ.get("WORD"), mask, files]

        @ensue.task
        def draw():
            return random.random()

        os.umask(0o022)
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))
        print(ensue.run(look(0)))
        config.RATE = 2
        print(ensue.run(look(0)))
        os.environ["WORD"] = "set"
        print(ensue.run(look(0)))
        os.umask(0o077)
        print(ensue.run(look(1)))
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        print(ensue.run(look(2)))
        for seed in (1, 2, 1):
            random.seed(seed)
            assert ensue.run(draw()) == random.Random(seed).random()
    """,
    )
    rows = [[1, None, 18, 500], [2, None, 18, 500], [2, "set", 18, 500], [2, "set", 63, 500], [2, "set", 63, 400]]
    assert printed == list(map(str, rows))


@pytest.mark.skipif(sys.platform != "linux", reason="libraries are kept only where tasks are traced")
def test_libraries_stay_but_nothing_of_a_run_does_and_all_ends_with_the_script(project):
    project.env["PYTHONPATH"] = str(project.write("../site/lib.py", "import os\nPID, CALLS = os.getpid(), []").parent)
    project.write("own.py", "import lib\nlib.CALLS.append('import')")
    first, second = script(
        project,
        """
        import lib

        @ensue.task
        def use(n):
            import own
            lib.CALLS.append("task")
            return f"{lib.PID} {lib.CALLS}"

        print(ensue.run(use(1)), ensue.run(use(2)), sep="\\n")
    """,
    )
    assert first == second and first.endswith("['import', 'task']")
    eventually(lambda: not os.path.exists(f"/proc/{first.split()[0]}/fd/0"))


def test_threads_forks_and_a_killed_engine(project):
    printed = script(
        project,
        """
        from concurrent.futures import ThreadPoolExecutor
        from ensue import api

        def echo(word):
            return ensue.run(ensue.sh("echo {w}", w=word).options(name=word), quiet=True)

        print(echo("a"))
        if not os.fork():
            os._exit(echo("b") != "b")
        print(os.wait()[1])
        engine = api._engines._idle[0]._process
        engine.kill()
        engine.wait()
        print(echo("c"))
        with ThreadPoolExecutor(2) as pool:
            print(*pool.map(echo, "de"))
    """,
    )
    assert printed == ["a", "0", "c", "d e"]


def test_an_edit_is_seen_after_a_long_series_of_hits_on_many_files(project):
    for number in range(700):
        project.write(f"data/{number}", "1")
    printed = script(
        project,
        """
        @ensue.task
        def total():
            return sum(int(Path(f"data/{number}").read_text()) for number in range(700))

        print({ensue.run(total()) for _ in range(15)})
        Path("data/5").write_text("2")
        print(ensue.run(total()))
    """,
    )
    assert printed == ["{700}", "701"]
