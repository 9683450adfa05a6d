"""Measure the shared cache. Prints a Markdown table.

    python benchmarks/sharing.py [tasks] [brotli] [go] [load] [nginx]

With no words it does them all. `brotli` fetches its sources with pip, `go` needs go on PATH, and `nginx` needs
nginx and wrk.
"""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import aiohttp

TOKEN = "benchmark"
LOGIN = {"Authorization": f"Bearer {TOKEN}"}
ENV = {name: text for name, text in os.environ.items() if not name.startswith("ENSUE_")} | {"ENSUE_TOKEN": TOKEN}
DELAY = 0.030


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port):
    with subprocess.Popen(list(map(str, command)), env=ENV, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()


def server(folder, port, *words):
    return running(["ensue", "serve", "--dir", folder / "server", "--port", port, *words], port)


def delayed(port):
    """Return the port of a relay that holds back all that clients send by DELAY."""

    async def pipe(reader, writer, delay):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, requests, DELAY), pipe(answers, writer, 0))

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, backlog=1024))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return listener.sockets[0].getsockname()[1]


def timed(command, folder, **variables):
    started = time.perf_counter()
    variables = ENV | {name: str(text) for name, text in variables.items()}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done.stdout


def build_and_restore(folder, source):
    """Return the seconds of a build that shares nothing, and the median of restores into new checkouts."""

    def run(name, outcome, **variables):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("build", ".ensue", "__pycache__"))
        cache = folder / f"{name}.cache"
        seconds, text = timed(["ensue", "run", "--json"], folder / name, ENSUE_CACHE_DIR=cache, **variables)
        others = [task for task in json.loads(text)["tasks"] if task["outcome"] != outcome]
        assert not others, others[:3]
        return seconds

    with server(folder, port := free_port()):
        built = run("alone", "executed")
        run("pusher", "executed", ENSUE_REMOTE=f"http://127.0.0.1:{port}", ENSUE_PUSH=1)
        far = f"http://127.0.0.1:{delayed(port)}"
        return built, statistics.median(run(f"mate{number}", "from-cache", ENSUE_REMOTE=far) for number in range(3))


def tasks(folder):
    (source := folder / "source").mkdir()
    (source / "ensuefile.py").write_text(
        "from pathlib import Path\nfrom ensue import out, sh\n"
        "for n in range(1000):\n"
        "    sh('cat {src} > {dst}', src=Path(f'in{n}'), dst=out(f'build/{n}'))\n"
    )
    for number in range(1000):
        (source / f"in{number}").write_text(str(number))
    yield "1,000 small tasks restored, 30 ms a request", f"{build_and_restore(folder, source)[1]:.2f} s", "under 3 s"


def brotli(folder):
    source = shutil.copytree(Path(__file__).parent.parent / "examples/brotli", folder / "source")
    if not (source / "src").exists():
        timed([sys.executable, "fetch.py", "src"], source)
    built, restored = build_and_restore(folder, source)
    figures = f"{restored:.2f} s, {restored / built:.3f} of its {built:.1f} s build"
    yield "Brotli restored, 30 ms a request", figures, "at most 0.1"


def go(folder):
    variables = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "CGO_ENABLED": 0, "XDG_CONFIG_HOME": folder}
    variables |= {"GOCACHE": folder / "own", "ENSUE_CACHE_DIR": folder / "ensue"}
    timed(["go", "telemetry", "off"], folder, **variables)
    rounds = [
        [timed(["go", "build", "std"], folder, GOCACHEPROG=way, **variables)[0] for way in ("", "ensue gocacheprog")]
        for _ in range(22)
    ]
    own, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    yield "`go build std`, warm", f"{ours:.3f} s, {ours / own:.2f} times Go's own {own:.3f} s", "at most 1.5 times"


async def mix(port, names, seconds, counts, killed):
    """Let 64 clients read and write. A body starts with the digest of the rest, so every read is checked."""

    async def client(session, chance):
        while time.monotonic() < end:
            url = f"http://127.0.0.1:{port}/gradle/{chance.choice(names)}"
            try:
                if chance.random() < 0.3:
                    data = chance.randbytes(int(2 ** chance.uniform(8, 20)))
                    async with session.put(url, data=hashlib.sha256(data).digest() + data) as response:
                        counts["errors"] += response.status != 200
                else:
                    await verify(session, url, counts)
                counts["requests"] += 1
            except aiohttp.ClientError:
                if killed.is_set():
                    return
                counts["errors"] += 1

    end = time.monotonic() + seconds
    async with aiohttp.ClientSession(headers=LOGIN) as session:
        for name in names:
            await verify(session, f"http://127.0.0.1:{port}/gradle/{name}", counts)
        await asyncio.gather(*(client(session, random.Random()) for _ in range(64)))


async def verify(session, url, counts):
    async with session.get(url) as response:
        body = await response.read()
        counts["errors"] += response.status not in (200, 404)
        counts["damaged"] += response.status == 200 and hashlib.sha256(body[32:]).digest() != body[:32]


def load(folder):
    port, names, memory = free_port(), range(4000), []
    counts = dict.fromkeys(("requests", "errors", "damaged"), 0)

    def watch(process, killed):
        for _ in range(3):
            time.sleep(10)
            memory.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10)
        killed.set()
        process.kill()

    for _ in range(2):  # The second server starts on what the first left, and reads all of it first.
        with server(folder, port, "--max-size", "300M") as process:
            threading.Thread(target=watch, args=(process, killed := threading.Event())).start()
            asyncio.run(mix(port, names, 60, counts, killed))
    figures = "{requests:,} requests, {errors} errors, {damaged} damaged".format(**counts)
    yield "64 clients for a minute, with eviction and a kill at 30 s", figures, "no errors, none damaged"
    yield "The server's memory, every 10 s of that", ", ".join(map(str, memory)) + " MB", "flat"


def nginx(folder):
    ours, theirs, sizes = free_port(), free_port(), {"4 KB": 4 << 10, "100 KB": 100 << 10, "10 MB": 10 << 20}
    temporaries = " ".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"user {folder.owner()} {folder.group()}; "
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; sendfile on; "
        f"keepalive_requests 1000000; {temporaries} server {{ listen 127.0.0.1:{theirs}; root {folder}; }} }}"
    )
    (folder / "gradle").mkdir()

    async def put(size):
        (folder / f"gradle/{size}").write_bytes(data := os.urandom(size))
        async with aiohttp.request(
            "PUT", f"http://127.0.0.1:{ours}/gradle/{size}", data=io.BytesIO(data), headers=LOGIN
        ):
            pass

    def rate(port, size):
        command = ["wrk", "-t1", "-c64", "-d5", "-H", f"Authorization: Bearer {TOKEN}"]
        text = timed([*command, f"http://127.0.0.1:{port}/gradle/{size}"], folder)[1]
        assert "Non-2xx" not in text, text
        return float(re.search(r"Requests/sec:\s*(\S+)", text)[1])

    with server(folder, ours), running(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"], theirs):
        for label, size in sizes.items():
            asyncio.run(put(size))
            figures = [f"{rate(port, size):,.0f} a second" for port in (ours, theirs)]
            yield f"GET of {label}, 64 connections", figures[0], f"nginx, one process: {figures[1]}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tasks, brotli, go, load, nginx)}
    print("| Case | Measured | Set against |\n|---|---|---|")
    for word in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            for row in parts[word](Path(scratch)):
                print(f"| {' | '.join(row)} |", flush=True)
