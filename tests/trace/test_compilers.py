"""GCC's `readlink` calls pass unseen, and the links behind them still count."""

import os
import shutil

import pytest

from ensue.trace import compilers, dispatch

COMPILE = "gcc -c a.c -o a.o"


@pytest.fixture(autouse=True)
def system_gcc():
    if not compilers.Compilers().may_hide_readlink("/usr/bin/gcc", COMPILE.split(), {"PATH": os.environ["PATH"]}):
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
    monkeypatch.setattr(compilers, "SYSTEM_FOLDERS", [*compilers.SYSTEM_FOLDERS, str(folder)])
    bench.write("a.c", '#include "v1.h"\n')  # This is all that the tracer sees if GCC has resolved the link itself.
    seen = seen_by(bench)
    assert f"s{folder}/link.h" in seen and f"s{folder}/unused.h" not in seen


@pytest.mark.parametrize("flag, first_line", [("-isystem ", ""), ("-I", "#pragma GCC system_header")])
def test_a_link_among_other_system_headers_counts(bench, flag, first_line):
    bench.write("long/include/top.h", f'{first_line}\n#include "link.h"\n')
    (bench.root / "long/include/link.h").symlink_to(bench.write("v1.h"))
    bench.write("a.c", "#include <top.h>\n")
    assert "slong/include/link.h" in seen_by(bench, f"{COMPILE} {flag}{bench.root}/long/include")


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
@pytest.mark.parametrize("setting, hides", [("", True), ("compiler = /opt/cc", False), ("prefix_command = x", False)])
def test_gcc_behind_ccache_qualifies_unless_its_settings_choose_another(tmp_path, setting, hides):
    (tmp_path / "ccache.conf").write_text(setting)
    env = {"PATH": os.environ["PATH"], "CCACHE_DIR": str(tmp_path)}
    assert compilers.Compilers().may_hide_readlink(shutil.which("ccache"), ["ccache", *COMPILE.split()], env) == hides
