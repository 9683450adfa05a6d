"""`ensue serve` gives Bazel a result only while it also has every blob that the result names."""

import hashlib
import os

from hypothesis import given, settings
from hypothesis import strategies as st
from sharing.parts import example, needs, shell

from ensue.serve import bazel
from ensue.serve.blobs import name_in_store
from ensue.store.local import Store

RESULT = "/bazel/team/ac/" + "1" * 64


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def digest(data):
    return field(1, hashlib.sha256(data).hexdigest().encode()) + (b"\x10" + varint(len(data)) if data else b"")


def node(data):
    return field(1, b"name") + field(2, digest(data))


def path_of(data):
    return "/bazel/team/cas/" + hashlib.sha256(data).hexdigest()


TREE = field(1, field(1, node(b"in the tree's root"))) + field(2, field(1, node(b"in the tree's child")))
LOWER = field(1, node(b"two levels down"))
UPPER = field(2, node(LOWER))
BLOBS = [b"file", b"stdout", b"stderr", b"in the tree's root", b"in the tree's child", b"two levels down"]
BLOBS += [TREE, UPPER, LOWER]
MESSAGE = b"".join(
    [
        field(2, node(b"file")),
        field(2, node(b"")),
        field(2, node(b"inline") + field(5, b"inline")),
        field(3, field(1, b"folder") + field(3, digest(TREE))),
        field(3, field(1, b"other") + field(5, digest(UPPER))),
        b"\x20\x00",
        field(6, digest(b"stdout")),
        field(8, digest(b"stderr")),
    ]
)


def filled(server):
    for path, data in [*((path_of(blob), blob) for blob in BLOBS), (RESULT, MESSAGE)]:
        assert server.ask("PUT", path, data)[0] == 200
    return server


def test_a_result_is_a_miss_while_any_of_its_blobs_is_gone(serve):
    server = filled(serve())
    for blob in BLOBS:
        server.ask("DELETE", path_of(blob))
        assert [server.ask(method, RESULT)[0] for method in ("GET", "HEAD")] == [404, 404], blob
        server.ask("PUT", path_of(blob), blob)
        assert server.ask("GET", RESULT) == (200, MESSAGE)


def test_a_hit_keeps_its_blobs_from_eviction(serve):
    server = filled(serve("--max-size", "200K"))
    server.ask("PUT", "/gradle/unused", bytes(100_000))
    for path in server.files():
        os.utime(path, (2, 2) if path.name == name_in_store("/gradle/unused") else (1, 1))
    assert server.ask("GET", RESULT)[0] == 200

    server.ask("PUT", "/gradle/new", bytes(100_000))

    assert [server.ask("HEAD", path)[0] for path in (RESULT, "/gradle/unused")] == [200, 404]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, len(MESSAGE)), st.integers(0, 3), st.binary(max_size=12))
def test_a_mangled_result_is_judged_without_an_error(start, length, other):
    mangled = MESSAGE[:start] + other + MESSAGE[start + length :]
    is_hit = bazel.refresh_blobs(Store("/no-such-cache", 0), RESULT, memoryview(mangled))
    assert not (is_hit and mangled == MESSAGE)


RULES = """
def _impl(ctx):
    file, folder = ctx.actions.declare_file("file"), ctx.actions.declare_directory("folder")
    for output, path in ((file, file.path), (folder, folder.path + "/inner")):
        ctx.actions.run_shell(outputs = [output], command = "echo %s > %s" % (output.basename, path))
    last = ctx.actions.declare_file("last")
    ctx.actions.run_shell(
        inputs = [file, folder, ctx.file.src],
        outputs = [last],
        command = "cat %s %s/inner %s > %s" % (file.path, folder.path, ctx.file.src.path, last.path),
    )
    return DefaultInfo(files = depset([last]))

three = rule(_impl, attrs = {"src": attr.label(allow_single_file = True)})
"""


@needs("bazel")
def test_bazel_builds_after_an_eviction(project, serve, tmp_path):
    server = serve()
    project.write("WORKSPACE", "")
    project.write("rules.bzl", RULES)
    project.write("BUILD", 'load(":rules.bzl", "three")\nthree(name = "t", src = "in")\nplatform(name = "here")\n')
    project.write(
        ".bazelrc",
        f"""
        startup --batch --output_base={tmp_path}/bazel
        build --noenable_bzlmod --enable_workspace --repository_disable_download --spawn_strategy=local
        build --host_platform=//:here --platforms=//:here --experimental_remote_cache_eviction_retries=0
        """,
    )

    def build(text):
        project.write("in", text)
        said = shell(project, "bazel clean\n" + example("bazel build"), HOME=str(tmp_path), **server.variables)
        assert project.read("bazel-bin/last") == "file\nfolder\n" + text
        return said

    build("1")
    assert "2 remote cache hit" in build("2")
    for data in (b"file\n", b"folder\n"):
        path = "/bazel/cas/" + hashlib.sha256(data).hexdigest()
        assert server.ask("HEAD", path)[0] == server.ask("DELETE", path)[0] == 200
    assert "remote cache hit" not in build("3")
