"""However a task reaches a file, the tracer sees which file it is."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

from ensue.fingerprint.files import Files
from ensue.fingerprint.states import MISSING
from ensue.trace.calltable import AT_EMPTY_PATH, CALLS, MACHINE
from ensue.trace.dispatch import Dispatcher

on_x86 = pytest.mark.skipif(MACHINE != "x86_64", reason="it makes calls by number")


def seen(report):
    assert not report.trace.troubles
    return report.trace.phases["task"]


@pytest.mark.parametrize(
    "text",
    [
        "exec 5< d; cat /dev/fd/5/a",
        "exec 5< e; cat /dev/fd/5/a; exec 5< d; cat /dev/fd/5/a",
        "cat /proc/$$/cwd/d/a",
        "cd e; cat /proc/self/cwd/a; cd ../d; cat /proc/thread-self/cwd/a",
        "cat /proc/self/root$PWD/d/a",
        "cd d; cat ../here/a",
    ],
)
def test_a_read_by_way_of_proc(bench, text):
    bench.write("d/a")
    bench.write("e/a")
    (bench.root / "here").symlink_to("/proc/self/cwd")
    for _ in range(2):  # The second task must not take the first one's word for it.
        assert "rd/a" in seen(bench.run(text))


def test_a_name_that_led_nowhere_may_become_a_link_into_the_project(bench):
    bench.write("a")
    bench.run("cat $TMPDIR/link || true")
    assert "ra" in seen(bench.run("ln -s $PWD/a $TMPDIR/link; cat $TMPDIR/link"))


def test_a_write_by_way_of_proc(bench):
    bench.write("a", "mine")
    assert "a" in bench.run("exec 5< a; echo new > /dev/fd/5").trace.written


def test_shared_memory_is_a_file_like_any_other(bench):
    path = Path(f"/dev/shm/ensue-test-{os.getpid()}")
    path.write_text("x")
    try:
        assert f"r{path}" in seen(bench.run(f"cat {path}"))
    finally:
        path.unlink()


@on_x86
@pytest.mark.parametrize(
    "code, key",
    [
        ("os.open(f'/proc/self/fd/{os.open(\"d/a\", os.O_PATH)}', os.O_RDONLY)", "rd/a"),
        ("libc.syscall(262, os.open('d', 0), b'a', ctypes.create_string_buffer(256), 0x1000)", "sd/a"),
        ("libc.syscall(332, -100, b'd/a', 0x1000, 0, ctypes.create_string_buffer(256))", "sd/a"),
        ("libc.syscall(437, os.open('d', 0), b'/../a', (ctypes.c_uint64 * 3)(0, 0, 0x10), 24)", "rd/a"),
        ("os.statvfs('d/a')", "sd/a"),
        ("os.listxattr('d/a')", "sd/a"),
        ("libc.inotify_add_watch(libc.inotify_init(), b'd/a', 2)", "sd/a"),
        ("os.link('link', 'new', src_dir_fd=os.open('.', 0), follow_symlinks=True)", "rd/a"),
        ("os.execve(os.open('true', os.O_PATH), ['true'], {})", "rtrue"),
        ("os.access('d/' + './' * 300 + 'a', 0)", "sd/a"),
    ],
)
def test_less_usual_calls(bench, code, key):
    bench.write("d/a")
    shutil.copy("/bin/true", bench.root)
    (bench.root / "link").symlink_to("d/a")
    assert key in seen(bench.python(code))


@on_x86
@pytest.mark.parametrize(
    "code",
    [
        "assert not libc.linkat(-100, b'/proc/self/fd/%d' % unnamed, -100, b'new', 0x400)",
        "libc.linkat(unnamed, b'', -100, b'new', 0x1000)",
        "import socket; socket.socket(socket.AF_UNIX).bind('new')",
        "os.mkfifo('new')",
    ],
)
def test_less_usual_ways_to_create(bench, code):
    report = bench.python("unnamed = os.open('.', os.O_TMPFILE | os.O_WRONLY)\n" + code)
    assert report.trace.written == {"new": MISSING} and not report.trace.troubles


def test_an_exchange_moves_both_sides(bench):
    bench.write("a/x", "1")
    bench.write("b/y", "2")
    report = bench.python("assert not libc.renameat2(-100, b'a', -100, b'b', 2)")
    assert report.trace.moved == {"b/x": "a/x", "a/y": "b/y"}
    assert {"ra/x", "rb/y"} <= seen(report).keys()


def test_a_rename_that_must_not_replace_changes_nothing(bench):
    bench.write("a")
    bench.write("b")
    report = bench.python("assert libc.renameat2(-100, b'a', -100, b'b', 1)")
    assert not report.trace.written and "sb" in seen(report)


def test_a_mode_set_through_a_descriptor_is_a_change(bench):
    bench.write("a")
    assert "a" in bench.python("os.chmod(os.open('a', os.O_RDONLY), 0o755)").trace.written


@pytest.mark.parametrize(
    "code",
    [
        "os.utime('a')",
        "os.utime(os.open('a', os.O_RDONLY))",
        "os.chown('a', os.getuid(), -1)",
        "libc.setxattr(b'a', b'user.x', b'1', 1, 0)",
        "os.link('a', 'b')",
    ],
)
@pytest.mark.parametrize("order", ["open('a').read(); {}", "{}; __import__('time').sleep(0.02); open('a').read(); {}"])
def test_changing_only_what_does_not_count_is_no_edit(bench, code, order):
    bench.write("a", "text")
    time.sleep(0.02)
    report = bench.python(order.format(code, code.replace("'b'", "'c'")))
    assert seen(report)["ra"] == Files().state("a") and "a" not in report.trace.written


@on_x86
def test_what_cannot_be_seen_is_refused_or_reported(bench):
    assert not bench.python("assert libc.syscall(425, 1, ctypes.create_string_buffer(120)) == -1").trace.troubles
    assert bench.python("libc.syscall(304, -100, 0, 0)").trace.troubles == ["sealed"]


@on_x86
def test_the_numbers_are_the_kernels():
    header = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")
    if not header.exists():
        pytest.skip("no kernel headers")
    names = {int(number): name for name, number in re.findall(r"__NR_(\w+) (\d+)", header.read_text())}
    assert {number: call.name for number, call in CALLS.items() if number in names}.items() <= names.items()
    generic = Path("/usr/include/asm-generic/unistd.h").read_text().replace("__NR3264_fstatat", "__NR_newfstatat")
    numbers = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", generic)}
    for call in CALLS.values():
        if call.aarch64 and call.aarch64 < 450:
            assert numbers[call.name] == call.aarch64


def test_a_debugger_is_named(bench):
    assert "debugger" in bench.python("libc.ptrace(0, 0, 0, 0)").trace.troubles


def test_a_program_that_would_change_its_user_is_named(bench):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    program = Path(shutil.copy("/bin/true", bench.root))
    os.chown(program, 1, 1)
    program.chmod(0o4755)
    assert bench.run("./true").trace.troubles == ["setuid"]


def test_a_leak_checker_works_or_is_named(bench):
    bench.write("a.c", "int main(void) { return 0; }")
    if bench.attempt("cc -fsanitize=leak a.c").status:
        pytest.skip("no LeakSanitizer")
    report = bench.attempt("./a.out")
    assert report.status == 0 or "debugger" in report.trace.troubles


def test_the_loader_and_the_c_library_examine_open_files_without_a_stop(bench, monkeypatch):
    def noting(self, pid, registers):
        call = CALLS[registers[0]]
        if call.name == "newfstatat" and registers[call.flags] == AT_EMPTY_PATH:
            stopped.touch()
        handle(self, pid, registers)

    stopped, handle = bench.outside / "stopped", Dispatcher.handle
    monkeypatch.setattr(Dispatcher, "handle", noting)
    bench.write("a")
    assert "ra" in seen(bench.run("cat a")) and not stopped.exists()
