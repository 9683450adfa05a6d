"""GCC's `readlink` calls pass unseen, and the links behind them still count."""

import os
import shutil

import pytest

from ensue.paths import Places
from ensue.trace import compilers, dispatch, header_links

COMPILE = "gcc -c a.c -o a.o"


def qualifies(text, folder="/nowhere", **variables):
    argv, env = text.split(), {"PATH": os.environ["PATH"], **variables}
    program = shutil.which(argv[0]) or ""
    return compilers.Compilers().may_hide_readlink(program, argv, env, str(folder), Places(str(folder)))


@pytest.fixture(autouse=True)
def system_gcc():
    if not qualifies(COMPILE):
        pytest.skip("the system has no GCC")


def seen_by(bench, text=COMPILE):
    return bench.run(text).trace.phases["task"]


def test_a_plain_compile_stops_less_and_reads_the_same(bench, monkeypatch):
    def counting(self, pid, registers):
        with open(counter, "ab") as file:
            file.write(b".")
        handle(self, pid, registers)

    def compile_with(text):
        counter.write_bytes(b"")
        reads = {key for key in seen_by(bench, text) if key[0] == "r" and key != "ra.o"}
        return reads, counter.stat().st_size

    counter, handle = bench.outside / "calls", dispatch.Dispatcher.handle
    monkeypatch.setattr(dispatch.Dispatcher, "handle", counting)
    bench.write("a.c", "#include <stdio.h>\n#include <stdlib.h>\n")
    all_reads, all_calls = compile_with(f"{COMPILE} --no-warnings")  # No command with a long option counts as plain.
    reads, calls = compile_with(COMPILE)
    assert reads == all_reads and calls < all_calls / 2


def test_a_link_among_the_systems_headers_counts(bench, monkeypatch):
    folder = bench.outside / "include"
    folder.mkdir()
    (folder / "link.h").symlink_to(bench.write("v1.h"))
    (folder / "unused.h").symlink_to(bench.write("unused.h"))
    monkeypatch.setattr(header_links, "SYSTEM_FOLDERS", [*header_links.SYSTEM_FOLDERS, str(folder)])
    bench.write("a.c", '#include "v1.h"\n')  # This is all that the tracer sees if GCC has resolved the link itself.
    seen = seen_by(bench)
    assert f"s{folder}/link.h" in seen and f"s{folder}/unused.h" not in seen


@pytest.mark.parametrize(
    "flag, first_line", [("-isystem ", ""), ("-isystem", ""), ("-idirafter ", ""), ("-I", "#pragma GCC system_header")]
)
def test_a_link_among_other_system_headers_counts(bench, flag, first_line):
    bench.write("long/include/top.h", f'{first_line}\n#include "link.h"\n')
    (bench.root / "long/include/link.h").symlink_to(bench.write("v1.h"))
    bench.write("a.c", "#include <top.h>\n")
    assert "slong/include/link.h" in seen_by(bench, f"{COMPILE} {flag}{bench.root}/long/include")


@pytest.mark.parametrize(
    "source, top, beside",
    [
        ("<top.h>", '"../inner/link.h"', ""),
        ("<../inner/link.h>", "", ""),
        ("<top.h>", '"../inner/beside.h"', '"link.h"'),
        ("<top.h>", '"../other/beside.h"', '"../inner/link.h"'),
    ],
)
def test_a_link_that_is_reached_upwards_from_added_system_headers_counts(bench, source, top, beside):
    includes = {"a.c": source, "long/include/top.h": top, "long/inner/beside.h": beside, "long/other/beside.h": beside}
    for path, name in includes.items():
        bench.write(path, f"#include {name}\n" if name else "")
    (bench.root / "long/inner/link.h").symlink_to(bench.write("v1.h"))
    command = f"{COMPILE} -isystem {bench.root}/long/include"
    assert qualifies(command, bench.root) and "slong/inner/link.h" in seen_by(bench, command)


def test_a_link_that_appears_among_the_projects_system_headers_counts(bench):
    link, command = bench.write("long/include/link.h"), f"{COMPILE} -isystem {bench.root}/long/include"
    bench.write("a.c", "#include <link.h>\n")
    assert "rv1.h" not in seen_by(bench, command)
    link.unlink()
    link.symlink_to(bench.write("v1.h"))
    assert {"rv1.h", "slong/include/link.h"} <= seen_by(bench, command).keys()


def test_a_large_folder_of_the_project_is_not_searched_for_each_compile(tmp_path):
    for number in range(3001):
        (tmp_path / str(number)).touch()
    assert qualifies(f"{COMPILE} -isystem {tmp_path}") and not qualifies(f"{COMPILE} -isystem .", tmp_path)


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
@pytest.mark.parametrize("setting, hides", [("", True), ("compiler = /opt/cc", False), ("prefix_command = x", False)])
def test_gcc_behind_ccache_qualifies_unless_its_settings_choose_another(tmp_path, setting, hides):
    (tmp_path / "ccache.conf").write_text(setting)
    assert qualifies(f"ccache {COMPILE}", CCACHE_DIR=str(tmp_path)) == hides
