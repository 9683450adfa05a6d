"""The same stories on every kind of shared cache."""

import contextlib
import os
import shutil
import socket
import subprocess
from os import urandom

import pytest
from scratch import SCRIPTS, eventually
from sharing.parts import KEY, TOKEN, free_port, needs, use_s3


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    (folder / "data/bucket").mkdir(parents=True)
    variables = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    variables |= {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "tester-secret"}
    command = [shutil.which("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]

    def ready():
        with socket.socket() as probe, contextlib.suppress(ConnectionError):  # It resets connections while it starts.
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                probe.sendall(b"GET /minio/health/cluster HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
                return b" 200 " in probe.recv(100)

    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def webdav(tmp_path):
    (tmp_path / "dav").mkdir()
    address = ("127.0.0.1", free_port())
    command = [shutil.which("rclone"), "serve", "webdav", "--quiet", "--addr", f"127.0.0.1:{address[1]}", "dav"]

    def ready():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen(command, cwd=tmp_path, env={"HOME": str(tmp_path)}) as process:
        try:
            eventually(ready)
            yield f"http://127.0.0.1:{address[1]}/new/cache"
        finally:
            process.kill()


S3 = pytest.param("s3", marks=needs("minio"))
WEBDAV = pytest.param("webdav", marks=needs("rclone"))


@pytest.fixture
def remote(request, tmp_path, monkeypatch):
    if request.param == "s3":
        use_s3(monkeypatch, request.getfixturevalue("s3"))
        return f"s3://bucket/{tmp_path.name}"
    if request.param == "webdav":
        return request.getfixturevalue("webdav")
    if request.param == "prog":
        return f"prog:env ENSUE_CACHE_DIR={tmp_path}/helper {SCRIPTS}/ensue gocacheprog"
    if request.param == "serve":
        return request.getfixturevalue("serve")().url + "/team"
    return request.getfixturevalue("plain").url if request.param == "plain" else tmp_path / "shared"


@pytest.mark.parametrize("remote", ["folder", "serve", "plain", "prog", S3, WEBDAV], indirect=True)
def test_an_entry_arrives_as_it_was_sent(machine, remote):
    files = {"small #1 %": b"few", "not\udcffutf8": urandom(5000), "large": urandom(6 << 20), "zeros": bytes(9 << 20)}
    common = {"r/usr/lib/\udce9": "-", "vCC": "1"}
    first, second = machine(remote, token=TOKEN), machine(remote, token=TOKEN)
    sent = first.share(files, common=common, value=list(range(5000)))

    assert second.entries() == [sent._replace(unsigned=True)]
    assert second.store.observations(sent.sets[0]) == common
    assert second.restore() == files
    assert not second.store.has(sent.value.blob)
    assert second.remote.fetch_value(sent.value).result()
    assert second.store.has(sent.value.blob)
    assert second.entries("cd" * 32) == []
    second.share(files, seen="2")
    assert len(machine(remote, token=TOKEN).entries()) == 2
    assert first.warnings == second.warnings == []


@pytest.mark.parametrize("remote", ["folder", "serve", S3], indirect=True)
def test_machines_that_push_at_once_lose_nothing(machine, remote):
    machines = [machine(remote, token=TOKEN) for _ in range(12)]
    for number, one in enumerate(machines):
        one.remote.push(KEY, one.make({"out": b"%d" % number}, seen=str(number)), False)
    for one in machines:
        one.remote.close()
        assert one.warnings == []
    assert sorted(int(entry.observed["rinput"]) for entry in machine(remote, token=TOKEN).entries()) == [*range(12)]


@pytest.mark.parametrize("remote", [S3], indirect=True)
def test_a_wrong_cloud_key_costs_one_warning(machine, remote, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    one = machine(remote)
    assert one.restore() is None
    one.share({"out": urandom(5000)})
    assert len(one.warnings) == 1 and "403" in one.warnings[0] and "not-the-secret" not in one.warnings[0]


@pytest.mark.parametrize("remote", [S3], indirect=True)
def test_a_bucket_that_does_not_exist_costs_one_warning(machine, remote):
    reader, pusher = machine("s3://no-such-bucket/cache"), machine("s3://no-such-bucket/cache")
    assert reader.restore() is None
    pusher.share({"out": urandom(5000)})
    assert ["bucket does not exist" in text for text in reader.warnings + pusher.warnings] == [True, True]


@pytest.mark.parametrize("remote", [WEBDAV], indirect=True)
def test_many_pushes_make_their_webdav_folders_at_once(machine, remote):
    one, files = machine(remote), {f"{number:064x}": {"out": urandom(5000)} for number in range(100)}
    for key in files:
        one.remote.push(key, one.make(files[key]), False)
    one.remote.close()
    other = machine(remote)
    assert one.warnings == [] and {key: other.restore(key) for key in files} == files


def test_files_in_a_shared_folder_follow_the_umask(machine, tmp_path):
    before = os.umask(0o002)
    try:
        machine(tmp_path / "shared").share({"out": urandom(5000)})
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "shared").rglob("*")} == {0o775, 0o664}


def test_http_goes_through_the_proxy_in_the_environment(machine, plain, monkeypatch):
    monkeypatch.setenv("http_proxy", plain.url)
    monkeypatch.setenv("no_proxy", "")
    machine(url := f"http://127.0.0.2:{free_port()}").share(files := {"out": urandom(100_000)})
    assert machine(url).restore() == files and all(path.startswith(url) for path in plain.files)
