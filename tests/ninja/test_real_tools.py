"""What real projects bring along under CMake: Fortran modules, nested builds, ccache and debug information."""

import re
import shlex

from ninja.calls import call, cmake, counts, needs, ninja

MAIN = '#include <stdio.h>\n#include "word.h"\nint main(void) { puts(WORD); }\n'
IDLE = "ninja: no work to do.\n"


def build(project):
    return ninja(project, "-C", "build", "-d", "stats")


@needs("cmake", "gfortran")
def test_fortran_modules_are_built_in_the_order_that_a_scan_finds(project):
    module = "module {name}\n{uses}\ninteger, parameter :: {name}_size = {size}\nend module\n"
    project.write("main.f90", "program p\nuse upper\nprint '(I0)', upper_size\nend program\n")
    project.write("upper.f90", module.format(name="upper", uses="", size=1))
    project.write("lower.f90", module.format(name="lower", uses="", size=2))
    lists = "add_library(l upper.f90 lower.f90)\nadd_executable(app main.f90)\ntarget_link_libraries(app l)"
    cmake(project, lists, languages="Fortran")
    assert "warning" not in build(project) and call(project, "build/app") == "1\n"
    project.write("upper.f90", module.format(name="upper", uses="use lower", size="lower_size"))
    for size in (3, 4, 3):
        project.write("lower.f90", module.format(name="lower", uses="", size=size))
        said = build(project)
        assert "warning" not in said and call(project, "build/app") == f"{size}\n"
    assert counts(said)[0] == 0 and ninja(project, "-C", "build").endswith(IDLE)


@needs("cmake", "cc")
def test_an_external_project_is_built_again_when_its_sources_change(project):
    inner = "cmake_minimum_required(VERSION 3.16)\nproject(q C)\nadd_executable(app main.c)\ninstall(TARGETS app)\n"
    project.write("inner/CMakeLists.txt", inner)
    project.write("inner/main.c", MAIN)
    lists = """
        include(ExternalProject)
        ExternalProject_Add(inner SOURCE_DIR ${CMAKE_SOURCE_DIR}/inner
            CMAKE_ARGS -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_INSTALL_PREFIX=${CMAKE_BINARY_DIR}/prefix)
    """
    cmake(project, lists, languages="NONE")
    for word in ("one", "two", "one"):
        project.write("inner/word.h", f'#define WORD "{word}"\n')
        said = build(project)
        assert call(project, "build/prefix/bin/app") == f"{word}\n" and "warning" not in said, said
        assert counts(build(project)) == (0, 0)


@needs("cmake", "cc", "ccache")
def test_ccache_hits_after_a_comment_and_misses_when_a_header_is_hidden(project):
    def hits():
        return int(re.search(r"preprocessed_cache_hit\t(\d+)", call(project, "ccache", "--print-stats"))[1])

    project.env["CCACHE_DIR"] = str(project / "../ccache")
    project.write("main.c", MAIN)
    project.write("far/word.h", '#define WORD "far"\n')
    (project / "near").mkdir()
    cmake(project, "include_directories(near far)\nadd_executable(app main.c)", "-DCMAKE_C_COMPILER_LAUNCHER=ccache")
    build(project)
    project.write("far/word.h", '#define WORD "far" /* A comment. */\n')
    assert counts(build(project)) == (1, 0) and hits() == 1
    project.write("near/word.h", '#define WORD "near"\n')
    build(project)
    assert call(project, "build/app") == "near\n" and hits() == 1


@needs("cmake", "cc")
def test_a_debug_build_names_the_flags_with_which_another_checkout_restores_it(project):
    lists = "add_library(l SHARED l.c)\nadd_executable(app main.c)\ntarget_link_libraries(app l)"
    project.write("main.c", "int l(void);\nint main(void) { return l(); }\n")
    project.write("l.c", "int l(void) { return 0; }\n")
    other = project.clone("other")
    cmake(project, lists, "-DCMAKE_BUILD_TYPE=Debug")
    assert "note" not in build(project)
    cmake(other, lists, "-DCMAKE_BUILD_TYPE=Debug")
    said = build(other)
    (flag,) = shlex.split(re.search(r"compile with (.*) here", said)[1])
    option = re.search(r"configure with (.*) here", said)[1]
    for checkout in (project, other):
        cmake(checkout, lists, option, "-DCMAKE_C_FLAGS=" + flag.replace(str(other.root), str(checkout.root)))
        said = build(checkout)
    assert counts(said) == (0, 4)


@needs("cmake", "cc")
def test_a_header_in_the_source_folder_is_the_projects_own(project):
    project.write("main.c", MAIN)
    project.write("word.h", '#define WORD "one"\n')
    cmake(project, "add_executable(app main.c)")
    build(project)
    project.write("word.h", '#define WORD "two"\n')
    assert f"main.c.o: file {project / 'word.h'} changed\n" in ninja(project, "-C", "build", "-d", "explain")
    assert call(project, "build/app") == "two\n"


@needs("cmake", "cc")
def test_a_header_that_is_generated_among_the_sources_is_made_first(project):
    project.write("main.c", MAIN)
    lists = """
        set(HERE ${CMAKE_SOURCE_DIR})
        add_custom_command(OUTPUT ${HERE}/word.h COMMAND cp ${HERE}/word.in ${HERE}/word.h DEPENDS word.in)
        add_custom_target(header DEPENDS word.h)
        add_executable(app main.c)
    """
    project.write("word.in", '#define WORD "one"\n')
    cmake(project, lists)
    ninja(project, "-C", "build", "header")
    assert "without depending on it" in build(project)
    for word in ("two", "one"):
        project.write("word.in", f'#define WORD "{word}"\n')
        said = build(project)
        assert call(project, "build/app") == f"{word}\n" and counts(build(project)) == (0, 0)
    assert counts(said) == (0, 3)
