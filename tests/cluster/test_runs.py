"""Outcomes, tools, reservations and interruptions, as on one machine."""

import os
import signal

import pytest
from cluster.parts import is_alive, line_of
from scratch import eventually


def test_results_are_checked_against_the_workers_tools(project, cluster):
    cluster.tool("greet", "echo worker")
    mine = project.write("../tools/greet", "#!/bin/sh\necho caller\n", executable=True)
    project.env["PATH"] = f"{mine.parent.resolve()}{os.pathsep}{project.env['PATH']}"
    project.write("ensue.toml", f"cluster = '{cluster.address}'")
    project.declare('sh("greet > {dst}", dst=out("build/greeting"))')
    project.ensue("run")
    assert project.read("build/greeting") == "worker\n"

    mine.write_text("#!/bin/sh\necho another caller\n")
    assert "1 up to date" in project.ensue("run").stderr

    cluster.tool("greet", "echo new worker")
    assert "greet" in project.ensue("run").stderr and project.read("build/greeting") == "new worker\n"

    (project / "ensue.toml").unlink()
    assert project.build().ran == ["build/greeting"] and project.read("build/greeting") == "another caller\n"


def test_a_file_or_a_result_that_names_the_workers_folder_fails_and_is_not_stored(remote):
    remote.declare("""
        sh("realpath . > {dst}", dst=out("build/where"))
        sh("realpath . > undeclared; touch {dst}", dst=out("build/beside"))
        sh("realpath . . | gzip > {dst}", dst=out("build/packed"))

        @task
        def result():
            return os.path.realpath(".")

        result()
    """)
    failed = remote.build("-k", status=1)
    for name, what in (("build/where", "build/where"), ("build/beside", "undeclared"), ("result", "its result")):
        assert f"{what} contains the path of a worker's copy" in failed.why(name)
    assert "build/packed contains the path" in failed.why("build/packed")
    assert not [path for path in remote.cache.glob("v1/keys/*/*")]
    assert len(remote.build(ENSUE_CLUSTER="").ran) == 4
    assert remote.read("build/where") == remote.read("undeclared") == f"{remote.root}\n"


def test_a_file_that_cannot_be_searched_for_the_workers_folder_fails(remote):
    remote.declare(r"""sh(r"printf '\004\042\115\030 as LZ4 starts' > {dst}", dst=out("build/data.lz4"))""")
    assert "cannot be searched for the path of a worker's copy" in remote.build(status=1).why("build/data.lz4")
    assert remote.build(ENSUE_CLUSTER="").ran == ["build/data.lz4"]


def test_the_workers_folder_may_be_printed_logged_or_mapped_away(remote):
    remote.write("a.c", "int a;")
    remote.declare("""
        sh("realpath a.c; pwd >> run.log").options(name="where", always=False)
        sh("cc -g -ffile-prefix-map=$PWD=. -c a.c -o {dst}", dst=out("build/a.o"))
    """)
    assert len(remote.build().ran) == 2
    assert remote.value("where") == f"{remote.root}/a.c"


def test_failures_timeouts_and_logs(remote):
    remote.declare("""
        broken = sh("echo no luck >&2; exit 3", dst=out("build/broken"))
        sh("cp {src} {dst}", src=broken, dst=out("build/after"))
        sh("sleep 60", dst=out("build/slow")).options(timeout=0.2)

        @task
        def raises():
            raise ValueError("bad value")

        raises()
    """)
    run = remote.build("-k", status=1)
    assert "exit status 3" in run.why("build/broken") and run.named("skipped") == ["build/after"]
    assert "timeout" in run.why("build/slow") and "ensuefile.py:11: ValueError: bad value" in run.why("raises")
    assert "no luck" in run.stderr and remote.ensue("log", "build/broken", ENSUE_CLUSTER="").stdout == "no luck\n"


def test_reservations_are_made_on_the_workers(remote, tmp_path):
    remote.declare(f"""
        for mine, other in ("ab", "ba"):
            sh("touch {tmp_path}/{{mine}}; until test -e {tmp_path}/{{other}}; do sleep 0.02; done;"
               "printenv CUDA_VISIBLE_DEVICES > {{dst}}", mine=mine, other=other, dst=out(f"build/{{mine}}")).options(gpus=1)
        sh("echo {{cpus}} > {{dst}}", dst=out("build/wide")).options(cpus=2)
        sh("touch {{dst}}", dst=out("build/huge")).options(memory="5G", default=False)
    """)  # noqa: E501
    remote.build()
    assert {remote.read("build/a"), remote.read("build/b")} == {"4\n", "5\n"} and remote.read("build/wide") == "2\n"
    assert "reserves 5.0G of memory, but the largest worker has 1.0G" in remote.error("run", "build/huge")


def test_the_log_is_live_and_ctrl_c_stops_the_task(remote, tmp_path):
    remote.declare(f"""
        sh('''trap 'echo saved > {{dst}}/checkpoint; exit 0' TERM; echo training; echo $$ > {tmp_path}/pid
              sleep 60 & wait''', dst=out_dir("build/model", resume=True))
    """)
    run = remote.spawn("run")
    pid = line_of(tmp_path / "pid")
    eventually(lambda: [path for path in (remote / ".ensue/logs").glob("*") if path.read_text() == "training\n"])
    run.send_signal(signal.SIGINT)
    assert "it was interrupted" in run.communicate(timeout=60)[1] and run.returncode == 130
    assert not is_alive(pid) and remote.read("build/model/checkpoint") == "saved\n"


def test_a_killed_callers_task_is_stopped(remote, tmp_path):
    remote.declare(f'sh("echo $$ > {tmp_path}/pid; sleep 600", dst=out("build/never"))')
    run = remote.spawn("run")
    pid = line_of(tmp_path / "pid")
    run.kill()
    run.communicate()
    eventually(lambda: not is_alive(pid))


def test_watch_follows_what_a_task_read_on_a_worker(remote, cluster):
    cluster.tool("join-all", "cat in/*")
    remote.write("in/a", "one\n")
    remote.declare('sh("join-all > {dst}", dst=out("build/all"))')
    run = remote.spawn("run", "--watch")
    try:
        assert line_of(remote / "build/all") == "one"
        remote.write("in/b", "two\n")
        eventually(lambda: (remote / "build/all").exists() and "two" in remote.read("build/all"))
    finally:
        run.terminate()
        run.communicate()


@pytest.mark.parametrize("shared_disk", ["0", "1"])
def test_a_killed_workers_task_runs_elsewhere(project, own_cluster, tmp_path, shared_disk):
    cluster = own_cluster().add("doomed", USER="doomed")
    project.declare(f"""
        sh('''mkdir scratch; echo $$ > {tmp_path}/pid; if test $(printenv USER) = doomed; then sleep 600; fi
              printenv USER > {{dst}}''', dst=out("build/who"))
    """)
    run = project.spawn("run", "--cluster", cluster.address, ENSUE_SHARED_DISK=shared_disk)
    pid = line_of(tmp_path / "pid")
    cluster.workers["doomed"].kill()
    cluster.add("spare", USER="spare")
    said = run.communicate(timeout=60)[1]
    assert run.returncode == 0 and "starts again: the worker 'doomed'" in said, said
    assert project.read("build/who") == "spare\n" and not is_alive(pid)


def test_where_workers_differ_a_result_stands_while_one_has_its_tools(project, own_cluster, tmp_path):
    cluster = own_cluster()
    for name in "ab":
        project.write(f"../{name}/greet", f"#!/bin/sh\necho {name}\n", executable=True)
        cluster.add(name, PATH=f"{tmp_path / name}{os.pathsep}{project.env['PATH']}")
    project.declare('for name in "xy": sh("greet > {dst}", dst=out(name))')
    project.build("--cluster", cluster.address)
    assert {project.read("x"), project.read("y")} == {"a\n", "b\n"}
    assert project.build("--cluster", cluster.address).rested
