"""Whatever happens to a file, the watcher's answer is that of a plain check."""

import mmap
import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from ensue.certificate import check
from ensue.daemon import watches
from ensue.daemon.statcache import StatCache
from ensue.fingerprint.files import wait_out
from ensue.fingerprint.signature import of_names

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("a/b/one", "a/b/two", "other/b/one", "other/b/two"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(path)
    os.symlink("a", "link")


def certify(*folders, names=("one", "two", "missing", ".")):
    Path("clock").touch()
    wait_out(os.stat("clock"))
    return [(at, "\0".join(names), check.pack(of_names([f"{at}/{one}" for one in names]))) for at in folders]


def watching(folders, said=None, **options):
    statcache = StatCache(watches.Watches([].append if said is None else said.append, **options))
    list(statcache.watch(folders))
    assert statcache.changed(folders) == []
    return statcache


def write_through_a_new_link():
    os.link("a/b/one", "elsewhere")
    Path("elsewhere").write_text("new")


def swap(one, other):
    os.rename(one, "spare")
    os.rename(other, one)
    os.rename("spare", other)


def repoint():
    target = "other" if os.readlink("link") == "a" else "a"
    os.unlink("link")
    os.symlink(target, "link")


def make_anew():
    shutil.rmtree("a")
    shutil.copytree("other", "a")


CHANGES = {
    "written": lambda: Path("a/b/one").write_text("new"),
    "truncated by name": lambda: os.truncate("a/b/one", 1),
    "made executable": lambda: os.chmod("a/b/one", 0o755),
    "dated": lambda: os.utime("a/b/one", (1, 1)),
    "deleted": lambda: os.unlink("a/b/one"),
    "replaced": lambda: os.replace("other/b/one", "a/b/one"),
    "moved away": lambda: os.rename("a/b/one", "a/gone"),
    "created": lambda: Path("a/b/missing").touch(),
    "folder created": lambda: shutil.copytree("other/b", "absent/b"),
    "written through a new link": write_through_a_new_link,
    "parent swapped": lambda: swap("a", "other"),
    "link repointed": repoint,
    "parent made anew": make_anew,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once(change):
    statcache = watching(folders := certify("a/b", "link/b", "absent/b"))
    CHANGES[change]()
    assert statcache.changed(folders) == check.changed_in(folders) != []


def test_many_changes_in_any_order():
    chance = random.Random(1)
    statcache = watching(folders := certify("a/b", "link/b", "other/b", "absent/b"))
    for _ in range(300):
        try:
            chance.choice(list(CHANGES.values()))()
        except OSError:
            for path in ("a/b/one", "other/b/one"):
                Path(path).write_text("again")
        assert statcache.changed(folders) == check.changed_in(folders)
        if chance.random() < 0.7:
            list(statcache.watch(folders := certify("a/b", "link/b", "other/b", "absent/b")))


def test_files_are_not_polled_until_someone_opens_them():
    statcache = watching(folders := certify("a/b", "link/b", names=("one", "two")))
    assert statcache.polled(folders) == 0
    Path("a/b/one").read_text()
    assert statcache.polled(folders) == 2
    list(statcache.watch(folders))
    assert statcache.polled(folders) == 0


@pytest.mark.parametrize("mapped_first", [True, False])
def test_a_write_through_a_map_is_seen(mapped_first):
    folders = certify("a/b")
    statcache = None if mapped_first else watching(folders)
    with open("a/b/one", "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    statcache = statcache or watching(folders)
    list(statcache.watch(folders))
    memory[0] = 33
    assert statcache.changed(folders) == check.changed_in(folders)
    assert statcache.polled(folders) == 3


def test_maps_are_found_where_a_lease_would_miss_them():
    with open("a/b/one", "r+b") as file, mmap.mmap(file.fileno(), 0):
        assert os.stat("a/b/one").st_ino in watches._shared_maps()


def test_an_edit_whose_event_is_lost_is_seen():
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if room > 50_000:
        pytest.skip("the queue is too long to fill")
    names = [str(number) for number in range(room // 2 + 10)]  # each sends two events
    for name in names:
        Path("a", name).touch()
    statcache = watching(folders := certify("a", names=names))
    for name in names:
        os.close(os.open(f"a/{name}", os.O_RDONLY))
    Path("a", names[-1]).write_text("new")
    assert statcache.changed(folders) == [("a", names[-1])]


def test_without_enough_watches_it_says_so_and_polls():
    statcache = watching(folders := certify("a/b", names=("one", "two")), said := [], most=1)
    assert "no file watches left" in said[0]
    for name in ("one", "two"):
        Path("a/b", name).write_text("new")
    assert statcache.changed(folders) == [("a/b", "one"), ("a/b", "two")]


def test_an_unknown_kind_of_disk_is_polled(monkeypatch):
    monkeypatch.setattr(watches, "_LOCAL", set())
    statcache = watching(folders := certify("a/b"), said := [])
    assert "this kind of disk" in said[0]
    assert statcache.polled(folders) == 4
