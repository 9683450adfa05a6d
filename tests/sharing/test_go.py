import contextlib
import hashlib
import io
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sharing.parts import example, free_port, needs, shell

from ensue.settings import Settings
from ensue.store import go_protocol
from ensue.store.go_protocol import Request, Response
from ensue.store.gocache import GoCache
from ensue.store.local import Store

ACTION = bytes(32)


def put(number, body, action=ACTION, output=None):
    request = Request(number, "put", action, output or hashlib.sha256(body).digest(), BodySize=len(body))
    return go_protocol.line(request) + b"\n" + (b"".join(go_protocol.body_line([body[:7], body[7:]])) if body else b"")


def get(number, action=ACTION):
    return go_protocol.line(Request(number, "get", action)) + b"\n"


class Helper:
    def __init__(self, project, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            ["ensue", "gocacheprog"], cwd=project.root, env=project.env | variables, **pipes
        )
        assert self.ask(b"").KnownCommands == ["get", "put", "close"]

    def ask(self, request):
        self.process.stdin.write(request)
        self.process.stdin.flush()
        return next(go_protocol.messages(self.process.stdout, Response))

    def close(self):
        """Return its warnings."""
        assert self.ask(go_protocol.line(Request(99, "close"))).ID == 99
        return self.process.communicate(timeout=60)[1].decode()


def once(project, request, **variables):
    helper = Helper(project, **variables)
    response = helper.ask(request)
    helper.close()
    return response


@pytest.mark.parametrize("size", [0, 1, 1_000_001])
def test_what_is_put_comes_back_on_another_machine(project, tmp_path, size):
    body, shared = os.urandom(size), str(tmp_path / "shared")
    assert Path(once(project, put(1, body), ENSUE_REMOTE=shared, ENSUE_PUSH="1").DiskPath).read_bytes() == body
    hit = once(project.clone("other", share_cache=False), get(1), ENSUE_REMOTE=shared)
    assert (Path(hit.DiskPath).read_bytes(), hit.Size, hit.OutputID) == (body, size, hashlib.sha256(body).digest())
    assert hit.Time[:26] == once(project, get(1)).Time[:26]


def test_a_path_that_go_holds_outlives_a_trim(project):
    once(project, put(1, b"old"))
    helper = Helper(project)
    paths = [Path(helper.ask(request).DiskPath) for request in (get(1), put(2, b"new", b"other"))]
    project.ensue("cache", "trim", "--size", "0")
    assert [path.read_bytes() for path in paths] == [b"old", b"new"]
    helper.close()
    project.ensue("cache", "trim", "--size", "0")
    assert not any(path.exists() for path in paths)


def test_damage_and_a_wrong_output_id_are_misses(project, tmp_path):
    Path(once(project, put(1, b"good")).DiskPath).write_bytes(b"evil")
    assert once(project, get(1)).Miss
    once(project, put(1, b"body", output=bytes(32)), ENSUE_REMOTE=str(tmp_path / "shared"), ENSUE_PUSH="1")
    assert once(project.clone("other", share_cache=False), get(1), ENSUE_REMOTE=str(tmp_path / "shared")).Miss


def test_what_came_unsigned_is_a_miss_once_there_is_a_secret(project, tmp_path):
    once(project, put(1, b"body"), ENSUE_REMOTE=str(tmp_path / "shared"), ENSUE_PUSH="1")
    other = project.clone("other", share_cache=False)
    assert not once(other, get(1), ENSUE_REMOTE=str(tmp_path / "shared")).Miss
    assert once(other, get(1), ENSUE_CACHE_SECRET="ours").Miss


def test_a_dead_remote_or_an_unusable_cache_never_fails_go(project):
    dead = {"ENSUE_REMOTE": f"http://127.0.0.1:{free_port()}", "ENSUE_PUSH": "1"}
    for variables in (dead, {"ENSUE_CACHE_DIR": str(project.write("file", ""))}):
        helper = Helper(project, **variables)
        assert helper.ask(get(1)).Miss and Path(helper.ask(put(2, b"body")).DiskPath).read_bytes() == b"body"
        assert helper.close().count("warning") == 1


def test_a_checkout_cannot_make_go_run_a_program(project):
    project.declare("")
    project.write("ensue.toml", 'remote = "prog:touch ran"')
    assert once(project, get(1)).Miss and not (project / "ran").exists()


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.binary(max_size=20),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 3), st.binary(max_size=3)), max_size=2),
)
def test_mangled_requests_are_answered_or_refused(tmp_path_factory, body, edits):
    data, folder = bytearray(put(1, body) + get(2)), tmp_path_factory.mktemp("go")
    for start, length, other in edits:
        data[start : start + length] = other
    with open(folder / "answers", "w+b") as answers:
        with contextlib.suppress(go_protocol.ProtocolError):
            GoCache(Settings(), Store(str(folder), 1 << 20), answers.fileno(), print).serve(io.BytesIO(data))
        answers.seek(0)
        responses = list(go_protocol.messages(answers, Response))
    assert all(os.path.getsize(one.DiskPath) == one.Size for one in responses if one.Time)
    assert edits or Path(responses[2].DiskPath).read_bytes() == body


@needs("go")
def test_go_compiles_once_for_two_machines(project, serve, tmp_path):
    project.write("go.mod", "module small\n\ngo 1.24\n")
    project.write("a.go", 'package small\n\nimport "unicode/utf8"\n\nvar Longest = utf8.UTFMax\n')
    variables = serve().variables | {"ENSUE_PUSH": "1", "XDG_CONFIG_HOME": str(tmp_path)}
    variables |= {"GOPROXY": "off", "GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}
    text = "go telemetry off\n" + example("GOCACHEPROG") + "test -f $(go list -export -f {{.Export}})"
    for machine in ("first", "second"):
        own = {"ENSUE_CACHE_DIR": str(tmp_path / machine), "GOCACHE": str(tmp_path / f"{machine}-go")}
        said = shell(project, text, **variables, **own)
        assert ("/compile " in said) == (machine == "first") and "warning" not in said
