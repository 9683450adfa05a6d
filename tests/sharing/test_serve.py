import base64
import hashlib
import http.client
import socket
import subprocess
import time
from os import urandom
from pathlib import Path

import pytest
import zstandard
from scratch import eventually
from sharing.parts import READER, TOKEN, example, free_port, needs, shell

from ensue.fingerprint.digest import of_bytes

HEADERS = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"


def connections(server):
    """Return the connections that the server's process still holds."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    listening = "0A"
    return [row for row in rows if row[1].endswith(f":{server.port:04X}") and row[3] != listening and row[9] != "0"]


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


def begin_upload(server, path, length, extra=""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"PUT {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {length}\r\n"
    connection.sendall(f"{head}{extra}\r\n".encode())
    return connection


def test_who_may_do_what(serve):
    server = serve("--allow-host", "Cache.Example")
    assert server.ask("PUT", "/gradle/a", b"one", Authorization=basic(TOKEN))[0] == 200
    assert server.ask("GET", "/gradle/a", token=READER, Host="cache.example:443") == (200, b"one")
    for method in ("PUT", "DELETE"):
        assert server.ask(method, "/gradle/a", b"two", token=READER)[0] == 403
    for header in ("", "Bearer", "Bearer x", basic(""), "Basic \xe9", TOKEN):
        assert server.ask("GET", "/gradle/a", Authorization=header)[0] == 401
    assert server.ask("GET", "/gradle/a", Host="rebound.example")[0] == 403
    assert server.ask("GET", "/health", token=None) == (200, b"ok\n")
    assert server.ask("GET", "/metrics", token=None)[0] == 401
    assert b'{namespace="gradle",method="PUT",status="200"} 1\n' in server.ask("GET", "/metrics", token=READER)[1]
    with begin_upload(server, "/gradle/a", 0, f"Authorization: {TOKEN}\0\r\n") as connection:
        assert b" 400 " in connection.recv(100)
    assert TOKEN not in server.stop() and server.process.returncode == 0


def test_a_token_is_made_up_if_none_is_set(serve):
    server = serve(ENSUE_TOKEN="", ENSUE_READ_TOKEN="")
    token = server.process.stdout.readline().strip().removeprefix("ENSUE_TOKEN=")
    assert [server.ask("GET", "/gradle/a", token=one)[0] for one in (token, " ", None)] == [404, 401, 401]


def test_namespaces_paths_and_digests(serve):
    server, data = serve(), urandom(1000)
    cas, blob = f"/bazel/cas/{hashlib.sha256(data).hexdigest()}", f"/shared1/blobs/ab/{of_bytes(data)}"
    for path, body in ((cas, data), (blob, zstandard.compress(data)), (f"/bazel/cas/{of_bytes(data)}", data)):
        assert [server.ask("PUT", path, wrong)[0] for wrong in (b"", body[:-9], zstandard.compress(b"x"))] == [400] * 3
        assert server.ask("GET", path)[0] == 404
        assert server.ask("PUT", path, body)[0] == 200 and server.ask("GET", path) == (200, body)
    for path in (cas.replace("cas", "ac"), cas.replace("bazel", "gradle"), "/bazel" + blob):
        assert server.ask("GET", path)[0] == 404
    for path in ("/gradle/../x", "/gradle/%2e%2e/x", "/gradle/", "/gradle//x", "/other/x", "/shared1/keys/ab/c"):
        assert server.ask("PUT", path, b"x")[0] == 404
    assert server.ask("PUT", "/gradle/empty", b"")[0] == 200 and server.ask("GET", "/gradle/empty") == (200, b"")
    assert server.ask("DELETE", cas)[0] == 200 and server.ask("HEAD", cas)[0] == 404
    assert server.ask("POST", cas)[0] == 405


def test_limits(serve):
    server = serve("--max-entry", "100K", "--max-size", "400K")
    bomb = bytes(10 << 20)
    assert server.ask("PUT", "/gradle/big", bytes(200_000))[0] == 413
    assert server.ask("PUT", "/gradle/big", iter([bytes(60_000)] * 2))[0] == 413
    assert server.ask("PUT", f"/shared1/blobs/ab/{of_bytes(bomb)}", zstandard.compress(bomb))[0] == 413
    for length, status in ((200_000, b" 413 "), (10, b" 100 ")):
        with begin_upload(server, "/gradle/big", length, "Expect: 100-continue\r\n") as connection:
            assert status in connection.recv(100)
    for number in range(20):
        assert server.ask("PUT", f"/gradle/{number}", bytes(90_000))[0] == 200
        assert sum(path.stat().st_size for path in server.files()) <= 400 << 10
    assert [server.ask("HEAD", f"/gradle/{name}")[0] for name in (0, 19, "big")] == [404, 200, 404]


def test_a_cut_upload_or_a_kill_leaves_the_old_entry(serve):
    server = serve()
    server.ask("PUT", "/gradle/a", b"old")
    with begin_upload(server, "/gradle/a", 1000) as connection:
        connection.sendall(b"cut")
    eventually(lambda: b'status="400"' in server.ask("GET", "/metrics")[1])
    with begin_upload(server, "/gradle/a", 1000) as connection:
        connection.sendall(b"half")
        eventually(lambda: list(server.folder.glob("**/tmp/*")))
        server.process.kill()
        server.stop()
    assert serve().ask("GET", "/gradle/a") == (200, b"old")
    assert not list(server.folder.glob("**/tmp/*"))


def test_damage_on_the_disk_is_never_served_whole(serve):
    server = serve()
    for name, size in (("small", 1000), ("large", 3 << 20)):
        server.ask("PUT", f"/gradle/{name}", urandom(size))
    for path in server.files():
        with path.open("r+b") as file:
            file.seek(500), file.write(b"rot in the disk")
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        server.ask("GET", "/gradle/large")
    assert [server.ask("GET", f"/gradle/{name}")[0] for name in ("small", "large")] == [404, 404]


@pytest.mark.parametrize(
    "sent",
    [
        "",
        "GET /health HTTP/1.1\r\nHost: local",
        "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
        f"PUT /gradle/a HTTP/1.1\r\n{HEADERS}Content-Length: 9\r\n\r\nhalf",
        f"GET /gradle/large HTTP/1.1\r\n{HEADERS}\r\n",
        f"GET /gradle/small HTTP/1.1\r\n{HEADERS}\r\n" * 100,
    ],
    ids=["silent", "half a header", "idle", "half a body", "unread answer", "many unread answers"],
)
def test_a_stalled_connection_is_closed(serve, sent):
    server = serve("--timeout", "0.5")
    server.ask("PUT", "/gradle/large", bytes(20 << 20)), server.ask("PUT", "/gradle/small", bytes(200_000))
    eventually(lambda: not connections(server))
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent.encode())
        eventually(lambda: connections(server))
        eventually(lambda: not connections(server))
    assert server.stop() == ""


def test_a_slow_but_steady_upload_outlasts_the_timeout(serve):
    server = serve("--timeout", "1")
    with begin_upload(server, "/gradle/a", 20) as connection:
        for _ in range(20):
            connection.sendall(b"x")
            time.sleep(0.1)
        assert b" 200 " in connection.recv(100)


def test_mistakes(project, serve):
    server = serve()
    assert "another server" in project.error("serve", "--dir", server.folder, "--port", 0)
    assert "--port" in project.error("serve", "--dir", "d", "--port", server.port)
    assert "--cert" in project.error("serve", "--dir", "d", "--host", "0.0.0.0", "--port", server.port)
    assert "PEM" in project.error("serve", "--dir", "d", "--cert", "missing.pem")
    assert "500M" in project.error("serve", "--dir", "d", "--max-size", "lots")
    assert "above 0" in project.error("serve", "--dir", "d", "--timeout", "0")
    assert "could write" in project.error("serve", "--dir", "d", ENSUE_TOKEN="x", ENSUE_READ_TOKEN="x")


@needs("openssl")
def test_tls(project, serve, machine, monkeypatch):
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=project.root, check=True, capture_output=True)
    url, files = serve("--cert", "cert.pem", "--key", "key.pem").url, {"out": urandom(1 << 20)}
    wary = machine(url, token=TOKEN)
    assert wary.restore() is None and "SSL_CERT_FILE" in wary.warnings[0]
    monkeypatch.setenv("SSL_CERT_FILE", str(project / "cert.pem"))
    machine(url, token=TOKEN).share(files)
    assert machine(url.replace("//", f"//me:{TOKEN}@")).restore() == files


def test_the_example_in_the_manual(project):
    variables = project.env | {"HOME": str(project.root)}
    command = ["bash", "-c", "exec " + example("ensue serve")]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        said = [process.stdout.readline().partition("=")[0] for _ in range(3)]
        process.terminate()
    assert said == [f"Serving {project / 'served'}\n", "ENSUE_REMOTE", "ENSUE_TOKEN"]


@needs("ccache")
@pytest.mark.parametrize("layout", ["bazel", "subdirs"])
def test_ccache(project, serve, layout):
    text, server = example("ccache").replace("layout=bazel", f"layout={layout}") + "ccache --print-stats", serve()
    project.write("a.c", "int a(void) { return 1; }")
    for name, hits in (("first", 0), ("second", 1)):
        counts = shell(project, text, CCACHE_DIR=str(project / name), **server.variables)
        assert f"remote_storage_hit\t{hits}\n" in counts and "remote_storage_error\t0\n" in counts


@needs("gradle")
def test_gradle(project, serve):
    project.write("settings.gradle", example("buildCache") + "buildCache { local { enabled = false } }")
    project.write("build.gradle", "plugins { id 'java' }")
    project.write("src/main/java/A.java", "class A {}")
    variables = project.env | serve().variables | {"GRADLE_USER_HOME": str(project.root.parent / "gradle")}
    # --offline would turn the remote cache off too. The build names no repository, and its proxy leads nowhere.
    proxy = [
        f"-D{scheme}.proxy{part}" for scheme in ("http", "https") for part in ("Host=127.0.0.1", f"Port={free_port()}")
    ]
    command = ["gradle", *proxy, "--no-daemon", "--build-cache", "--console=plain", "clean", "compileJava"]
    said = [subprocess.check_output(command, cwd=project.root, env=variables, text=True) for _ in range(2)]
    assert ["compileJava FROM-CACHE" in text for text in said] == [False, True], said[1]
