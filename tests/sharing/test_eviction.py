import json
import os
import time
from pathlib import Path

import pytest

from ensue.cli import cache
from ensue.records import Entry, Origin
from ensue.store import eviction, leases
from ensue.store.leases import Lease
from ensue.store.local import Store

KB = 1024


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENSUE_CACHE_DIR", str(tmp_path / "cache"))
    return Store(str(tmp_path / "cache"), 100 * KB)


def aged(store, days, size=20 * KB):
    digest = store.put([os.urandom(size)])
    os.utime(store.blob_path(digest), (time.time() - days * 86400,) * 2)
    return digest


def there(store, digests):
    return [os.path.exists(store.blob_path(digest)) for digest in digests]


def test_what_was_used_least_recently_goes_first(store):
    digests = [aged(store, days) for days in (6, 5, 4, 3, 2, 1)]
    assert store.has(digests[0])
    eviction.keep_bounded(store)
    assert there(store, digests) == [True, False, True, True, True, True]


def test_what_many_runs_add_counts_together(store, tmp_path):
    for days in range(30, 0, -1):
        run = Store(str(tmp_path / "cache"), store.limit)
        newest = aged(run, days)
        eviction.keep_bounded(run)
        assert eviction.tally(eviction.listed(store, "blobs")).size <= store.limit
        assert there(store, [newest]) == [True]


def test_files_from_before_the_clock_was_set_back_are_the_oldest(store):
    digests = [aged(store, days) for days in (-400, 0, 0, 0, 0, 0)]
    eviction.keep_bounded(store)
    assert there(store, digests) == [False] + [True] * 5


def test_a_vast_cache_is_trimmed_a_little_by_each_run(store, monkeypatch):
    monkeypatch.setattr(eviction, "SAMPLE", 40)
    store.limit = 4000 * KB
    digests = [aged(store, 600 - day, 10) for day in range(600)]
    eviction.keep_bounded(store)
    store.limit = 1600 * KB
    eviction.keep_bounded(store)
    assert 580 < sum(there(store, digests)) < 600
    for _ in range(40):
        eviction.keep_bounded(store)
    assert sum(there(store, digests)) <= 400
    assert all(there(store, digests[-20:]))


def test_a_lease_holds_a_blob_until_it_ends(store):
    lease, digest = Lease(store), aged(store, 9)
    lease.keep(digest)
    cache.main(["trim", "--size", "0"])
    assert there(store, [digest]) == [True]
    lease.close()
    cache.main(["trim", "--size", "0"])
    assert there(store, [digest]) == [False]


def test_a_file_that_is_used_during_a_trim_stays(store, monkeypatch):
    digests = [aged(store, days) for days in (6, 5, 4, 3, 2, 1)]
    held = leases.held
    monkeypatch.setattr(leases, "held", lambda store: store.has(digests[0]) and held(store))
    eviction.trim(store)
    assert there(store, digests) == [True, False, True, True, True, True]


def test_dead_temporary_files_go_and_a_damaged_estimate_is_made_again(store):
    digests = [aged(store, days) for days in range(9)]
    dead, live = Path(store.temporary()), Path(store.temporary())
    dead.touch(), live.touch(), os.utime(dead, (1, 1))
    Path(store.folder, "usage").write_text("rubbish")
    store.added = 1
    eviction.keep_bounded(store)
    assert (dead.exists(), live.exists(), sum(there(store, digests))) == (False, True, 5)


def test_an_unusable_cache_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    eviction.keep_bounded(Store(str(tmp_path / "file"), 0))
    assert (tmp_path / "file").read_text() == "mine"


def test_check_removes_only_the_damage(store, capsys):
    good, bad = aged(store, 1), aged(store, 1)
    Path(store.blob_path(bad)).write_text("torn")
    for seen in "12":
        store.add("a" * 64, Entry({"rfile": seen}, (), {}, None, Origin("run", "host", "time", 1.0)))
    key = Path(store.key_path("a" * 64))
    key.write_bytes(key.read_bytes().replace(b"host", b"lost", 1))
    cache.main(["check"])
    assert "removed the damage in 2" in capsys.readouterr().out
    assert there(store, [good, bad]) == [True, False]
    assert [entry.observed for entry in store.entries("a" * 64)] == [{"rfile": "2"}]
    cache.main(["check"])
    assert "all sound" in capsys.readouterr().out
    cache.main(["info", "--json"])
    assert json.loads(capsys.readouterr().out)["size"] == 24 * KB
