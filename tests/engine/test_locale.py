"""In the C locale, Python sets LC_CTYPE for itself. Commands do not get that, and functions do, as by hand."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a process's first environment")

PROBE = "printf é | wc -m; printenv LC_CTYPE || echo unset"
LOCALES = [{}, {"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LC_CTYPE": "C.UTF-8"}, {"LC_ALL": "C"}]


@pytest.fixture
def project(project):
    project.env = {name: value for name, value in project.env.items() if not name.startswith(("LANG", "LC_"))}
    return project


def by_hand(project, *words):
    done = subprocess.run(words, cwd=project.root, env=project.env, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("locale", LOCALES, ids=str)
def test_commands_and_functions_see_what_they_would_by_hand(project, locale):
    project.env |= locale
    project.write("é.txt", "text")
    look = f"print(os.environ.get('LC_CTYPE'), os.popen({PROBE!r}).read(), open('é.txt').read())"
    project.declare(f"""
        import contextlib

        sh("({PROBE}; cat {{source}}) > {{to}}", source=Path("é.txt"), to=out("build/commandé"))

        @task
        def look(to):
            with open(to, "w") as file, contextlib.redirect_stdout(file):
                {look}

        look(out("build/functioné"))
    """)

    project.build()

    assert project.read("build/commandé") == by_hand(project, "sh", "-c", PROBE) + "text"
    assert project.read("build/functioné") == by_hand(project, sys.executable, "-c", "import os; " + look)
    assert project.build().rested


def test_do_and_ninja(project):
    project.write("build.ninja", f"rule probe\n  command = ({PROBE}) > $out\nbuild é.txt: probe\n")

    by_hand(project, "ensue-ninja")

    assert project.read("é.txt") == project.ensue("do", "sh", "-c", PROBE).stdout == "2\nunset\n"


def test_through_the_daemon(project):
    project.declare(f"sh({PROBE!r}).options(name='probe')")
    project.ensue("daemon", "start")
    try:
        assert project.value("probe") == "2\nunset"
        assert project.value("probe", LC_CTYPE="POSIX") == "2\nPOSIX"
        assert "calls served: 2" in project.ensue("daemon", "status").stdout
    finally:
        project.ensue("daemon", "stop")


def test_tasks_of_a_script_get_its_environment_as_it_is(project):
    printed = project.script(f"""
        import os, ensue

        print(ensue.run(ensue.sh({PROBE!r})))
        del os.environ["LC_CTYPE"]
        print(ensue.run(ensue.sh({PROBE!r})))
    """)

    assert printed.split() == ["1", "C.UTF-8", "2", "unset"]
