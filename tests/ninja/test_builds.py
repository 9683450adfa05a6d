"""Whole builds with `ensue-ninja`, from written manifests and under CMake and Meson."""

import shutil
import time
from textwrap import dedent

import pytest
from everyday.test_on_a_terminal import converse
from scratch import SCRIPTS, Project

from ninja.calls import PROGRAM, RULE, call, cmake, counts, needs, ninja


def test_what_a_command_reads_counts_and_an_old_result_comes_back(project):
    project.write("build.ninja", RULE + "build copy: sh\n  line = cp unlisted copy; echo x >> ../count; echo said\n")
    for text in ("one", "two", "one"):
        project.write("unlisted", text)
        assert "\nsaid\n" in ninja(project)
        assert project.read("copy") == text
    assert project.read("../count") == "x\nx\n"
    assert ninja(project) == "ninja: no work to do.\n"


def test_a_failure_gives_the_commands_exit_code_and_keeps_its_response_file(project):
    project.write("build.ninja", RULE + "  rspfile = sub/r\n  rspfile_content = %s 'a'\nbuild a: sh\n  line = exit 9\n")
    said = ninja(project, status=9)
    assert "FAILED: [code=9] a \nexit 9\n" in said and said.endswith("build stopped: subcommand failed.\n")
    assert project.read("sub/r") == "%s 'a'"


@pytest.mark.parametrize("untraced", ["", "  generator = 1\n"])
def test_a_file_in_the_place_of_a_response_file_is_rescued(project, untraced):
    rule = RULE + untraced + "  rspfile = notes\n  rspfile_content = words\n"
    outputs = "build.ninja a" if untraced else "a"
    project.write("build.ninja", rule + f"build {outputs}: sh\n  line = cp notes a\n")
    project.write("notes", "mine")
    assert "rescued" in ninja(project)
    assert (project.read("a"), project.rescued()) == ("words", ["mine"])
    assert not (project / "notes").exists()


def test_a_missing_source_is_named_before_anything_runs(project):
    project.write("build.ninja", RULE + "build a: sh\n  line = touch a\nbuild b: sh a gone\n  line = touch b\n")
    assert "'gone', needed by 'b', missing and no known rule" in ninja(project, status=1)
    assert not (project / "a").exists()


def test_a_phony_input_that_is_no_file_runs_its_user_every_time(project):
    project.write("build.ninja", RULE + "build FORCE: phony\nbuild a: sh | FORCE\n  line = touch a; echo >> ../count\n")
    for _ in range(3):
        ninja(project)
    assert project.read("../count") == "\n" * 3


def test_an_output_may_be_a_folder(project):
    project.write("build.ninja", RULE + "build site: sh page\n  line = mkdir -p site && cp page site/\n")
    for text in ("1", "2", "3"):
        project.write("page", text)
        ninja(project)
        assert project.read("site/page") == text
    assert "no work" in ninja(project) and project.rescued() == []


def test_a_cycle_matters_only_to_those_who_ask_for_it(project):
    project.write("build.ninja", RULE + "build a: sh b\n  line = :\nbuild b: sh a\n  line = :\n")
    project.write("build.ninja", project.read("build.ninja") + "build c: sh\n  line = touch c\n")
    ninja(project, "c")
    assert "dependency cycle: a -> b -> a" in ninja(project, "a", status=1)


def test_a_missing_dependency_is_named_and_learned(project):
    edges = "build made: sh seed\n  line = sleep 0.1; cp seed made\nbuild reader: sh\n  line = cp made reader\n"
    project.write("build.ninja", RULE + edges)
    project.write("seed", "1")
    ninja(project, "made")
    assert "add `|| made`" in ninja(project, "reader")
    project.write("seed", "2")
    ninja(project, "reader")
    assert project.read("reader") == "2"
    assert "Missing dep: reader uses made" in ninja(project, "-t", "missingdeps", status=3)


def test_a_dyndep_file_orders_edges(project):
    project.write("dd.in", "ninja_dyndep_version = 1\nbuild use: dyndep | mod\nbuild def | mod: dyndep\n")
    edges = """
        build dd: sh dd.in
          line = cp dd.in dd
        build use: sh || dd
          line = cp mod use
          dyndep = dd
        build def: sh text || dd
          line = cp text mod; touch def
          dyndep = dd
    """
    project.write("edges.ninja", edges.rstrip(" "))
    project.write("build.ninja", RULE + "include edges.ninja\n")
    for text in ("1", "2"):
        project.write("text", text)
        ninja(project, "use")
        assert project.read("use") == text
    assert "no work" in ninja(project, "use")


def test_cleaning_rescues_an_edited_output_and_finds_dead_ones(project):
    project.write("build.ninja", RULE + "build a: sh\n  line = echo 1 > a\nbuild b: sh\n  line = echo 2 > b\n")
    ninja(project)
    project.write("a", "mine")
    project.replace("build.ninja", "build b", "build c")
    assert "1 files" in ninja(project, "-t", "cleandead") and not (project / "b").exists()
    assert "1 files" in ninja(project, "-t", "clean") and project.rescued() == ["mine"]


def test_the_ensue_command_works_in_the_build_folder(project):
    project.write("build.ninja", RULE + "build a: sh\n  line = echo said; touch a\n")
    ninja(project)
    assert "a (build.ninja:3)" in project.ensue("why", "a").stdout
    assert project.ensue("log", "a").stdout == "said\n"
    assert "touch a" in project.ensue("graph").stdout
    assert "touch a" in project.read(project.ensue("report").stdout.strip())


def c_sources(project, result):
    project.write("main.c", '#include <stdio.h>\n#include "word.h"\nint main(void) { puts(WORD); }\n')
    project.write("word.h", f"#define WORD {result}\n")


def with_cmake(project):
    cmake(project, "add_executable(app main.c)")
    call(project, "cmake", "--build", "build")
    return call(project, "build/app").strip()


@needs("cmake", "cc")
def test_another_checkout_reuses_results_unless_they_hold_its_path(project):
    def compiled(checkout):
        return Project(checkout / "build", checkout.cache).ensue("why", "CMakeFiles/app.dir/main.c.o").stdout

    c_sources(project, '"plain"')
    other = project.clone("other")
    assert with_cmake(project) == with_cmake(other) == "plain"
    assert "last: from-cache" in compiled(other)
    for checkout in (project, other):
        c_sources(checkout, "__FILE__")
        call(checkout, "cmake", "--build", "build")
        assert call(checkout, "build/app").strip() == str(checkout / "word.h").replace("word.h", "main.c")


@needs("cc")
@pytest.mark.skipif(not shutil.which("meson", path=SCRIPTS), reason="needs meson")
def test_meson_regenerates_and_runs_its_tests(project):
    project.env["NINJA"] = PROGRAM
    c_sources(project, "GIVEN")
    project.write("meson.build", "project('p', 'c')\ntest('t', executable('app', 'main.c', c_args: '-DGIVEN=\"a\"'))\n")
    call(project, "meson", "setup", "build")
    assert "Ok:" in ninja(project, "-C", "build", "test")
    time.sleep(0.02)
    project.replace("meson.build", '"a"', '"b"')
    ninja(project, "-C", "build")
    assert call(project, "build/app") == "b\n"


def test_it_stops_after_as_many_failures_as_asked(project):
    project.write("build.ninja", RULE + "".join(f"build {name}: sh\n  line = exit 1\n" for name in "abcd"))
    assert [ninja(project, "-j1", flag, status=1).count("FAILED") for flag in ("-k1", "-k2", "-k0")] == [1, 2, 4]


def test_status_130_is_an_interruption(project):
    project.write("build.ninja", RULE + "build a: sh\n  line = exit 130\n")
    assert ninja(project, status=130) == "ninja: build stopped: interrupted by user.\n"


def test_it_starts_where_pip_hides_installed_packages(project):
    hiding = "import sys\nsys.path[:] = [one for one in sys.path if not one.endswith(('site-packages', '/src'))]\n"
    project.env["PYTHONPATH"] = str(project.write("../site/sitecustomize.py", hiding).parent)
    project.write("build.ninja", RULE + "build a: sh\n  line = echo $$PYTHONPATH > a\n")
    ninja(project)
    assert project.env["PYTHONPATH"] in project.read("a")


@needs("make")
def test_it_keeps_to_the_slots_of_a_jobserver(project):
    alone = "mkdir ../lock && sleep 0.2 && rmdir ../lock && touch"
    project.write("build.ninja", RULE + "".join(f"build {name}: sh\n  line = {alone} {name}\n" for name in "ab"))
    # The other recipe holds the second of the two slots until the build is over.
    hold = "touch held; for n in $$(seq 600); do [ -e over ] && break; sleep 0.1; done"
    build = f"until [ -e held ]; do sleep 0.01; done; {PROGRAM}; code=$$?; touch over; exit $$code"
    project.write("Makefile", f"all: hold build\nhold:\n\t{hold}\nbuild:\n\t+{build}\n")
    assert "[2/2]" in call(project, "make", "-j2")


@pytest.mark.parametrize("jobs, ending", [("-j2", ""), ("-j1", ""), ("-j2", "; (sleep 0.3; rm -f shared)")])
def test_two_writers_of_one_undeclared_file_are_named_and_then_take_turns(project, jobs, ending):
    line = "echo $$(cat seed)$out > shared; sleep 0.3; cp shared $out" + ending
    project.write("build.ninja", f"rule both\n  command = {line}\nbuild b: both\nbuild a: both\n")
    for turn, seed in enumerate("1231"):
        project.write("seed", seed)
        said = ninja(project, "-j2" if turn else jobs)
        assert (project.read("a"), project.read("b")) == (f"{seed}a\n", f"{seed}b\n"), said
        assert "both write shared" in said if turn == 0 else "warning" not in said, said
        assert ninja(project) == "ninja: no work to do.\n"


def test_an_edge_that_always_runs_does_so_once_in_each_call(project):
    edges = """
        build FORCE: phony
        build dd: sh | FORCE
          line = echo >> ../count; printf 'ninja_dyndep_version = 1\\nbuild use: dyndep\\n' > dd
        build use: sh || dd
          line = touch use
          dyndep = dd
    """
    project.write("build.ninja", RULE + dedent(edges))
    assert [line[:5] for line in ninja(project).splitlines()] == ["[1/2]", "[2/2]"]
    ninja(project), ninja(project)
    assert project.read("../count") == "\n" * 3


def test_explanations_name_dirty_inputs_and_changed_files(project):
    project.write("build.ninja", RULE + "build a: sh\n  line = cp x a\nbuild b: sh a\n  line = cp a b\n")
    project.write("x", "1")
    assert "ninja explain: a is dirty\n" in ninja(project, "-d", "explain")
    project.write("x", "2")
    assert "ninja explain: a: file x changed\n" in ninja(project, "-d", "explain")


def test_depfiles_and_response_files_are_kept_on_request(project):
    rule = RULE + "  rspfile = r\n  rspfile_content = words\n  depfile = d\n  deps = gcc\n"
    project.write("build.ninja", rule + "build a: sh\n  line = cp r a; echo a: > d\n")
    assert counts(ninja(project, "-d", "stats")) == (1, 0)
    assert not (project / "r").exists() and not (project / "d").exists()
    ninja(project, "-d", "keeprsp", "-d", "keepdepfile")
    assert (project.read("r"), project.read("d")) == ("words", "a:\n")


def test_above_the_load_limit_edges_run_one_at_a_time(project):
    project.write("../site/sitecustomize.py", "import os\nos.getloadavg = lambda: (5.0, 5.0, 5.0)\n")
    project.env["PYTHONPATH"] = str(project / "../site")
    alone = "mkdir ../lock && sleep 0.2 && rmdir ../lock && touch"
    project.write("build.ninja", RULE + "".join(f"build {name}: sh\n  line = {alone} {name}\n" for name in "ab"))
    assert "[2/2]" in ninja(project, "-j2", "-l4")


def test_a_build_parses_nothing_while_the_build_file_keeps_its_bytes(project):
    project.write("build.ninja", RULE + "include more.ninja\n")
    project.write("more.ninja", "build a: sh x\n  line = cp x a\n  description = Copying\n")
    project.write("x", "1")
    ninja(project)
    project.write("../site/sitecustomize.py", "from ensue.ninja import parser\ndel parser.load\n")
    project.env["PYTHONPATH"] = str(project / "../site")
    project.write("x", "2")
    assert ninja(project) == "[1/1] Copying\n" and project.read("a") == "2"
    del project.env["PYTHONPATH"]
    project.replace("more.ninja", "cp x a", "echo 3 > a")
    ninja(project)
    assert project.read("a") == "3\n"


@needs("cc")
@pytest.mark.parametrize(
    "flag", [r"-DW=\"a\ b\"", "'-DW=\"a  $$b\"'", "-DW='\"'\"a b\"'\"'", r"-DW=\"$$WORD\"", r'"-DW=\"a\""']
)
def test_a_compile_gets_the_words_that_the_shell_would_give_it(project, flag):
    project.env["WORD"] = "given"
    project.write("main.c", "const char *word = W;\n")
    project.write("build.ninja", RULE + f"build main.s: sh main.c\n  line = cc {flag} -S -c main.c -o main.s\n")
    ninja(project)
    assert project.read("main.s") == call(project, "sh", "-c", f"cc {flag.replace('$$', '$')} -S main.c -o -")


def test_a_console_edge_has_the_terminal_and_is_still_traced(project):
    line = "test -t 1 && printf 'name? ' && read name && echo $$name | cat - unlisted > a"
    project.write("build.ninja", RULE + f"build a: sh\n  line = {line}\n  description = Asking\n  pool = console\n")
    for text, name in (("1", "Ada"), ("2", "Bo"), ("1", "Cy")):
        project.write("unlisted", text)
        status, shown = converse(project, [], (b"name? ", f"{name}\n".encode()), program="ensue-ninja")
        assert (status, project.read("a")) == (0, f"{name}\n{text}"), shown
    assert "no work" in ninja(project)


def test_it_works_through_a_link_and_gives_one_version(project):
    (project / "../ninja").symlink_to(PROGRAM)
    project.write("build.ninja", RULE + "build a: sh\n  line = touch a\n")
    assert call(project, "../ninja") == "[1/1] touch a\n"
    assert call(project, "../ninja", "--version") == ninja(project, "-v", "--version")
    assert ninja(project, "-C", ".", "-t", "recompact") == ""
    assert "chdir to 'gone'" in ninja(project, "-C", "gone", "-t", "restat", "a", status=1)
