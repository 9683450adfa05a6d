"""Interactive tasks, debuggers, progress bars and services."""

import itertools
import os
import pstats
import pty
import select
import signal
import time

import pytest
from scratch import eventually

from ensue.cli import escapes


def converse(project, words, *exchanges, no_color="1", program="ensue"):
    """Run on a terminal, type each reply once its cue appears, and return the exit status and all that was shown."""
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(project.root)
        os.execvpe(program, [program, *words], project.env | {"TERM": "xterm", "NO_COLOR": no_color})
    shown, waiting, deadline = b"", list(exchanges), time.monotonic() + 60
    while select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0]:
        try:
            shown += os.read(terminal, 65536)
        except OSError:
            break
        if waiting and waiting[0][0] in shown:
            os.write(terminal, waiting.pop(0)[1])
    else:
        os.kill(pid, signal.SIGKILL)
    os.close(terminal)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), shown.decode()


def test_an_interactive_task_has_a_controlling_terminal(project):
    project.write("ask.sh", "trap 'echo caught; exit' INT; read -p 'name? ' x < /dev/tty; echo got-$x; read y")
    project.declare('sh("bash ask.sh || true").options(name="ask", interactive=True)')
    _, shown = converse(project, ["run", "ask"], (b"name? ", b"Ada\n"), (b"got-Ada", b"\x03"))
    assert "caught" in shown and "interrupted" not in shown
    assert "terminal" in project.error("run", "ask", status=1)


def test_a_result_changed_at_a_breakpoint_is_not_reused(project):
    project.declare("""
        @task
        def train():
            losses = [21]
            breakpoint()
            return losses
        train()
    """)
    status, shown = converse(project, ["get", "train"], (b"(Pdb)", b"losses.append(7)\nc\n"))
    assert status == 0 and "[21, 7]" in shown
    assert "breakpoint(), which needs a terminal" in project.error("run", status=1)


def test_debug_stops_at_the_failure_and_stores_nothing(project):
    project.declare("""
        @task
        def train(rows):
            return 42 / rows
        train(param("rows", 1))
    """)
    status, shown = converse(project, ["debug", "train", "rows=0", "--pdb"], (b"(Pdb)", b"p rows + 2121\nbt\nq\n"))
    assert status == 1 and "debugging.py" not in shown and shown.count("2121") == 2
    project.ensue("debug", "train", "--profile", "../profile")
    assert "train" in pstats.Stats(str(project / "../profile")).get_stats_profile().func_profiles
    assert project.build().ran == ["train"]


def test_a_progress_bar_shows_while_its_task_runs(project):
    project.declare(r"""
        sh("printf '\\rstep 1\\rstep 2' >&2; sleep 1; echo > {o}", o=out("build/o"))
    """)
    assert "build/o  step 2" in converse(project, ["run"])[1].partition("executed")[0]


@pytest.mark.parametrize("command", ["{cc} -Wall -g -c a.c -o {o}", "make -s"])
def test_a_compiler_keeps_its_colour_only_on_a_terminal(project, command):
    project.write("a.c", "int f(void) { int unused; return 0; }\n")
    project.write("Makefile", "build/a.o: a.c\n\tcc -Wall -g -c a.c -o $@\n")
    project.declare(f'sh("{command}", cc="cc", o=out("build/a.o"))')
    coloured = "\x1b[01;35m\x1b[Kwarning"
    assert coloured in converse(project, ["run"], no_color="")[1]
    made = (project / "build/a.o").read_bytes()
    assert project.build().rested
    assert coloured in converse(project, ["log", "build/a.o"], no_color="")[1]
    log = project.ensue("log", "build/a.o").stdout
    assert "warning: unused" in log and "\x1b" not in log

    (project / "build/a.o").unlink()
    shown = converse(project, ["run"], no_color="")[1]
    assert "from cache" in shown and coloured in shown
    (project / "build/a.o").unlink()
    piped = project.build()
    assert piped.restored and log in piped.stderr and "\x1b" not in piped.stderr

    assert log in project.build("--force").stderr
    assert (project / "build/a.o").read_bytes() == made
    assert coloured not in converse(project, ["run", "--force"])[1]


def test_only_a_compiler_gets_a_terminal_and_none_of_its_output_is_lost(project):
    project.declare("""
        first = sh("test -t 2 && ! test -t 1 && seq 100000 >&2 # cc").options(name="compile")
        sh("! test -t 2 # main.cc").options(name="other", after=first)
    """)
    assert converse(project, ["run", "-j1", "other"], no_color="")[0] == 0
    assert project.ensue("log", "compile").stdout.split() == [str(n) for n in range(1, 100001)]


def test_an_escape_sequence_is_removed_wherever_a_log_is_cut():
    log = b"\x1b[01;35m\x1b[Kwarning\x1b[m [\x1b]8;;https://gcc.gnu.org\x07-Wall\x1b]8;;\x1b\\]\n"
    for cut in range(len(log)):
        assert b"".join(escapes.removed([log[:cut], log[cut:]])) == b"warning [-Wall]\n"


def test_the_log_of_a_service_outlasts_the_runs_of_watch(project):
    project.write("page", "one")
    project.write("note", "one")
    project.declare("""
        sh("cp note {o}", o=out("build/note"))
        sh("echo serving $(cat {page}); sleep 600", page=Path("page")).options(name="serve", service=True)
    """)
    watching = project.spawn("run", "--watch", "serve", "build/note")

    def next_run():
        return "".join(itertools.takewhile(lambda line: "watching for changes" not in line, watching.stderr))

    try:
        assert "started    serve" in next_run()
        following = project.spawn("log", "-f", "serve")
        assert following.stdout.readline() == "serving one\n"
        project.write("note", "two")
        assert "running    serve" in next_run()
        assert project.ensue("log", "serve").stdout == "serving one\n"
        project.write("page", "and two")
        shown_by_the_run = next_run()  # A quick service has printed its line by the end of the run.
        assert "restarted  serve" in shown_by_the_run
        assert following.stdout.readline() == "serving and two\n"
    finally:
        watching.send_signal(signal.SIGINT)
        shown_later = watching.stderr.read()
        watching.communicate(timeout=60)
    assert following.communicate(timeout=60) == ("", "")
    assert (shown_by_the_run + shown_later).count("serve | serving and two") == 1
    assert project.ensue("log", "serve").stdout == "serving and two\n"


def test_ctrl_c_stops_a_service_and_who_waits_for_it_is_named(project):
    project.declare("""
        server = sh("echo listening; sleep 600").options(name="serve", service=True)
        sh("true").options(name="visit", after=server)
    """)
    status, shown = converse(project, ["run", "visit"], (b"serve | listening", b"\x03"))
    assert status == 130 and "stopped    serve" in shown and shown.count("listening") == 1
    assert "2 tasks: 1 skipped, 1 stopped" in shown and "failed" not in shown
    assert "'visit' waits until the service 'serve' has ended" in shown


SERVICES = {
    "command": 'sh("echo $$ $(cat {site}) >> ../served; sleep 600", site=site).options(name="serve", service=True)',
    "function": """
@task(service=True)
def serve(site):
    with open("../served", "a") as file:
        print(os.getpid(), site.read_text(), file=file)
    __import__("time").sleep(600)
serve(site)
""",
}


@pytest.mark.parametrize("kind", SERVICES)
def test_watch_restarts_a_service_only_for_what_it_needs(project, kind):
    def served():
        return [line.split() for line in project.read("../served").splitlines()]

    project.write("../served", "")
    project.write("page", "one")
    project.write("note", "one")
    copies = 'site = sh("cp page {o}", o=out("build/page"))\nsh("cp note {o}", o=out("build/note"))\n'
    project.declare(copies + SERVICES[kind])
    watching = project.spawn("run", "--watch", "serve", "build/note")
    try:
        eventually(served)
        project.write("note", "two")
        eventually(lambda: (project / "build/note").exists() and project.read("build/note") == "two")
        project.write("page", "two")
        eventually(lambda: len(served()) > 1)
        assert not os.path.exists(f"/proc/{served()[0][0]}")
    finally:
        watching.send_signal(signal.SIGINT)
        watching.communicate(timeout=60)
    assert [page for _, page in served()] == ["one", "two"]
    assert not os.path.exists(f"/proc/{served()[1][0]}")


def test_a_function_is_refused_another_python(project):
    project.write("other/python", "#!/bin/sh\n", executable=True)
    project.write("activate", '#!/bin/sh\nPATH=$PWD/other:$PATH exec "$@"\n', executable=True)
    project.declare("""
        @task(wrap="./activate")
        def fit():
            return 1
        fit()
    """)
    assert "other/python, but a function runs in Ensue's own Python" in project.error("run", status=1)
