"""The daemon, a shared cache, a cluster and the history, in a folder of Ninja's."""

import contextlib
import json
import os

import pytest
from cluster.parts import Cluster

from ninja.calls import RULE, call, cmake, counts, needs, ninja

COPY = RULE + "build a: sh\n  line = cp unlisted a\n  description = Copying\n"


def test_the_daemon_carries_out_builds(project):
    project.write("build.ninja", COPY + "build bad: sh\n  line = exit 7\ndefault a\n")
    project.write("unlisted", "1")
    ninja(project)
    project.ensue("daemon", "start")
    try:
        assert ninja(project) == "ninja: no work to do.\n"
        project.write("unlisted", "2")
        assert ninja(project, "-C", ".") == "ninja: Entering directory `.'\n[1/1] Copying\n"
        assert project.read("a") == "2"
        assert "build stopped: subcommand failed" in ninja(project, "bad", status=7)
        assert "unknown target 'c'" in ninja(project, "c", status=1)
        assert "now: up-to-date" in project.ensue("why", "a").stdout
        assert "calls served: 5" in project.ensue("daemon", "status").stdout
    finally:
        project.ensue("daemon", "stop")


def test_the_daemon_keeps_to_a_jobserver_that_has_a_name(project):
    alone = "mkdir ../lock && sleep 0.2 && rmdir ../lock && touch"
    project.write("build.ninja", RULE + "".join(f"build {name}: sh\n  line = {alone} {name}\n" for name in "abc"))
    ninja(project, "a")
    project.ensue("daemon", "start")
    try:
        os.mkfifo(empty := project / "../jobserver")
        project.env["MAKEFLAGS"] = f"-j2 --jobserver-auth=fifo:{empty}"
        assert "[2/2]" in ninja(project)
        assert "calls served: 1" in project.ensue("daemon", "status").stdout
    finally:
        project.ensue("daemon", "stop")


def test_another_machine_restores_from_a_shared_cache(project):
    project.write("build.ninja", COPY)
    project.write("unlisted", "1")
    (project / "../shared").mkdir()
    project.env.update(ENSUE_REMOTE=str(project / "../shared"), ENSUE_PUSH="true")
    other = project.clone("other", share_cache=False)
    assert [counts(ninja(one, "-d", "stats")) for one in (project, other)] == [(1, 0), (0, 1)]
    assert other.read("a") == "1"


def test_history_has_each_result(project):
    project.write("build.ninja", COPY)
    for text in ("1", "2"):
        project.write("unlisted", text)
        ninja(project)
    assert len(json.loads(project.ensue("history", "a", "--json").stdout)) == 2


@needs("cmake", "cc")
@pytest.mark.slow
def test_a_cluster_builds_from_sources_outside_the_build_folder(project, tmp_path):
    project.write("main.c", '#include <stdio.h>\n#include "word.h"\nint main(void) { puts(WORD); }\n')
    lists = """
        add_custom_command(OUTPUT made.c COMMAND only-there ${CMAKE_SOURCE_DIR}/main.c made.c DEPENDS main.c)
        add_executable(app made.c)
        target_include_directories(app PRIVATE .)
    """
    cmake(project, lists)
    with contextlib.closing(Cluster(tmp_path / "dask")) as cluster:
        cluster.add("worker").tool("only-there", 'cp "$@"')
        for word in ("one", "two"):
            project.write("word.h", f'#define WORD "{word}"\n')
            ninja(project, "-C", "build", "--cluster", cluster.address)
            assert call(project, "build/app") == f"{word}\n"
