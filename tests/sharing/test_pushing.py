"""Pushes over slow lines, to servers that lack something, and of results that were made earlier."""

from os import urandom
from pathlib import Path

import pytest
from sharing.parts import KEY, use_s3

from ensue.store.speed import SLOWEST, SpeedMonitor

FILES = {"out": urandom(5000)}


@pytest.fixture(params=["http", "s3"])
def address(request, plain, monkeypatch):
    use_s3(monkeypatch, plain.url)
    return plain.url if request.param == "http" else "s3://bucket/cache"


@pytest.mark.parametrize("count, size", [(40, 100_000), (1, 4_000_000)])
def test_a_slow_but_steady_line_is_no_stall(machine, plain, address, count, size):
    plain.rate = 2_000_000
    files = {str(number): urandom(size) for number in range(count)}
    one = machine(address, remote_timeout=0.7)
    one.share(files)
    assert one.warnings == [] and machine(address).restore() == files


def test_a_server_that_never_answers_is_sent_little(machine, plain, address):
    plain.fault = lambda request: plain.ended.wait()
    one = machine(address, remote_timeout=0.5)
    one.share({str(number): urandom(30_000) for number in range(200)})
    assert "stalled" in one.warnings[0] and len(plain.asked) == 2


def seconds_until_too_slow(speed):
    seconds = 0
    while not speed.is_too_slow():
        speed.record_time(1, awaited=True)
        seconds += 1
    return seconds


@pytest.mark.parametrize("delivered", [0, 1 << 20, 1 << 30])
def test_a_stall_with_a_full_window_costs_two_timeouts_however_fast_the_line_was(delivered):
    speed = SpeedMonitor(timeout=20)
    speed.record_end(0, confirmed=delivered)
    window = int(speed.window())
    speed.record_progress(window, unconfirmed=window)
    assert window >= max(20 * SLOWEST, delivered) and 40 <= seconds_until_too_slow(speed) <= 42


@pytest.mark.parametrize(
    "status, body",
    [
        (501, b"<Error><Code>NotImplemented</Code></Error>"),
        (400, b"<Error><Code>InvalidArgument</Code></Error>"),
        (412, b""),
    ],
)
def test_a_server_that_refuses_every_condition_takes_pushes(machine, plain, address, status, body):
    def refuse_conditions(request):
        return ("If-Match" in request.headers or "If-None-Match" in request.headers) and request.reply(status, body)

    plain.fault = refuse_conditions
    for seen in "12":
        one = machine(address)
        one.share(FILES, seen=seen)
        assert one.warnings == []
    assert len(machine(address).entries()) == 2


def test_conditions_may_be_switched_off_for_s3(machine, plain, monkeypatch):
    use_s3(monkeypatch, plain.url)
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    machine("s3://bucket").share(FILES)
    assert machine("s3://bucket").restore() == FILES


@pytest.mark.parametrize("no_folder", [409, 403, 500])
def test_a_server_that_wants_its_folders_made_takes_pushes(machine, plain, no_folder):
    folders = {""}

    def webdav(request):
        path = request.path.rstrip("/")
        has_parent = path.rpartition("/")[0] in folders
        if request.command != "MKCOL":
            return request.command == "PUT" and not has_parent and request.reply(no_folder)
        if path in folders or not has_parent:
            return request.reply(405 if has_parent else 409)
        folders.add(path)
        return request.reply(201)

    plain.fault = webdav
    one = machine(plain.url + "/team/cache")
    one.share(files := {str(number): urandom(100_000) for number in range(20)})
    assert one.warnings == [] and machine(plain.url + "/team/cache").restore() == files


def push_if_absent(one, entry):
    one.remote.push_if_absent(KEY, entry)
    one.remote.close()
    assert one.warnings == []


def test_an_earlier_result_is_sent_once(machine, plain):
    details = {"common": {"r/usr/bin/cc": "1"}, "value": list(range(5000))}
    first, second = machine(plain.url), machine(plain.url)
    push_if_absent(first, first.make(FILES, **details))
    assert machine(plain.url).restore() == FILES

    plain.asked.clear()
    push_if_absent(second, second.make(FILES, **details))
    assert [method for method, _ in plain.asked] == ["GET"]


def test_an_earlier_result_joins_those_of_other_observations_and_other_signers(machine, plain):
    machine(plain.url, cache_secret="ours").share({"out": b"elsewhere"}, seen="2")
    machine(plain.url).share({"out": b"unsigned"})
    one = machine(plain.url, cache_secret="ours")
    push_if_absent(one, one.make(FILES))
    assert machine(plain.url, cache_secret="ours").restore() == FILES and len(machine(plain.url).entries()) == 3


def test_an_earlier_result_does_not_undo_a_forced_push(machine, plain):
    machine(plain.url).share(FILES, replace=True)
    sick = machine(plain.url)
    push_if_absent(sick, sick.make({"out": b"wrong"}))
    assert machine(plain.url).restore() == FILES


def test_an_earlier_result_that_is_unsigned_or_partly_trimmed_is_not_sent(machine, plain):
    one = machine(plain.url)
    push_if_absent(one, one.make(FILES)._replace(unsigned=True))
    one = machine(plain.url)
    entry = one.make(FILES, value=list(range(5000)))
    Path(one.store.blob_path(entry.value.blob)).unlink()
    push_if_absent(one, entry)
    assert plain.files == {}
