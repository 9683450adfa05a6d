"""What the recorder says of how a task used its files."""

import subprocess

import pytest

from ensue.execute.guard import Guard
from ensue.fingerprint.files import wait_out


def test_appending_is_no_read(bench):
    bench.write("old.log", "a\n")
    report = bench.run("echo b >> old.log; echo b >> new.log; echo c >> old.log")
    assert report.trace.appended == {"old.log", "new.log"}
    assert "rold.log" not in report.trace.phases["task"]
    assert not report.trace.probed


def test_any_other_change_ends_appending(bench):
    report = bench.run("for f in a b c d; do echo >> $f; done; echo > a; rm b; echo > t; mv t c")
    assert report.trace.appended == {"d"}


def test_reading_after_appending_reads_the_earlier_bytes(bench):
    bench.write("log", "a\n")
    report = bench.run("echo b >> log; cat log")
    assert report.trace.read_back == {"log"}
    assert report.trace.phases["task"]["rlog"] == report.trace.written["log"]


def test_found_missing_and_then_created(bench):
    report = bench.run("[ -e a ] || echo > a; cat b || echo > b; echo > c; [ -e c ]; : <> d; cat b")
    assert report.trace.probed == {"a", "b", "d"}
    assert report.trace.read_back == {"b"}


def test_moves_and_links_name_the_first_source(bench):
    for name in ("a", "folder/b", "c"):
        bench.write(name, name)
    report = bench.run("mv a $TMPDIR/t; mv $TMPDIR/t a2; mv folder moved; ln c c2; echo > new; mv new new2")
    assert report.trace.moved == {"a2": "a", "moved/b": "folder/b", "c2": "c"}
    assert {"ra", "rfolder/b", "rc"} <= report.trace.phases["task"].keys()
    assert {"bash", "mv", "ln"} == report.trace.programs


@pytest.mark.parametrize("change", ["", "mkdir a; echo > a/x.h", "echo 2 > b/x.h", "mv b c; ln -s c b", "rm b/x.h"])
def test_a_worker_that_has_met_the_same_calls_reports_what_a_new_one_does(bench, change):
    def tokens():
        return {key: token for key, token in bench.run(command).trace.phases["task"].items() if key[1] != "/"}

    command = "cat a/x.h b/x.h b/../top || true"
    bench.write("b/x.h")
    wait_out(bench.write("top").stat())
    assert tokens() == tokens()
    subprocess.run(change + "\ntouch mark", shell=True, cwd=bench.root, check=True)
    wait_out((bench.root / "mark").stat())
    experienced = tokens()
    bench.close()
    assert experienced == tokens()


def test_the_hook_hears_each_use_once_and_may_remove_the_file(bench, monkeypatch):
    def before_use(self, path, how):
        with open(heard, "a") as file:
            print(how, path, file=file)
        if (path, how) == ("old", "examine"):
            (bench.root / path).unlink()
            return True
        return False

    heard = bench.log.with_name("heard")
    monkeypatch.setattr(Guard, "before_use", before_use)
    bench.write("old")
    bench.write("__pycache__/x.nbi")
    report = bench.run("[ ! -e old ]; cat __pycache__/x.nbi ./__pycache__/x.nbi; mkdir d; ls d; echo > f")
    lines = heard.read_text().splitlines()
    assert report.status == 0 and report.trace.phases["task"]["sold"] == 0
    assert {"examine old", "read __pycache__/x.nbi", "make d", "list d", "change f"} <= set(lines)
    assert len(lines) == len(set(lines))
