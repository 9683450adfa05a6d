"""Signals, stray processes, and runs beside each other."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from promises.processes import kill_tree, working_in
from scratch import Build, eventually


def finished(process):
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    return Build(subprocess.CompletedProcess([], 0, stdout, stderr))


def hears(process, words):
    """Read a run's progress until it says something."""
    assert any(words in line for line in process.stderr)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_task_that_tidies_up_and_exits_0_when_stopped_is_no_success(project, gate, how):
    project.declare(
        f"""sh("trap 'exit 0' TERM; echo half > {{o}}; {gate.wait}; echo whole > {{o}}", o=out("build/o"))"""
    )
    process = gate.hold()
    process.send_signal(how)
    assert process.wait(60) == 130
    eventually(lambda: not working_in(project))
    gate.open()
    assert project.clone("other").build().ran == ["build/o"]
    project.build()
    assert (project.read("build/o"), project.rescued()) == ("whole\n", [])


def test_the_next_run_waits_for_the_children_of_a_killed_one(project, gate):
    child = f"trap '' TERM; {gate.wait}; echo late >> {{o}}"
    project.declare(f'sh("echo early > {{o}}; ({child}) & wait", o=out("build/o"))')
    gate.hold().kill()
    second = project.spawn("run")
    hears(second, "waiting for another run")
    gate.finish(second)
    assert project.read("build/o") == "early\nlate\n"


@pytest.mark.parametrize("child", ["sleep 600", "setsid sleep 600", "(trap '' TERM; sleep 600)"])
def test_a_background_child_holds_up_nothing_and_does_not_outlive_the_run(project, child):
    project.declare(f'sh("{child} & touch {{o}}", o=out("build/o"))')
    assert project.build().ran == ["build/o"]
    eventually(lambda: not working_in(project))


@pytest.mark.parametrize("whole", [False, True], ids=["engine", "everything"])
def test_a_killed_task_owns_what_it_left_and_costs_no_other_task(project, gate, whole):
    project.declare(f"""
        first = sh("echo > {{o}}", o=out("build/first"))
        sh("test -e side || echo once > side; cat side >> {{d}}/page; {gate.wait}", f=first, d=out_dir("build/site"))
    """)
    process = gate.hold()
    kill_tree(process.pid) if whole else process.kill()
    eventually(lambda: not working_in(project))
    gate.open()
    assert project.build().ran == ["build/site"]
    assert project.read("side") == project.read("build/site/page") == "once\n"
    assert project.build().rested


def test_a_kill_during_an_overwrite_loses_nothing(project, gate):
    project.write("build/site/page", "mine")
    project.declare(f'sh("echo made > {{d}}/page; {gate.wait}", d=out_dir("build/site"))')
    kill_tree(gate.hold().pid)
    gate.open()
    project.build()
    assert "mine" in project.rescued()
    project.ensue("clean")
    assert not (project / "build/site/page").exists()


def test_a_kill_does_not_let_a_changed_source_pass_for_an_output(project, gate):
    project.write("inbox/letter", "the only copy")
    project.declare(f'sh("mv inbox/letter kept || true; {gate.wait}; touch {{o}}", o=out("build/o"))')
    gate.hold().kill()
    eventually(lambda: not working_in(project))
    gate.open()
    project.build()
    assert "the only copy" in project.rescued()


def test_a_second_run_works_beside_a_long_one_and_waits_only_for_what_they_share(project, gate):
    project.declare(f"""
        slow = sh("{gate.wait}; echo $RANDOM > {{o}}", o=out("build/slow"))
        sh("cp {{i}} {{o}}", i=slow, o=out("build/after"))
        sh("touch {{o}}", o=out("build/quick"))
    """)
    first = gate.hold("build/slow")
    assert project.build("build/quick").ran == ["build/quick"]
    assert "is running" in project.ensue("clean", "build/slow").stderr
    second = project.spawn("run", "--json", "build/after")
    hears(second, "waiting for another run")
    gate.finish(first)
    assert finished(second).ran == ["build/after"]
    assert project.build().rested


def test_many_runs_in_one_project_do_each_task_once(project):
    project.declare("""
        @task
        def count(files):
            return len(files)

        count([
            sh("echo {n} | tee -a {o}.side >> {d}/{n}; touch {o}", n=n, o=out(f"build/{n}"), d=out_dir("build/site"))
            for n in range(20)
        ])
    """)
    builds = list(map(finished, [project.spawn("run", "--json") for _ in range(4)]))
    assert sum(len(build.ran) for build in builds) == 21
    assert all(project.read(f"build/{n}.side") == project.read(f"build/site/{n}") == f"{n}\n" for n in range(20))
    assert project.rescued() == []
    assert project.build().rested


def test_runs_with_different_parameters_at_once_poison_nothing(project):
    project.declare("""
        last = sh("echo {n} > {o}", n=param("n", 0), o=out("build/0"))
        for step in range(1, 8):
            last = sh("cat {i} > {o}", i=last, o=out(f"build/{step}"))
    """)
    for process in [project.spawn("run", f"n={n}") for n in range(3)]:
        assert "Traceback" not in process.communicate(timeout=60)[1]
    for n in range(3):
        project.build(f"n={n}")
        assert project.read("build/7") == f"{n}\n"
    assert project.rescued() == []


def test_a_run_gets_its_own_value_while_another_rewrites_its_input(project, gate):
    project.declare(f"""
        made = sh("echo {{n}} > {{o}}", n=param("n", 1), o=out("build/made"))
        slow = sh("{gate.wait}; touch {{o}}", made=made, o=out("build/slow"))
        sh("cat {{made}}", made=made, slow=slow).options(name="show", always=False)
    """)
    first = gate.hold("n=1")
    second = project.spawn("run", "build/made", "n=2")
    assert "waiting for another run" in second.stderr.readline()
    gate.finish(first)
    gate.finish(second)
    assert project.value("show", "n=1") == "1"


def test_many_projects_share_one_cache_while_it_is_trimmed(project):
    project.declare('[sh("seq {n} 9000 > {o}", n=n, o=out(f"build/{n}")) for n in range(30)]')
    project.build()
    others = [project.clone(f"other{number}") for number in range(3)]
    runs = [other.spawn("run", "--json") for other in others]
    while any(run.poll() is None for run in runs):
        project.ensue("cache", "trim", ENSUE_CACHE_SIZE="1")
    for other, run in zip(others, runs, strict=True):
        finished(run)
        assert all(other.read(f"build/{n}") == project.read(f"build/{n}") for n in range(30))


def test_a_value_trimmed_between_its_lookup_and_its_use_is_made_again(project, gate):
    project.declare(f"""
        @task
        def large():
            return list(range(9000))

        @task
        def total(numbers, after):
            return sum(numbers)

        total(large(), sh("{gate.wait}; touch {{o}}", o=out("build/o")).options(after=[large()]))
    """)
    process = gate.hold()
    shutil.rmtree(project.cache)
    gate.finish(process)
    assert project.value("total") == sum(range(9000))


def test_restored_programs_run_while_others_are_being_restored(project):
    project.declare("""
        for n in range(15):
            program = sh("cp /bin/echo {o}", o=out(f"build/echo{n}"))
            sh("./{p} {word} > {o}", p=program, word=param("word", "one"), o=out(f"build/said{n}"))
    """)
    project.build()
    shutil.rmtree(project / "build")
    build = project.build("word=two", "-j", "4")
    assert len(build.ran) == len(build.restored) == 15


def test_no_state_of_one_call_from_python_leaks_into_the_next(project):
    said = project.script("""
        import os
        from pathlib import Path
        import ensue

        @ensue.task
        def read():
            return Path("in").read_text() + os.environ.get("END", "")

        if __name__ == "__main__":
            for text, end in ["1a", "2a", "2b"]:
                Path("in").write_text(text)
                os.environ["END"] = end
                print(ensue.run(read()))
    """)
    assert said.split() == ["1a", "2a", "2b"]


def test_an_output_made_on_another_machine_is_given_a_moment_to_appear(project):
    project.write("launch", '#!/bin/sh\nexec "$@"\n', executable=True)
    os.mkfifo(signal_file := project.root.parent / "made")
    project.declare(f'sh("echo > {signal_file}", o=out("build/o")).options(wrap="./launch")')
    process = project.spawn("run", "--json")
    signal_file.read_text()
    project.write("build/o", "from afar")
    assert finished(process).ran == ["build/o"]


@pytest.mark.parametrize("text", ["true", "ls {site}", "test -e {site}/busy || true"])
def test_what_a_running_neighbour_adds_to_a_shared_folder_does_not_count(project, gate, text):
    project.declare(f"""
        def turn(signal, awaited):
            return f"touch {gate.folder}/{{signal}}; until [ -e {gate.folder}/{{awaited}} ]; do sleep 0.01; done; "

        site = sh("touch {{d}}/first", d=out_dir("build/site"))
        busy = turn("start", "reading") + "touch {{d}}/busy; " + turn("written", "end")
        sh(busy, d=out_dir("build/site")).options(name="busy")
        reader = sh(turn("reading", "written") + "{text}; touch {{o}}", site=site, o=out("build/read"))
        sh("touch {gate.folder}/end {{o}}", reader=reader, o=out("build/last"))
    """)
    project.build("-j", "2")
    assert project.build().rested


@pytest.mark.parametrize("words", ["run -n", "why build/o", "clean --orphans", "run --watch"])
def test_ctrl_c_while_a_command_only_decides_ends_it(project, words):
    """Decisions take milliseconds, so the signal is raised from inside them."""
    project.declare('sh("echo made > {o}", o=out("build/o")).options(always=True)')
    project.build()
    script = """if True:
        import signal
        from ensue.cli.start import main
        from ensue.engine.build import Build, Mode

        def interrupted(self, *arguments, plain=Build._until_settled):
            if self.request.mode is Mode.DRY:
                signal.raise_signal(signal.SIGINT)
            plain(self, *arguments)

        Build._until_settled = interrupted
        main()
    """
    command = [sys.executable, "-c", script, *words.split()]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (130, ""), done.stderr
    assert project.read("build/o") == "made\n"
