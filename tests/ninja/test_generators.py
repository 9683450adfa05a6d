"""The edges that make the build file, and those that are never skipped."""

import os

from ninja.calls import RULE, call, cmake, needs, ninja

IDLE = "ninja: no work to do.\n"


def generated(project, also_named="", more=""):
    """The build file is made from `template` and `word`, of which the edge names only the first."""
    generator = "echo >> ../count; sed s/WOR[D]/$$(cat word)/ template > build.ninja"
    text = RULE + f"build build.ninja: sh template {also_named}\n  line = {generator}\n  generator = 1\n{more}"
    project.write("template", text + "build a: sh\n  line = echo WORD > a\ndefault a\n")
    project.write("word", "one")
    project.write("../count", "")
    project.write("build.ninja", project.read("template").replace("WORD", "one"))


def test_an_input_counts_even_if_its_time_is_old(project):
    generated(project)
    ninja(project)
    assert project.read("../count") == ""
    project.replace("template", "echo WORD", "echo new WORD")
    os.utime(project / "template", (1, 1))
    ninja(project)
    assert project.read("a") == "new one\n"
    assert ninja(project) == IDLE and project.read("../count") == "\n"


def test_what_a_generator_was_seen_to_read_counts(project):
    generated(project)
    ninja(project)
    (project / "template").touch()
    ninja(project)
    (project / "word").touch()
    assert ninja(project) == ninja(project) == IDLE
    project.write("word", "two")
    assert "word changed" in project.ensue("why", "build.ninja").stdout
    ninja(project)
    assert project.read("a") == "two\n" and project.read("../count") == "\n\n"
    assert ninja(project) == IDLE and project.rescued() == []


def test_a_generators_depfile_counts(project):
    project.write("names", "build.ninja: word\n")
    generated(project, more="  depfile = names\n")
    ninja(project)
    project.write("word", "two")
    ninja(project)
    assert project.read("a") == "two\n"


def test_a_generator_that_failed_runs_again(project):
    generated(project)
    project.replace("build.ninja", "echo >> ../count;", "touch build.ninja; test -e ../fixed &&")
    ninja(project)
    project.replace("template", "echo WORD", "echo new WORD")
    for _ in range(2):
        assert "rebuilding 'build.ninja': subcommand failed" in ninja(project, status=1)
    project.write("../fixed", "")
    ninja(project)
    assert project.read("a") == "new one\n"


def test_what_leads_to_the_build_file_is_built_first(project):
    generated(project, also_named="word", more="build word: sh\n  line = cp source word\n")
    (project / "word").unlink()
    for word in ("one", "two", "three"):
        project.write("source", word)
        ninja(project)
        assert project.read("a") == f"{word}\n" and ninja(project) == IDLE


def test_what_a_generator_that_always_runs_writes_counts_in_the_same_call(project):
    generator = "build build.ninja: sh | FORCE\n  line = cmp -s ../word word || cp ../word word\n  generator = 1\n"
    project.write("build.ninja", RULE + generator + "build FORCE: phony\nbuild a: sh\n  line = cp word a\n")
    for word in ("one", "two", "three"):
        project.write("../word", word)
        ninja(project, "a")
        assert project.read("a") == word


def test_a_chore_runs_every_time_even_if_its_output_exists(project):
    project.write("build.ninja", RULE + "build x.util: sh\n  line = cp unlisted x.util\n  pool = console\n")
    for text in ("1", "2"):
        project.write("unlisted", text)
        ninja(project)
        assert project.read("x.util") == text


@needs("cmake")
def test_cmake_runs_again_for_its_globs_and_for_what_it_read(project):
    project.write("word", "one")
    lists = """
        file(READ word WORD)
        file(GLOB FOUND RELATIVE ${CMAKE_SOURCE_DIR} CONFIGURE_DEPENDS *.in)
        add_custom_command(OUTPUT said COMMAND echo ${WORD} ${FOUND} > said)
        add_custom_target(say ALL DEPENDS said)
        install(FILES ${CMAKE_BINARY_DIR}/said DESTINATION .)
    """
    cmake(project, lists, f"-DCMAKE_INSTALL_PREFIX={project / '../prefix'}", languages="NONE")
    ninja(project, "-C", "build", "install")
    (project / "../prefix/said").unlink()  # CMake takes a file that is less than a second older for the same.
    project.write("new.in", "")
    ninja(project, "-C", "build", "install")
    assert project.read("../prefix/said") == "one new.in\n"
    said = call(project, "cmake", "--build", "build")
    assert said.endswith(IDLE) and "Re-running" not in said
    project.write("word", "two")
    ninja(project, "-C", "build")
    assert project.read("build/said") == "two new.in\n"
