"""A bad shared cache costs one warning and a bounded wait."""

from os import urandom
from pathlib import Path

import pytest
import zstandard
from scratch import eventually
from sharing.parts import KEY, READER, TOKEN, free_port

from ensue.store import speed

FILES = {"out": urandom(300_000)}
KEYS = [f"{number:064x}" for number in range(200)]


def only_warning(one):
    one.remote.close()
    assert len(one.warnings) == 1 and TOKEN not in one.warnings[0] and "\n" not in one.warnings[0]
    return one.warnings[0]


@pytest.mark.parametrize(
    "address, cause",
    [
        ("http://127.0.0.1:{port}", "refused"),
        (f"http://me:{TOKEN}@127.0.0.1:{{port}}/x?sig={TOKEN}", "refused"),
        (f"http://me:{TOKEN}@127.0.0.1:port", "not a valid URL"),
        ("ftp://127.0.0.1/cache", "must be a folder"),
        ("127.0.0.1:8080", "must be a folder"),
        ("{file}", "Not a directory"),
        (f"prog:no-such-helper --token {TOKEN}", "No such file"),
        ("prog:true", "ended"),
        ("prog:echo hello", "not the GOCACHEPROG protocol"),
        ("prog:sleep 600", "stalled"),
    ],
)
def test_an_unusable_address(machine, tmp_path, address, cause):
    (tmp_path / "file").touch()
    one = machine(
        address.format(port=free_port(), file=tmp_path / "file"), remote_timeout=1 if "sleep" in address else 20
    )
    assert [future.result(60) for future in list(map(one.remote.entries, KEYS))] == [[]] * len(KEYS)
    one.share(FILES)
    assert cause in only_warning(one)


@pytest.mark.parametrize("token, cause", [("wrong", "refused the token"), (f"{TOKEN}\nx", "line break")])
def test_a_bad_token(machine, serve, token, cause):
    url = serve().url
    machine(url, token=TOKEN).share(FILES)
    one = machine(url, token=token)
    assert one.restore() is None
    assert cause in only_warning(one)


def test_a_refused_push_does_not_stop_reading(machine, serve):
    url = serve().url
    machine(url, token=TOKEN).share(FILES)
    one = machine(url, token=READER)
    for key in KEYS[:10]:
        one.remote.push(key, one.make({"out": b"few"}), False)
    one.remote._uploads.finish(60)
    assert one.restore() == FILES
    assert "cannot push" in only_warning(one)


def stall(request):
    request.reply(200, b"", length=1000)
    return request.server.ended.wait()


def drip(request):
    request.reply(200, zstandard.compress(FILES["out"])[:100], length=300_000)
    while not request.server.ended.wait(0.05):
        request.wfile.write(b"x")
    return True


@pytest.mark.parametrize(
    "answer, cause",
    [
        (stall, "stalled"),
        (drip, "too slow"),
        (lambda request: request.reply(200, request.server.files[request.path][:999], length=300_000), "cut short"),
        (lambda request: request.reply(200, request.server.files[request.path][:999]), "do not match"),
        (lambda request: request.reply(200, zstandard.compress(urandom(300_000))), "do not match"),
        (lambda request: request.reply(200, zstandard.compress(bytes(50 << 20))), "past their stated size"),
        (lambda request: request.reply(200, zstandard.compress(b"") * 50_000), "more bytes than"),
        (lambda request: request.reply(200, b"<html>Please log in</html>"), "damaged"),
        (lambda request: request.reply(500, TOKEN.encode()), "500"),
    ],
)
def test_the_lookup_works_but_the_file_does_not(machine, plain, answer, cause):
    sent = machine(plain.url).share(FILES)
    plain.fault = lambda request: "/blobs/" in request.path and answer(request)
    one = machine(plain.url, token=TOKEN, remote_timeout=1 if answer in (stall, drip) else 20)
    assert one.restore() is None
    assert cause in only_warning(one)
    assert not one.store.has(sent.outputs["out"])


def test_a_cache_that_answers_everything_slowly_is_given_up(machine, plain, monkeypatch):
    monkeypatch.setattr(speed, "PROMPT", 0.1)
    plain.fault = lambda request: plain.ended.wait(0.2)
    one = machine(plain.url, remote_timeout=1)
    assert [one.entries(key) for key in KEYS] == [[]] * len(KEYS)
    assert "too slow" in only_warning(one) and len(plain.asked) < 50


def test_closing_does_not_wait_for_ever_for_a_push(machine, plain):
    plain.fault = lambda request: plain.ended.wait()
    one = machine(plain.url, remote_timeout=0.5)
    one.remote.push(KEY, one.make({"out": urandom(5000)}), False)
    assert one.remote.progress() == "uploading 1 file, 4.88 KB"
    assert "cannot push" in only_warning(one) and one.remote.progress() == ""


@pytest.mark.parametrize("status, cause", [(413, "too large"), (507, "full"), (302, "302")])
def test_an_entry_goes_up_only_after_all_its_files(machine, plain, status, cause):
    plain.fault = lambda request: len(request.body) > 100_000 and request.reply(status)
    one = machine(plain.url)
    one.remote.push(KEYS[0], one.make({"out": urandom(5000)}), False)
    one.share(FILES | {"other": urandom(5000)})
    assert cause in only_warning(one)
    assert machine(plain.url).entries() == [] and machine(plain.url).restore(KEYS[0])


def test_a_folder_that_does_not_exist_gets_a_warning_unless_it_is_pushed_to(machine, tmp_path):
    reader = machine(tmp_path / "typo", push=False)
    assert reader.restore() is None and "does not exist" in only_warning(reader)
    pusher = machine(tmp_path / "new")
    assert pusher.restore() is None
    pusher.share(FILES)
    assert pusher.warnings == [] and machine(tmp_path / "new", push=False).restore() == FILES


def test_one_stalled_lookup_is_given_up_though_others_are_answered(machine, plain):
    plain.fault = lambda request: KEY in request.path and plain.ended.wait()
    one = machine(plain.url, remote_timeout=1)
    stalled = one.remote.entries(KEY)
    eventually(lambda: one.entries(KEYS[0]) == [] and stalled.done())
    assert "stalled" in only_warning(one)


def test_a_passing_failure_is_tried_again(machine, plain):
    plain.fault = lambda request: plain.asked.count((request.command, request.path)) == 1 and request.reply(503)
    first, second = machine(plain.url), machine(plain.url)
    first.share(FILES)
    assert second.restore() == FILES and first.warnings == second.warnings == []


@pytest.mark.parametrize("area", ["blobs", "keys"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_whoever_meets_damage_mends_it(machine, tmp_path, area, damage):
    machine(shared := tmp_path / "shared").share(FILES)
    damage(next(shared.glob(f"*/{area}/*/{'?' * 64}")))
    mender = machine(shared)
    assert mender.restore() is None
    mender.share(FILES)
    assert machine(shared).restore() == FILES


def test_a_blob_that_is_damaged_here_is_not_shared(machine, plain):
    one = machine(plain.url)
    entry = one.make(FILES)
    Path(one.store.blob_path(entry.outputs["out"])).write_bytes(bytes(300_000))
    one.remote.push(KEY, entry, False)
    one.remote.close()
    assert plain.files == {}


def test_a_forced_push_replaces_a_wrong_entry_and_keeps_other_cases(machine, plain):
    machine(plain.url).share({"out": b"elsewhere"}, seen="2")
    machine(plain.url).share({"out": b"wrong"})
    machine(plain.url).share(FILES, replace=True)
    assert machine(plain.url).restore() == FILES and len(machine(plain.url).entries()) == 2


def test_only_entries_signed_with_our_secret_for_this_key_count(machine, plain):
    for secret in ("ours", "theirs", ""):
        machine(plain.url, cache_secret=secret).share({"out": f"by {secret}".encode()})
    ours = machine(plain.url, cache_secret="ours")
    assert ours.restore() == {"out": b"by ours"} and [entry.unsigned for entry in ours.entries()] == [False]
    assert [entry.unsigned for entry in machine(plain.url).entries()] == [True] * 3
    plain.files[f"/shared1/keys/00/{KEYS[0]}"] = plain.files[f"/shared1/keys/ab/{KEY}"]
    assert ours.entries(KEYS[0]) == []


def test_an_unsigned_entry_is_never_signed_later(machine, plain):
    one = machine(plain.url, cache_secret="ours")
    one.remote.push(KEY, one.make({"out": b"x"})._replace(unsigned=True), False)
    one.remote.close()
    assert plain.files == {}
