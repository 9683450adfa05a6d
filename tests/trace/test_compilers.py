"""GCC's `readlink` calls pass unseen, and the links behind them still count."""

import os
import shutil

import pytest

from ensue.trace import compilers, dispatch

COMPILE = "gcc -c a.c -o a.o"


@pytest.fixture(autouse=True)
def system_gcc():
    known = compilers.Compilers()
    if not any(known.may_hide_readlink("/usr/bin/gcc", COMPILE.split(), {"PATH": os.environ["PATH"]}) for _ in "123"):
        pytest.skip("the system has no GCC")


def third_compile(bench, text=COMPILE):
    bench.write("warm.c")
    for _ in range(2):
        bench.run("gcc -c warm.c")
    return bench.run(text).trace.phases["task"]


def test_later_compiles_stop_less_and_read_the_same(bench, monkeypatch):
    def counting(self, pid, registers):
        with open(counter, "ab") as file:
            file.write(b".")
        handle(self, pid, registers)

    def compile_once():
        counter.write_bytes(b"")
        reads = {key for key in bench.run(COMPILE).trace.phases["task"] if key[0] == "r" and key != "ra.o"}
        return reads, counter.stat().st_size

    counter, handle = bench.outside / "calls", dispatch.Dispatcher.handle
    monkeypatch.setattr(dispatch.Dispatcher, "handle", counting)
    bench.write("a.c", "#include <stdio.h>\n#include <stdlib.h>\n")
    (first_reads, first_calls), _, (reads, calls) = compile_once(), compile_once(), compile_once()
    assert reads == first_reads and calls < first_calls / 2


def test_a_link_among_the_systems_headers_counts(bench, monkeypatch):
    folder = bench.outside / "include"
    folder.mkdir()
    (folder / "link.h").symlink_to(bench.write("v1.h"))
    (folder / "unused.h").symlink_to(bench.write("unused.h"))
    monkeypatch.setattr(compilers, "SYSTEM_FOLDERS", [*compilers.SYSTEM_FOLDERS, str(folder)])
    bench.write("a.c", '#include "v1.h"\n')  # This is all that the tracer sees if GCC has resolved the link itself.
    seen = third_compile(bench)
    assert f"s{folder}/link.h" in seen and f"s{folder}/unused.h" not in seen


@pytest.mark.parametrize("flag, first_line", [("-isystem ", ""), ("-I", "#pragma GCC system_header")])
def test_a_link_among_other_system_headers_counts(bench, flag, first_line):
    bench.write("long/include/top.h", f'{first_line}\n#include "link.h"\n')
    (bench.root / "long/include/link.h").symlink_to(bench.write("v1.h"))
    bench.write("a.c", "#include <top.h>\n")
    assert "slong/include/link.h" in third_compile(bench, f"{COMPILE} {flag}{bench.root}/long/include")


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
@pytest.mark.parametrize("setting, hides", [("", True), ("compiler = /opt/cc", False), ("prefix_command = x", False)])
def test_gcc_behind_ccache_qualifies_unless_its_settings_choose_another(tmp_path, setting, hides):
    (tmp_path / "ccache.conf").write_text(setting)
    known, env = compilers.Compilers(), {"PATH": os.environ["PATH"], "CCACHE_DIR": str(tmp_path)}
    answers = [known.may_hide_readlink(shutil.which("ccache"), ["ccache", *COMPILE.split()], env) for _ in "123"]
    assert answers[-1] == hides
