"""A tool that keeps state skips work, and leaves in its output folder what it has stopped making."""

import importlib.util
import os
import shutil

import pytest

# It copies the pages that a list names, unless they are drafts, and never looks at its outputs.
TOOL = """
    for name in $(cat list); do
        test work/$name -nt pages/$name.md && continue
        echo step $name >&2
        grep -q draft pages/$name.md || cp pages/$name.md site/$name.html
        touch work/$name
    done
    if grep -q map settings; then echo map > site/map; fi
    if grep -q folder settings; then mkdir -p site/empty; fi
"""


@pytest.fixture
def site(project):
    project.write("tool.sh", TOOL)
    for path, text in {"list": "a b", "settings": "map folder", "pages/a.md": "one", "pages/b.md": "b"}.items():
        project.write(path, text)
    project.declare('sh("mkdir -p {w}; sh tool.sh", w=state("work"), d=out_dir("site"))')
    project.build()
    return project


def made(project):
    return {path.name for path in (project / "site").iterdir()}


@pytest.mark.parametrize(
    "path, text, gone",
    [
        ("list", "a", "b.html"),
        ("pages/b.md", "draft", "b.html"),
        ("settings", "folder", "map"),
        ("settings", "map", "empty"),
    ],
)
def test_what_an_edit_stops_the_tool_from_making_goes(site, path, text, gone):
    before = made(site)
    site.write(path, text)
    site.build()
    assert made(site) == before - {gone}


def test_a_list_that_is_read_before_the_sources_are_checked_may_have_dropped_one(site):
    site.write("tool.sh", "cat list > /dev/null; ls -l pages > /dev/null\n" + TOOL)
    site.ensue("clean")
    site.build()
    site.write("list", "a")
    site.build()
    assert "b.html" not in made(site)


def test_a_file_that_is_read_with_all_of_its_folder_is_not_wanted_for_that(site):
    site.write("tool.sh", TOOL + "    cat site/*.html > all")
    site.ensue("clean")
    site.build()
    site.write("list", "a")
    site.build()
    assert (made(site), site.read("all")) == ({"a.html", "map", "empty"}, "one")


def test_a_plain_edit_redoes_one_step_and_is_never_restored(site):
    for text in ("two", "three"):
        site.write("pages/a.md", text)
        run = site.build()
        assert run.stderr.count("step ") == 1 and "starts again" not in run.stderr
        assert site.read("site/a.html") == text and "b.html" in made(site)
    assert site.build().rested
    site.ensue("clean")
    assert site.build().ran == ["site"]
    site.write("pages/a.md", "one")
    assert site.build().restored == ["site"]


@pytest.mark.skipif(not importlib.util.find_spec("sphinx"), reason="it needs Sphinx")
@pytest.mark.slow
def test_sphinx_stays_incremental_until_a_page_loses_its_picture(project):
    project.write("docs/conf.py", "import sys; sys.path.append('.'); extensions = ['sphinx.ext.autodoc']")
    project.write("docs/index.rst", "Index\n=====\n\n.. toctree::\n\n   api/index\n\n.. image:: logo.svg\n")
    project.write("docs/api/index.rst", "API\n===\n\n.. automodule:: library\n")
    project.write("docs/logo.svg", "<svg/>")
    project.write("library.py", '"""One."""')
    project.declare('sh("sphinx-build -d {work} docs {to}", work=state("build/doctrees"), to=out_dir("build/html"))')
    project.build()
    project.write("library.py", '"""Second."""')
    assert "starts again" not in project.build().stderr and "Second." in project.read("build/html/api/index.html")
    assert (project / "build/html/_images/logo.svg").exists()

    project.replace("docs/index.rst", ".. image:: logo.svg", "")
    project.build()
    assert not (project / "build/html/_images").exists()


def test_a_backdated_edit_that_only_one_step_reads_is_not_missed(project):
    project.write("Makefile", "work/copy: source\n\tmkdir -p work; cp source $@\n")
    project.declare('sh("make; cat source work/copy > {to}", work=state("work"), to=out("both"))')
    before = project.write("source", "old ").stat()
    project.build()
    os.utime(project.write("source", "new "), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "dated before its last run" in project.build().stderr
    assert project.read("both") == "new new "


def test_an_edit_that_a_failed_try_did_not_reach_keeps_the_state(project):
    project.write("Makefile", "all: work/a work/b work/c\nwork/%: %\n\tmkdir -p work; grep ok $< && cp $< $@\n")
    project.declare('sh("make; cat work/* > {to}", work=state("work"), to=out("joined")).options(cpus=1)')
    for name in "abc":
        project.write(name, "ok")
    project.build()
    project.write("b", "ok again")
    project.write("a", "wrong")
    project.build(status=1)
    project.write("a", "ok again")
    assert "work/c" not in project.build().stderr


# This one asks for each page's output by name.
CHECKING_TOOL = """
    for name in $(cat list); do
        test site/$name.html -nt pages/$name.md && continue
        echo step $name >&2
        grep -q draft pages/$name.md || cp pages/$name.md site/$name.html
    done
    if grep -q map settings; then echo map > site/map; fi
    touch work/done
"""


def with_tool(site, text):
    site.write("tool.sh", text)
    site.ensue("clean")
    site.build()


@pytest.mark.parametrize(
    "ending, path, text, gone",
    [
        ("", "pages/b.md", "draft", "b.html"),
        ("test -e site/b.html || true", "list", "a", "b.html"),
        ("ls -l site > /dev/null", "settings", "none", "map"),
        ("du -s site > /dev/null", "list", "a", "b.html"),
    ],
)
def test_a_file_that_is_still_examined_but_no_longer_made_goes(site, ending, path, text, gone):
    with_tool(site, CHECKING_TOOL + "    " + ending)
    before = made(site)
    site.write(path, text)
    site.build()
    assert made(site) == before - {gone}


def test_a_result_with_a_file_that_was_only_asked_for_is_not_restored(site):
    with_tool(site, CHECKING_TOOL + "    test -e site/map || true")
    site.write("settings", "none")
    assert "step" not in site.build().stderr
    assert "site/map differs" in site.ensue("verify", status=1).stdout
    site.ensue("clean")
    assert site.build().ran == ["site"] and made(site) == {"a.html", "b.html"}


def test_a_file_in_the_state_that_is_no_longer_made_is_not_gathered(project):
    project.write("Makefile", "all: work/a work/b\nwork/%: %.txt\n\tmkdir -p work; cp $< $@\n")
    project.declare('sh("make; cat work/* > {to}", work=state("work"), to=out("joined"))')
    for name in "ab":
        project.write(f"{name}.txt", name)
    project.build()
    project.write("a.txt", "A")
    assert project.build().stderr.count("cp ") == 1
    project.replace("Makefile", " work/b", "")
    project.build()
    assert project.read("joined") == "A"


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_make_stays_incremental_in_an_output_folder_after_an_edit_of_a_header(project):
    rules = "all: bin/one bin/two\nbin/%: bin/%.o\n\tcc $< -o $@\nbin/%.o: %.c\n\tcc -MMD -c $< -o $@\n"
    project.write("Makefile", rules + ".SECONDARY:\n-include bin/*.d\n")
    project.write("one.c", '#include "status.h"\nint main(void) { return STATUS; }')
    project.write("two.c", "int main(void) { return 0; }")
    project.declare('sh("make; touch {w}", w=state("stamp"), to=out_dir("bin")).options(cpus=1)')
    for status, steps in enumerate([4, 2, 2]):
        project.write("status.h", f"#define STATUS {status}")
        assert project.build().stderr.count("cc ") == steps


MARKS = "mkdir -p work; touch work/CACHEDIR.TAG\n"
KEEPS_COPIES = "mkdir -p work/old; cp work/*.part work/old; cat work/*.part"


def test_a_folder_that_is_only_marked_keeps_no_file_on_signs(site):
    site.ensue("clean")
    site.declare('sh("sh tool.sh", d=out_dir("site"))')
    shutil.rmtree(site / "work")
    with_tool(site, "    " + MARKS + CHECKING_TOOL + "    test -e site/map || true")
    site.write("settings", "none")
    site.build()
    assert made(site) == {"a.html", "b.html"}
    assert site.build().rested


@pytest.mark.parametrize("taking", ["cat work/*.part", "cat work/b.part", KEEPS_COPIES])
def test_a_file_that_is_no_longer_made_is_not_taken_from_a_marked_folder(project, taking):
    project.write("tool.sh", MARKS + "for name in $(cat list); do cp $name work/$name.part; done")
    for path, text in {"list": "a b", "a": "", "b": "b"}.items():
        project.write(path, text)
    project.write("join.sh", f"sh tool.sh; cat b > /dev/null; {taking} || true")
    project.declare('sh("sh join.sh > {to}", to=out("joined"))')
    project.build()
    assert project.read("joined") == "b"
    project.write("list", "a")
    project.build()
    assert project.read("joined") == ""


def test_a_result_that_rests_on_old_files_of_a_marked_folder_is_never_restored(project):
    project.write("tool.sh", MARKS + "cat b > /dev/null; for name in $(cat list); do cp $name work/$name.part; done")
    project.write("join.sh", "sh tool.sh; cat work/a.part work/b.part || true")
    for path, text in {"list": "a b", "a": "a", "b": "b"}.items():
        project.write(path, text)
    project.declare('sh("sh join.sh > {to}", to=out("joined"))')
    project.build()
    project.write("list", "a")
    project.build()
    project.ensue("clean")
    project.build()
    assert project.read("joined") == "a"
