"""A secret stays out of the cache and the logs, however a tool has encoded or packed it."""

import base64
import bz2
import gzip
import io
import json
import lzma
import random
import shutil
import tarfile
import tracemalloc
import zipfile
import zlib
from urllib.parse import quote, quote_plus

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from pyarrow import feather, orc, parquet

from ensue.execute.masking import Masker
from ensue.secret_forms import Forms
from ensue.store.scanner import Scanner
from ensue.store.unpacking import Finding, search_file

SECRET = 'made-up/pass word&"é"?>~4417'
TOKEN = "made_up_token_0123456789_abcdefghijklmnop"
FALSE_START = b"\x1f\x8b\x08\x04" + b"\xff" * 9  # A gzip header that claims 64 KB of extra fields.
NOISE = random.Random(0).randbytes(200_000)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def in_zip(data, method=zipfile.ZIP_DEFLATED):
    def write(file):
        with zipfile.ZipFile(file, "w", method) as archive:
            archive.writestr("first", NOISE)
            archive.writestr("second", data)

    return written(write)


def in_tar(data):
    def write(file):
        with tarfile.open(fileobj=file, mode="w") as archive:
            member = tarfile.TarInfo("member")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

    return written(write)


def padded(text):
    return NOISE + (text * 3).encode() + bytes(300_000)


def table(text):
    """Repeats make the compressor break the text up, and it is no column's least or greatest value."""
    texts = ["a", text[:9] * 9, text[5:] * 2, text, "z"]
    return pa.table({"n": range(5), "text": texts}), pa.table({"nested": [[{"text": one}] for one in texts]})


ENCODINGS = {
    **{f"base64+{n}": lambda text, n=n: base64.b64encode(b"x" * n + text.encode() + b"y") for n in range(3)},
    "base64 in lines": lambda text: base64.encodebytes(b"x" * 50 + text.encode()),
    "base64 for URLs": lambda text: base64.urlsafe_b64encode(text.encode()),
    "hex": lambda text: text.encode().hex().upper().encode(),
    "URL": lambda text: quote(text).encode(),
    "form": lambda text: quote_plus(text).encode(),
    "JSON": lambda text: json.dumps(text).replace("/", r"\/").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16BE": lambda text: text.encode("utf-16-be"),
}
CONTAINERS = {
    "gzip": lambda text: gzip.compress(padded(text)),
    "joined gzip": lambda text: gzip.compress(NOISE) + gzip.compress(text.encode() * 9),
    "zlib": lambda text: zlib.compress(padded(text)),
    "bzip2": lambda text: bz2.compress(padded(text)),
    "xz": lambda text: lzma.compress(padded(text), preset=0),
    "zstd": lambda text: zstandard.compress(NOISE) + zstandard.compress(base64.b64encode(text.encode() * 99)),
    "zip": lambda text: in_zip(text * 9),
    "zip with bzip2": lambda text: in_zip(text, zipfile.ZIP_BZIP2),
    "gzip in a plain zip": lambda text: in_zip(gzip.compress(text.encode() * 9), zipfile.ZIP_STORED),
    "zip in tar.xz": lambda text: lzma.compress(in_tar(in_zip(text * 9)), preset=0),
    "gzip after a false start": lambda text: in_tar(FALSE_START + gzip.compress(text.encode() * 9) + NOISE),
    "PDF": lambda text: b"%PDF-1.5\nstream\nxyz endstream stream\r\n" + zlib.compress(padded(text)),
    "npz": lambda text: written(lambda file: np.savez_compressed(file, a=np.array([text]))),
    "Parquet": lambda text: written(lambda file: parquet.write_table(table(text)[0], file)),
    "nested Parquet": lambda text: written(lambda file: parquet.write_table(table(text)[1], file, compression="zstd")),
    "Feather": lambda text: written(lambda file: feather.write_feather(table(text)[0], file)),
}


def search(tmp_path, data):
    """Return whether the secret was found, and whether all could be read."""
    (tmp_path / "file").write_bytes(data)
    scanner = Scanner("/nowhere", [SECRET])
    was_read = scanner.scan_file(str(tmp_path / "file"))
    return scanner.found_secret, was_read


@pytest.mark.parametrize("name", [*ENCODINGS, *CONTAINERS])
def test_a_secret_is_found_in_each_form_and_another_text_is_not(tmp_path, name):
    make = (ENCODINGS | CONTAINERS)[name]
    assert SECRET.encode() not in make(SECRET)
    assert search(tmp_path, make(SECRET)) == (True, True)
    assert search(tmp_path, make(SECRET.replace("word", "work"))) == (False, True)


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoded_secret_is_masked_however_the_stream_is_cut(name):
    data = b"said " + ENCODINGS[name](SECRET) + b"\n"
    for size in range(1, len(data) + 1):
        masker = Masker((SECRET,))
        shown = b"".join(masker.feed(data[at : at + size]) for at in range(0, len(data), size))
        shown += masker.feed(b"", last=True)
        assert b"***" in shown and len(shown) < len(data) - 20


def test_a_line_of_text_is_not_held_back():
    line = b"ready " + base64.b64encode(TOKEN.encode())[:1] + b"\n"
    assert Masker((TOKEN,)).feed(line) == line


def test_bombs_and_strange_files_end_in_little_memory(tmp_path):
    deep = b"bottom"
    for _ in range(20):
        deep = gzip.compress(deep)
    bomb = gzip.compress(zstandard.compress(bytes(1 << 24)) * 10_000)
    tracemalloc.start()
    try:
        for data in (deep, bomb, b"7z\xbc\xaf\x27\x1c", b"PAR1\x15 cut"):
            assert search(tmp_path, data) == (False, False)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert search(tmp_path, gzip.compress(NOISE)[:-999]) == (False, True)


def test_a_text_that_starts_like_an_archive_and_a_zip_of_many_files_can_be_searched(tmp_path):
    forms = Forms((b"the text that is sought",))
    (tmp_path / "people.csv").write_text("ORCID,name\n1,Ada\n")
    assert search_file(str(tmp_path / "people.csv"), forms) is Finding.NOTHING
    orc.write_table(pa.table({"name": ["Ada"] * 1000}), tmp_path / "people.orc", compression="zlib")
    assert search_file(str(tmp_path / "people.orc"), forms) is Finding.UNREADABLE
    with zipfile.ZipFile(tmp_path / "many.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(9000):
            archive.writestr(str(number), "x")
        archive.writestr("last", "the text that is sought" * 3)
    assert search_file(str(tmp_path / "many.zip"), forms) is Finding.FOUND


def test_only_the_results_that_hold_a_packed_secret_stay_out_of_the_cache(project):
    project.declare("""
        import gzip

        sh("env | gzip > {to}", to=out("build/env.gz"))
        sh("env | base64 | tee {to}", to=out("build/env.txt"))
        sh("env | gzip").options(name="printed", always=False)
        sh("echo $MY_TOKEN | wc -c | gzip > {to}", to=out("build/length.gz"))

        @task
        def packed(size):
            return {"settings": gzip.compress(os.environ["MY_TOKEN"].encode() * 9 + os.urandom(size))}

        @task
        def table(text, to):
            import pyarrow.parquet

            rows = pyarrow.table({"a": ["a", os.path.expandvars(text), "z"]})
            pyarrow.parquet.write_table(rows, to, compression="gzip")

        packed(0), packed(5000)
        table("$MY_TOKEN" * 9, out("build/secret.parquet")).options(name="secret")
        table("harmless", out("build/harmless.parquet")).options(name="harmless")
    """)
    project.env["MY_TOKEN"] = TOKEN
    assert "***" in project.build("-j1").stderr
    assert project.clone("other").build().restored == ["build/length.gz", "harmless"]
    for path in project.cache.glob("v1/blobs/*/*"):
        scanner = Scanner("/nowhere", [TOKEN])
        assert scanner.scan_file(str(path)) and not scanner.found_secret


def test_a_file_that_cannot_be_searched_is_stored_only_if_its_task_had_no_secret(project):
    project.write("settings", f"token={TOKEN}")
    project.declare("""
        for name, first in {"plain": "true", "named": "test -n $MY_TOKEN", "read": "wc -c settings"}.items():
            sh(first + "; (echo LZIP; head -c 1 /dev/zero) > {to}", to=out(f"build/{name}"))
    """)
    project.env["MY_TOKEN"] = TOKEN
    project.build()
    assert project.build().rested
    shutil.rmtree(project / "build")
    assert project.build().restored == ["build/plain"]


def test_the_trash_keeps_no_encoded_secret_and_hides_a_packed_one(project):
    project.declare("""
        sh("echo {n} $MY_TOKEN | base64 -w 20 > {a}; gzip < {a} > {b}", n=param("n", 1), a=out("a"), b=out("b"))
    """)
    project.build(MY_TOKEN=TOKEN)
    project.build("n=2", MY_TOKEN=TOKEN)
    (text,), (packed,) = ((project / ".ensue/trash").rglob(name) for name in "ab")
    assert text.read_text().count("*") > 50
    assert packed.stat().st_mode & 0o777 == 0o600 and gzip.decompress(packed.read_bytes())


def test_a_file_that_is_named_after_a_secret_is_in_no_record(project):
    project.declare('sh("touch {to}/$MY_TOKEN beside-$MY_TOKEN", to=out_dir("build"))')
    for _ in range(2):
        project.build(MY_TOKEN=TOKEN)
    project.ensue("runs", MY_TOKEN=TOKEN)
    records = [path for top in (project / ".ensue", project.cache) for path in top.rglob("*") if path.is_file()]
    assert records and not [path for path in records if TOKEN.encode() in path.read_bytes()]


LAYERS = {
    "base64 twice, in lines": lambda data: base64.encodebytes(b"xy" + base64.encodebytes(b"x" * 50 + data)),
    "hex of base64 of hex": lambda data: b"0" + base64.b64encode(data.hex().encode()).hex().encode(),
    "base64 of gzip": lambda data: base64.encodebytes(gzip.compress(NOISE[:999] + data * 3)),
    "gzip of base64 twice": lambda data: gzip.compress(base64.b64encode(base64.b64encode(data * 3))),
    "lines of base64 in JSON": lambda data: json.dumps(base64.encodebytes(b"x" * 50 + data).decode()).encode(),
    "base64 of UTF-16": lambda data: base64.b64encode(data.decode().encode("utf-16")),
    "JSON in a URL": lambda data: quote(json.dumps(data.decode()), "").encode(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_secret_is_found_below_several_encodings(tmp_path, name):
    for text in (SECRET, SECRET.replace("word", "work")):
        (tmp_path / "file").write_bytes(LAYERS[name](text.encode()))
        scanner = Scanner("/nowhere", [SECRET], peels=True)
        scanner.scan_file(str(tmp_path / "file"))
        assert scanner.found_secret == (text == SECRET)


def test_a_result_with_a_secret_that_was_encoded_twice_is_not_stored(project):
    project.write("twice.sh", "echo $MY_TOKEN | base64 | base64")
    project.declare("""
        sh("env | base64 | base64 > {to}", to=out("build/all"))
        sh("sh twice.sh > {to}", to=out("build/script"))
        sh("echo {key} | gzip | base64 > {to}", key=env("PIN", secret=True), to=out("build/declared"))
        sh("echo {key} | wc -c | base64 > {to}", key=env("PIN", secret=True), to=out("build/length"))
    """)
    project.env.update(MY_TOKEN=TOKEN, PIN="x7k2p")
    project.build()
    assert project.clone("other").build().restored == ["build/length"]


def test_a_short_secret_is_sought_only_for_the_tasks_that_can_have_read_it(project):
    project.write("outer.sh", "sh inner.sh")
    project.write("inner.sh", "echo $DB_PASSWORD; echo said $DB_PASSWORD >&2")
    project.declare("""
        sh("echo $DB_PASSWORD | tee {to}", to=out("build/named"))
        sh("echo $DB_PASSWORD | base64 > {to}", to=out("build/encoded"))
        sh("cp {i} {to}", i=sh("sh outer.sh > {to}", to=out("build/nested")), to=out("build/copy"))
        sh("echo plum | tee {to}", to=out("build/fruit"))

        @task
        def looked_up():
            return os.environ["DB_PASSWORD"]

        @task
        def fruit():
            return "plum"

        looked_up(), fruit()
    """)
    project.env["DB_PASSWORD"] = "plum"
    project.build()
    logs = [project.ensue("log", f"build/{name}").stdout.strip() for name in ("named", "nested", "fruit")]
    assert logs == ["***", "said ***", "***"] and project.read("build/fruit") == "plum\n"
    assert project.clone("other").build().restored == ["build/fruit", "fruit"]


def test_a_short_secret_that_a_nested_script_prints_is_masked_as_it_appears(project):
    project.write("outer.sh", "sh inner.sh")
    project.write("inner.sh", "echo said $DB_PASSWORD; echo said $DB_PASSWORD >&2")
    project.declare('sh("sh outer.sh").options(name="deploy")')
    done = project.ensue("run", "deploy", DB_PASSWORD="plum")
    assert "said ***" in done.stdout + done.stderr and "plum" not in done.stdout + done.stderr


def test_nothing_that_can_have_read_a_secret_is_pushed_however_it_hides_it(project):
    project.write("settings", f"token={TOKEN}")
    project.write("tool", "#!/usr/bin/env bash\nset -x\nenv A=1 echo hello\n", executable=True)
    project.declare("""
        def hidden(name, text, **arguments):
            made = sh(text + " | rev > {to}", to=out(f"build/{name}"), **arguments)
            sh("cp {i} {to}", i=sh("cp {i} {to}", i=made, to=out(f"build/{name}.1")), to=out(f"build/{name}.2"))
            return made

        hidden("declared", "echo {key}", key=env("PIN", secret=True))
        hidden("named", "echo $MY_TOKEN")
        hidden("all", "env")
        hidden("read", "cat settings")
        hidden("given", "cat {file}", file=Path("settings"))
        hidden("login", "test -n {key}", key=env("PIN", secret=True)).options(ignore=["$PIN"])
        hidden("plain", "./tool")

        @task
        def looked_up():
            return os.environ["MY_TOKEN"][::-1]

        @task
        def same(value):
            return value

        same(looked_up()).options(name="passed on"), same(1).options(name="one")
    """)
    team = project.root.parent / "team"
    project.env.update(MY_TOKEN=TOKEN, PIN="made-up-pin-4417", ENSUE_REMOTE=str(team))
    assert project.build(ENSUE_PUSH="1").stderr.count("can have read a secret") == 1
    restored = project.clone("other", share_cache=False).build().restored
    assert restored == ["build/login.1", "build/login.2", "build/plain", "build/plain.1", "build/plain.2", "one"]


@pytest.mark.parametrize(
    "body, is_pushed",
    [
        ("mine = os.environ.copy(); mine['A'] = '1'; return subprocess.check_output(['echo'], env=mine)", True),
        ("return subprocess.check_output(['env', 'A=1', 'echo'], env={**os.environ, 'B': '1'})", True),
        ("return subprocess.check_output(['make', '-s'])", True),
        ("mine = dict(os.environ); subprocess.run(['true'], env=mine); return str(mine)[::-1]", False),
        ("return subprocess.check_output('env | rev', shell=True, env=os.environ.copy())", False),
    ],
)
def test_handing_the_variables_on_to_a_program_is_not_reading_them(project, body, is_pushed):
    project.write("Makefile", "# It needs no (env)\nexport\nall:\n\techo hello\n")
    project.declare(f"import subprocess\n@task\ndef work():\n    {body}\nwork()")
    project.env.update(MY_TOKEN=TOKEN, ENSUE_REMOTE=str(project.root.parent / "team"))
    assert ("can have read a secret" not in project.build(ENSUE_PUSH="1").stderr) == is_pushed


def test_a_later_run_without_the_secret_does_not_push_what_was_made_with_it(project):
    project.declare('sh("env | rev > {to}", to=out("build/all"))')
    project.build(MY_TOKEN=TOKEN)
    project.env["ENSUE_REMOTE"] = str(project.root.parent / "team")
    assert project.build(ENSUE_PUSH="1").rested
    assert project.clone("other", share_cache=False).build().ran == ["build/all"]


def test_the_credentials_that_a_task_loads_or_is_given_by_an_option_are_secrets(project):
    project.write(".env", f"# Keys\nexport MY_TOKEN='{TOKEN}'\nDB_PASSWORD=postgres\n")
    project.declare("""
        sh(". ./.env; echo $MY_TOKEN | tee {to}", to=out("build/loaded"))
        sh("echo $A_TOKEN | tee {to}", to=out("build/set")).options(env={"A_TOKEN": "made-up-" + "4417"})
        sh("echo postgres | tee {to}", to=out("build/plain"))
    """)
    printed = project.build().stderr
    assert TOKEN not in printed and "made-up-4417" not in printed and "postgres" in printed
    assert project.clone("other").build().restored == ["build/plain"]
