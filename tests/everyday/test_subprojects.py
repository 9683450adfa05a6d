"""`include`."""

import pytest

LIBRARY = """
    from pathlib import Path
    from ensue import glob, out, sh, task
    import helpers
    archive = sh("cat {files} > {o}", files=glob("src/*.txt"), o=out("build/archive")).options(name="archive")
    @task
    def find(file):
        return [file]
    @task
    def shout(files):
        return sh("echo {text} > {o}", text=helpers.loud(files[0].read_text()), o=out("build/loud"))
    shout(find(archive))
    @task
    def read():
        return Path("src/a.txt").read_text() + "1"
    read()
"""


@pytest.fixture
def monorepo(project):
    project.write("lib/src/a.txt", "a")
    project.write("lib/helpers.py", "def loud(text):\n    return text.upper()\n")
    project.write("lib/ensuefile.py", LIBRARY)
    project.declare('from ensue import include\nsh("cat {a} {a} > {o}", a=include("lib").archive, o=out("build/app"))')
    return project


def test_paths_and_names_start_from_the_sub_project(monorepo):
    assert monorepo.build().ran == ["build/app", "lib/archive", "lib/build/loud", "lib/find", "lib/read", "lib/shout"]
    assert (monorepo.read("build/app"), monorepo.read("lib/build/loud")) == ("aa", "A\n")
    assert monorepo.build().rested
    monorepo.replace("lib/ensuefile.py", '+ "1"', '+ "2"')
    monorepo.replace("lib/helpers.py", "text.upper()", "text * 3")
    assert monorepo.build().ran == ["lib/build/loud", "lib/read", "lib/shout"]


def test_a_call_from_inside_works_on_its_own_tasks(monorepo):
    monorepo.build()
    inside = type(monorepo)(monorepo / "lib", monorepo.cache)
    assert inside.build().rested
    monorepo.write("lib/src/b.txt", "b")
    assert "lib/archive" in inside.build().ran
    assert inside.value("read") == "a1"
    inside.ensue("clean")
    assert monorepo.read("build/app") == "aa" and not (monorepo / "lib/build/archive").exists()
    monorepo.declare("")
    assert "no longer includes 'lib'" in inside.error("run")
    assert "archive" in inside.build().ran


def test_mistakes_are_named(monorepo):
    monorepo.write("helpers.py", "")
    assert "both have a module 'helpers'" in monorepo.error("run")
    monorepo.write("lib/ensuefile.py", "import ensue\nensue.include('..')")
    assert "ensuefile.py includes lib/ensuefile.py includes ensuefile.py" in monorepo.error("run")
    monorepo.write("lib/ensuefile.py", "import ensue\nensue.include('gone')")
    assert "there is no lib/gone/ensuefile.py" in monorepo.error("run")


def test_a_plain_import_of_a_build_file_is_refused(project):
    project.write("lib/ensuefile.py", 'from ensue import *\narchive = sh("ar rc {a} {o}", a=out("a"), o=glob("*.o"))')
    project.declare("from lib.ensuefile import archive")
    assert "use include('lib')" in project.error("run")
