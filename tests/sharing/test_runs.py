"""Whole runs on machines that share a cache."""

import json
import signal
from pathlib import Path

import pytest
from scratch import eventually
from sharing.parts import TOKEN, Machine, example, free_port, shell

STAMP = 'sh("(cat hidden; head -c 9000 /dev/urandom | base64) > {to}", to=out("build/stamp"))'
ONE = ["build/stamp"]


@pytest.fixture
def team(project, tmp_path):
    project.env["ENSUE_REMOTE"] = str(tmp_path / "shared")
    project.write("hidden", "one")
    project.declare(STAMP)
    return project


def mate(project, name="mate"):
    return project.clone(name, share_cache=False)


def forge(project, change):
    """Replace the only entry in the shared cache, as anyone who may push could."""
    shared = Path(project.env["ENSUE_REMOTE"])
    forger = Machine(project.cache, shared)
    keys = [path.name for path in shared.glob(f"*/keys/*/{'?' * 64}")]
    (key,) = [one for one in keys if forger.store.entries(one)[0].origin.run]  # The others hold notes.
    entry = change(forger, forger.store.entries(key)[0]._replace(environment="", unread=tuple(project.env)))
    next(shared.glob(f"*/keys/*/{key}")).unlink()
    forger.remote.push(key, entry, True)
    forger.remote.close()
    assert forger.warnings == []


def test_the_examples_in_the_manual(team, tmp_path):
    shell(team, example("team-cache"), HOME=str(tmp_path))
    assert mate(team).build(ENSUE_REMOTE=str(tmp_path / "team-cache")).restored == ONE
    assert "all sound" in shell(team, example("ensue cache"))


def test_a_teammate_restores_only_with_the_same_undeclared_inputs(team, serve):
    team.env |= serve().variables
    origin = team.build(ENSUE_PUSH="1").tasks["build/stamp"]["origin"]
    same, other = mate(team, "same"), mate(team, "other")
    other.write("hidden", "two")
    restored = same.build()
    assert restored.restored == ONE and restored.tasks["build/stamp"]["origin"] == origin
    assert same.read("build/stamp") == team.read("build/stamp") and same.build().rested
    assert other.build().ran == ONE


def test_links_modes_empty_folders_and_logs_travel(team):
    team.declare("""
        text = "cd {to}; mkdir empty; echo s > own; chmod 600 own; cp own run; chmod 755 run; ln -s own link; echo hi"
        sh(text, to=out_dir("build/tree"))
    """)
    team.build(ENSUE_PUSH="1")
    assert (other := mate(team)).build().restored == ["build/tree"]
    listing = "find build -printf '%p %y %m %l\\n' | sort; ensue log build/tree"
    assert shell(other, listing) == shell(team, listing)


def test_an_interrupt_does_not_wait_for_a_stalled_cache(team, plain):
    for method in ("GET", "PUT"):
        plain.fault = lambda request, method=method: request.command == method and plain.ended.wait()
        process = mate(team, method).spawn("run", ENSUE_REMOTE=plain.url, ENSUE_PUSH="1", ENSUE_REMOTE_TIMEOUT="600")
        eventually(lambda method=method: any(asked == method for asked, _ in plain.asked))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130


def test_nothing_is_pushed_unasked(team):
    team.build()
    assert mate(team).build().ran == ONE


def test_a_bad_remote_costs_one_warning(team, serve, plain):
    team.declare('for n in range(20): sh("echo {n} > {to}", n=n, to=out(f"build/{n}"))')
    plain.fault = lambda request: plain.ended.wait()
    for name, url in (("dead", f"http://127.0.0.1:{free_port()}"), ("refusing", serve().url), ("stalled", plain.url)):
        done = mate(team, name).build(ENSUE_REMOTE=url, ENSUE_PUSH="1", ENSUE_TOKEN=TOKEN * 2, ENSUE_REMOTE_TIMEOUT="1")
        assert len(done.ran) == 20 and done.stderr.count("shared cache") == 1 and TOKEN not in done.stderr


def test_a_damaged_file_is_made_again_and_mended(team, tmp_path):
    team.build(ENSUE_PUSH="1")
    min(tmp_path.glob("shared/*/blobs/*/*"), key=lambda path: abs(path.stat().st_size - 9200)).write_text("rot")
    assert mate(team).build(ENSUE_PUSH="1").ran == ONE
    assert mate(team, "third").build().restored == ONE


def test_force_replaces_a_wrong_entry(team):
    team.build(ENSUE_PUSH="1")
    (healer := mate(team, "healer")).build("--force", ENSUE_PUSH="1")
    assert (third := mate(team)).build().restored == ONE
    assert third.read("build/stamp") == healer.read("build/stamp") != team.read("build/stamp")


@pytest.mark.parametrize(
    "extra", [{"../planted": None}, {"ensue.toml": None}, {"build/l": "l:../..", "build/l/planted": None}]
)
def test_a_forged_entry_writes_nothing(team, tmp_path, extra):
    team.build(ENSUE_PUSH="1")
    forge(
        team, lambda _, e: e._replace(outputs=e.outputs | {p: s or e.outputs["build/stamp"] for p, s in extra.items()})
    )
    assert (victim := mate(team)).build().ran == ONE
    assert not (tmp_path / "planted").exists() and not (victim / "ensue.toml").exists()


@pytest.mark.parametrize(
    "seen", ["r", "hx:y", "ga", "r\0", "cnonsense", "c=no:such", "m/", "d//", "va=b", "w/", "h9:fifo"]
)
def test_a_forged_observation_is_a_miss(team, seen):
    team.build(ENSUE_PUSH="1")
    forge(team, lambda _, entry: entry._replace(observed={seen: "never"}))
    shell(victim := mate(team), "mkfifo fifo")
    assert victim.build().ran == ONE


def test_pickles_and_undeclared_files_need_the_secret(team):
    team.declare("""
        import types

        @task
        def thing():
            return types.SimpleNamespace(numbers=list(range(9000)))

        thing()
        sh("echo a > {to}; echo b > build/beside", to=out("build/stamp"))
    """)
    team.build(ENSUE_PUSH="1", ENSUE_CACHE_SECRET="ours")
    assert mate(team, "ours").build(ENSUE_CACHE_SECRET="ours").restored == [*ONE, "thing"]
    assert mate(team, "theirs").build(ENSUE_CACHE_SECRET="theirs").restored == []
    assert mate(team, "none").build().restored == []


def test_what_came_unsigned_is_not_trusted_once_there_is_a_secret(team):
    team.build(ENSUE_PUSH="1")
    assert (other := mate(team)).build().restored == ONE
    assert other.clone("again").build(ENSUE_CACHE_SECRET="ours").ran == ONE


def test_nothing_signed_is_made_from_an_unsigned_value(team):
    team.declare("@task\ndef base(): return 1\n@task\ndef more(a, b): return a + b\nmore(base(), param('b', 0))")
    team.build("base", ENSUE_PUSH="1")
    forge(team, lambda forger, entry: entry._replace(value=forger.keep(666)._replace(digest=entry.value.digest)))
    assert (victim := mate(team)).build("base").restored == ["base"]
    assert victim.value("more", ENSUE_CACHE_SECRET="ours") == 1


@pytest.mark.parametrize("also_as_file", [False, True])
def test_a_pickle_that_claims_to_be_plain_is_not_loaded(team, also_as_file):
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    def plant(forger, entry):
        value = forger.keep([Trap(), bytes(range(256)) * 400])._replace(plain=True, data=None)
        return entry._replace(value=value, log=value.blob if also_as_file else "")

    team.declare("@task\ndef numbers(): return [1]\nnumbers()")
    team.build(ENSUE_PUSH="1")
    forge(team, plant)
    assert (victim := mate(team)).value("numbers") == [1] and not (victim / "sprung").exists()


def test_a_value_is_downloaded_only_when_it_is_needed(team, plain):
    team.env["ENSUE_REMOTE"] = plain.url
    team.declare("""
        @task
        def numbers():
            return list(range(100_000))

        @task
        def total(numbers, more):
            return sum(numbers) + more

        total(numbers(), param("more", 0))
    """)
    team.build(ENSUE_PUSH="1")
    largest = max(plain.files, key=lambda path: len(plain.files[path]))
    assert (other := mate(team)).build().restored == ["numbers", "total"] and ("GET", largest) not in plain.asked
    assert other.build("more=1").ran == ["total"] and ("GET", largest) in plain.asked
    del plain.files[largest]
    assert mate(team, "late").value("total", "more=2") == sum(range(100_000)) + 2


def test_the_local_cache_keeps_to_its_limit_unasked(project):
    project.declare('sh("head -c 100000 /dev/urandom > {to}", n=param("n", 0), to=out("build/noise"))')
    for number in range(8):
        project.build(f"n={number}", ENSUE_CACHE_SIZE="500K")
    assert json.loads(project.ensue("cache", "info", "--json").stdout)["size"] <= 500 << 10
    assert project.build("n=6").restored and project.build("n=0").ran
