"""The fallback where tracing is refused."""

import pytest


@pytest.fixture
def blind(project):
    project.env["ENSUE_TRACE"] = "0"
    return project


def test_python_is_still_followed(blind):
    blind.write("hidden.txt", "1")
    blind.write("helper.py", "WORD = 'a'")
    blind.write("script.py", "import helper; print(helper.WORD)")
    blind.declare("""
        @task
        def read(to):
            (to / "copy").write_text(text := Path("hidden.txt").read_text())
            return text

        read(out_dir("build/read")), sh("python script.py > {o}", o=out("build/o"))
    """)
    assert "not traced" in blind.build().stderr and blind.build().rested
    blind.write("hidden.txt", "2")
    blind.write("helper.py", "WORD = 'b'")
    assert blind.build().ran == ["build/o", "read"]
    assert (blind.read("build/o"), blind.read("build/read/copy")) == ("b\n", "2")


def test_a_depfile_and_an_output_folder(project):
    project.write("a.h", "one")
    project.write("a.c", '#include "a.h"')
    project.write("build/out/a.i", "mine")
    project.declare("""
        sh("cc -E -P -MD -MF build/a.d {c} -o {to}/a.i", c=Path("a.c"), to=out_dir("build/out")).options(
            name="cpp", trace=False, depfile="build/a.d")
    """)
    project.build()
    assert project.rescued() == ["mine"] and project.build().rested
    project.write("a.h", "two")
    assert project.build().why("cpp") == "file a.h changed" and project.read("build/out/a.i").strip() == "two"


def test_an_untraced_result_never_stands_in_for_a_traced_one(blind):
    blind.declare('sh("touch {o}", o=out("o"))')
    blind.build()
    assert blind.build(ENSUE_TRACE="1").ran == ["o"]


def test_ensue_inside_a_traced_task_falls_back(project):
    project.write("inner/ensuefile.py", "from ensue import *\nsh('echo hi > {o}', o=out('o'))")
    project.declare("""sh("ensue run").options(name="outer", cwd="inner", env=["ENSUE_CACHE_DIR"])""")
    assert project.build("outer").ran == ["outer"] and project.read("inner/o") == "hi\n"
