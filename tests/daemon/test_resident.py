"""Commands give the same answers through the daemon as without it."""

import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from scratch import Project, eventually

import ensue
from ensue.daemon import client, launch
from ensue.errors import EnsueError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the daemon needs Linux")

COPY = 'sh("cp {a} {b}", a=Path("in.txt"), b=out("build/copy"))'
GATED = 'sh("echo $$ > ../pid; while [ ! -e ../go ]; do sleep 0.02; done; touch {o}", o=out("build/slow"))'


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def served(project):
    return int(re.search(r"calls served: (\d+)", project.ensue("daemon", "status").stdout)[1])


def gated_task(project):
    pid = project / "../pid"
    return int(eventually(lambda: pid.exists() and pid.read_text()))


@pytest.fixture
def start():
    """Starts a project's daemon, and returns its process id."""
    pids = []

    def start(project, *words):
        pids.append(int(re.search(r"process (\d+)", project.ensue("daemon", "start", *words).stdout)[1]))
        return pids[-1]

    yield start
    for pid in filter(is_alive, pids):
        os.kill(pid, signal.SIGTERM)


@pytest.fixture
def resident(project, start):
    project.write("in.txt", "0")
    project.declare(COPY)
    project.daemon = start(project)
    return project


def test_start_status_and_stop(resident, start):
    assert start(resident) == resident.daemon
    resident.ensue("run")
    assert resident.ensue("run").stderr == "1 task: 1 up to date\n"
    assert served(resident) == 2
    assert resident.ensue("daemon", "stop").stdout == "stopped the daemon\n"
    eventually(lambda: not is_alive(resident.daemon))
    for verb in ("status", "stop"):
        assert resident.ensue("daemon", verb).stdout == "the daemon is not running\n"
    assert "above 0" in resident.error("daemon", "start", "--idle", "0")


def test_each_edit_is_seen_however_soon_the_call_follows(resident):
    for number in range(6):
        resident.write("in.txt", str(number))
        resident.ensue("run")
        assert resident.read("build/copy") == str(number)
        if number % 2:
            served(resident)  # now all is watched
    (resident / "build/copy").unlink()
    assert resident.build().restored == ["build/copy"]


def test_commands_print_what_they_print_without_it(resident):
    resident.ensue("run")
    calls = [(["list"], 0), (["why", "build/copy"], 0), (["run", "--json"], 0), (["get", "build/copy"], 0)]
    calls += [(["run", "-n"], 0), (["run", "nope"], 2), (["run", "--help"], 0), (["log", "build/copy"], 0)]

    def printed():
        return [(done.stdout, done.stderr) for done in (resident.ensue(*one, status=status) for one, status in calls)]

    through = printed()
    assert served(resident) == 1 + len(calls)
    resident.ensue("daemon", "stop")
    assert printed() == through


def test_the_callers_folder_umask_and_variables_count(resident):
    resident.declare('sh("echo $WORD > {o}", o=out("sub/word"))')
    resident.ensue("run", WORD="one")
    subprocess.run(["ensue", "run", "word"], cwd=resident / "sub", env={**resident.env, "WORD": "two"}, umask=0o077)
    assert resident.read("sub/word") == "two\n"
    assert stat.S_IMODE((resident / "sub/word").stat().st_mode) == 0o600
    resident.ensue("run")
    assert resident.read("sub/word") == "\n"
    assert served(resident) == 3


def test_a_caller_with_other_limits_does_its_own_work(resident):
    resident.declare('sh("ulimit -n").options(name="limit")')
    shell = ["bash", "-c", "ulimit -n 200; ensue get limit; ensue daemon status"]
    done = subprocess.run(shell, cwd=resident.root, env=resident.env, capture_output=True, text=True)
    assert done.stdout.startswith('"200"') and "other resource limits" in done.stdout
    assert served(resident) == 0


def test_a_caller_with_a_jobservers_descriptors_does_its_own_work(resident):
    resident.ensue("run", MAKEFLAGS="-j2 --jobserver-auth=3,4")
    assert served(resident) == 0


@pytest.mark.parametrize("trace", ["1", "0"])
def test_the_import_is_kept_until_what_it_saw_changes(resident, trace):
    resident.env["ENSUE_TRACE"] = trace
    resident.write("word.txt", "a")
    resident.declare("""
        import types
        seen = types.ModuleType("seen")
        seen.word, seen.token = open("word.txt").read(), os.environ.get("HF_TOKEN")

        @task
        def look(src):
            host = int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
            return [host, seen.word + src.read_text(), seen.token]

        look(Path("in.txt"))
    """)
    first, *_ = resident.value("look")
    resident.write("in.txt", "1")
    assert resident.value("look") == [first, "a1", None]
    assert resident.ensue("run").returncode == 0 and resident.build().rested

    resident.write("word.txt", "b")
    second, text, _ = resident.value("look")
    assert text == "b1" and second != first
    eventually(lambda: not is_alive(first))

    resident.write("in.txt", "2")
    third, _, token = resident.value("look", HF_TOKEN="t")
    assert token == "t"

    os.kill(third, signal.SIGKILL)
    resident.write("in.txt", "3")
    last, text, _ = resident.value("look", HF_TOKEN="t")
    assert text == "b3"
    resident.ensue("daemon", "stop")
    eventually(lambda: not is_alive(last))


def test_history_that_is_deleted_or_damaged_is_not_remembered(resident):
    resident.ensue("run")
    served(resident)
    history = resident / ".ensue/history.1"
    history.write_bytes(bytes(history.stat().st_size))
    assert resident.build().restored == ["build/copy"]
    shutil.rmtree(resident / ".ensue")
    assert resident.build().restored == ["build/copy"]
    assert resident.build().rested


def test_a_second_caller_is_served_beside_a_long_run_which_outlives_the_daemon(resident):
    resident.declare(f"{COPY}\n{GATED}")
    slow = resident.spawn("run", "build/slow")
    gated_task(resident)
    assert resident.build("build/copy").ran == ["build/copy"]
    assert served(resident) == 2
    os.kill(resident.daemon, signal.SIGKILL)
    resident.write("../go", "")
    assert "1 executed" in slow.communicate()[1] and slow.returncode == 0
    resident.write("in.txt", "plain")
    assert resident.build("build/copy").ran == ["build/copy"]
    os.unlink(client.address(str(resident.root)))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_ending_the_caller_ends_its_tasks(resident, number, status):
    resident.declare(GATED)
    run = resident.spawn("run")
    task = gated_task(resident)
    run.send_signal(number)
    run.communicate()
    assert run.returncode == status
    eventually(lambda: not is_alive(task))
    resident.write("../go", "")
    assert resident.build().ran == ["build/slow"]


def test_a_daemon_that_hangs_is_passed_over(resident, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE", 0.05)
    os.kill(resident.daemon, signal.SIGSTOP)
    try:
        assert client.call(["run"], str(resident.root)) is None
    finally:
        os.kill(resident.daemon, signal.SIGCONT)
    assert served(resident) == 0 and not (resident / "build").exists()


def test_an_upgrade_in_place_ends_it(project, start, tmp_path):
    shutil.copytree(Path(ensue.__file__).parent, tmp_path / "site/ensue")
    project.env["PYTHONPATH"] = str(tmp_path / "site")
    project.write("in.txt", "0")
    project.declare(COPY)
    daemon = start(project)
    project.replace("../site/ensue/cli/display.py", 'outcome.value.replace("-", " ")', '"upgraded"')
    assert "1 upgraded" in project.ensue("run").stderr
    eventually(lambda: not is_alive(daemon))


def test_a_copied_or_moved_project_is_on_its_own(resident, tmp_path):
    resident.ensue("run")
    shutil.copytree(resident.root, tmp_path / "copy")
    copy = Project(tmp_path / "copy", resident.cache)
    copy.write("in.txt", "copy")
    copy.ensue("run")
    assert (copy.read("build/copy"), resident.read("build/copy"), served(resident)) == ("copy", "0", 1)

    moved = Project(resident.root.rename(tmp_path / "moved"), resident.cache)
    moved.write("in.txt", "moved")
    assert moved.build().ran == ["build/copy"]
    eventually(lambda: not is_alive(resident.daemon))


def test_it_leaves_when_idle_or_homeless(tmp_path, start):
    project = Project(tmp_path / ("long" * 50), tmp_path / "cache")
    project.declare("")
    idle = start(project, "--idle", "0.5")
    eventually(lambda: not is_alive(idle))
    homeless, address = start(project), client.address(str(project.root))
    shutil.rmtree(project.root)
    eventually(lambda: not is_alive(homeless))
    assert not os.path.exists(address)


def test_a_tasks_own_ensue_does_not_use_it(resident):
    outer = Project(resident.root.parent / "outer", resident.cache)
    outer.declare(f'sh("cd {resident.root}; ensue list > /dev/null; ensue daemon start || true").options(name="in")')
    assert "start it from a shell" in outer.ensue("run", "in").stderr
    assert served(resident) == 0


def test_only_its_user_can_reach_it(resident, tmp_path):
    address = Path(client.address(str(resident.root)))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (address, address.parent)] == [0o600, 0o700]
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    with pytest.raises(EnsueError, match="only you can open"):
        launch._private_folder(str(tmp_path / "open"))


def test_closed_streams_do_no_harm(resident):
    done = subprocess.run(["bash", "-c", "ensue get build/copy <&- >&- 2>&-"], cwd=resident.root, env=resident.env)
    assert (done.returncode, resident.read("build/copy")) == (0, "0")
