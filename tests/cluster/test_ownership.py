"""By-products, logs, the user's files and secrets follow the same rules on a cluster as on one machine."""

import contextlib
import os
import sqlite3
import subprocess

import pytest
from cluster.parts import line_of
from scratch import eventually


def waiting_at(gate):
    return f"echo here > {gate}.reached; until test -e {gate}; do sleep 0.02; done"


def test_a_log_is_appended_to_by_tasks_that_run_at_once(remote):
    remote.write("run.log", "by hand\n")
    remote.declare("""
        for name in "abc":
            sh("echo {name} >> run.log; touch {dst}", name=name, dst=out(f"build/{name}"))
    """)
    inode = (remote / "run.log").stat().st_ino
    remote.build()
    assert sorted(remote.read("run.log").splitlines()) == ["a", "b", "by hand", "c"]
    assert (remote / "run.log").stat().st_ino == inode and remote.build().rested and not remote.rescued()


@pytest.mark.parametrize("shared_disk", ["0", "1"])
def test_an_old_by_product_does_not_pass_for_a_fresh_one_and_run_folders_pile_up(remote, shared_disk):
    remote.env["ENSUE_SHARED_DISK"] = shared_disk
    remote.write("in.txt", "one")
    remote.declare("""
        sh('''test -e memo || cp {src} memo; cp memo {dst}
              mkdir -p runs; n=$(ls runs | wc -l); mkdir runs/$n; cp {src} runs/$n/copy''',
           src=Path("in.txt"), dst=out("build/copy"))
    """)
    remote.build()
    remote.write("in.txt", "two")
    again = remote.build()
    assert remote.read("build/copy") == "two" and "trash" not in again.stderr and not remote.rescued()
    assert (remote.read("runs/0/copy"), remote.read("runs/1/copy")) == ("one", "two")


def test_what_a_task_edits_moves_or_removes_of_the_users_is_rescued(remote):
    remote.write("source.txt", "mine")
    remote.write("inbox/deep/letter", "only copy")
    remote.write("junk", "removed")
    remote.declare('sh("sed -i s/mine/ours/ source.txt; mv inbox archive; rm junk; ls archive/deep").options(name="a")')
    assert "letter" in remote.build("a").stderr
    assert remote.read("source.txt") == "ours" and remote.read("archive/deep/letter") == "only copy"
    assert not {"inbox", "junk"} & set(os.listdir(remote.root))
    assert remote.rescued() == ["mine", "only copy", "removed"]


def test_what_is_saved_while_a_task_runs_is_not_lost(remote, tmp_path):
    remote.write("list.txt", "a\nb\n")
    remote.declare(f"""
        sh("sort -r list.txt > sorted; mv sorted list.txt; echo made > {{dst}}; {waiting_at(tmp_path / "gate")}",
           dst=out("build/result"))
    """)
    run = remote.spawn("run")
    line_of(tmp_path / "gate.reached")
    remote.write("list.txt", "a\nb\nc\n")
    remote.write("build/result", "by hand")
    (tmp_path / "gate").touch()
    said = run.communicate(timeout=60)[1]
    assert run.returncode == 0 and "starts again: list.txt changed" in said, said
    assert remote.read("list.txt") == "c\nb\na\n" and "by hand" in remote.rescued()


def test_a_database_that_is_open_here_can_be_read_but_is_never_replaced(remote):
    remote.declare("""
        import contextlib, sqlite3

        @task
        def query(text):
            with contextlib.closing(sqlite3.connect("data.db", isolation_level=None)) as database:
                return database.execute(text).fetchall()

        query("select * from rows").options(name="read")
        query("insert into rows values (2)").options(name="write")
    """)
    with contextlib.closing(sqlite3.connect(remote / "data.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table rows (n); insert into rows values (1)")
        assert remote.value("read") == [[1]] and remote.build("read").rested
        assert "another program here has open" in remote.build("write", status=1).why("write")
        database.execute("insert into rows values (3)")
        assert remote.value("read") == [[1], [3]] and not remote.rescued()


def test_ignored_files_a_trackers_runs_and_a_tools_state_come_back(remote):
    remote.write("in.txt", "one")
    remote.declare("""
        sh('''mkdir -p mlruns target; cp {src} mlruns/$(cat {src}); cp {src} note.tmp; touch target/CACHEDIR.TAG
              cat {src} >> target/seen; cp target/seen {dst}''',
           src=Path("in.txt"), dst=out("build/seen")).options(ignore=["*.tmp"])
    """)
    remote.build()
    remote.write("in.txt", "two")
    remote.build()
    assert sorted(os.listdir(remote / "mlruns")) == ["one", "two"] and remote.read("note.tmp") == "two"
    assert remote.read("build/seen") == remote.read("target/seen") == "onetwo" and remote.build().rested


def test_a_repository_that_a_task_clones_into_its_folder_comes_back(remote, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "upstream"], check=True)
    remote.declare(f'sh("git clone -q {tmp_path}/upstream {{dst}}", dst=out_dir("vendor"))')
    remote.build()
    assert (remote / "vendor/.git/HEAD").exists() and remote.build("--force").ran == ["vendor"]


def test_a_pipe_is_refused_by_name(remote):
    os.mkfifo(remote / "pipe")
    remote.declare('sh("cat pipe > {dst}", dst=out("build/piped"))')
    assert "pipe, a pipe or a device, which cannot travel" in remote.build(status=1).why("build/piped")


def test_the_callers_variables_reach_a_task_and_count_by_name(remote, cluster):
    cluster.tool("report", "echo $FLAVOUR")
    remote.declare('sh("report > {dst}", dst=out("build/flavour"))')
    remote.build(FLAVOUR="mint")
    assert remote.read("build/flavour") == "mint\n" and remote.build(FLAVOUR="mint", UNRELATED="1").rested
    assert "FLAVOUR" in remote.build(FLAVOUR="lime").why("build/flavour") and remote.read("build/flavour") == "lime\n"


def test_ensues_credentials_never_travel_and_a_file_with_a_secret_does_not_stay(remote, cluster, tmp_path):
    remote.write("settings.env", "key=swordfish-1234")
    remote.declare(f"""
        from ensue.graph.context import current

        @task
        def look():
            Path("{tmp_path}/seen").write_text(repr([dict(os.environ), current.secrets]))
            print("its own", "token", sep="-")
            return len(open("settings.env").read())

        look()
    """)
    run = remote.build(ENSUE_TOKEN="its own-token", API_TOKEN="swordfish-1234")
    seen = (tmp_path / "seen").read_text()
    assert "swordfish-1234" in seen and "its own-token" not in seen
    assert "***" in run.stderr and "its own-token" not in run.stderr
    eventually(lambda: not cluster.holders(b"swordfish-1234"))
