import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sharing.parts import KEY, ORIGIN

from ensue.records import Entry
from ensue.store import schema
from ensue.store.errors import Unusable
from ensue.store.trust import allowed

FILE = "0" * 64
DECLARED = [("build/dir", True), ("../beside", True), ("/elsewhere/dir", True), (".ensue/converted/x", True)]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "root/build/dir").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "root")
    os.symlink(tmp_path, "away")
    os.symlink(".git", "alias")
    os.symlink("../../src", "build/dir/left")


def verdicts(outputs, declared=DECLARED, **details):
    """Return whether it is allowed when signed, and when not."""
    entry = Entry({}, (), outputs, None, ORIGIN)._replace(**details)
    return allowed(entry, declared), allowed(entry._replace(unsigned=True), declared)


@pytest.mark.parametrize(
    "outputs",
    [
        {"build": "d", "build/dir": "d", "build/dir/a b#%\udcff": FILE + "x", "build/dir/empty": "d"},
        {"../beside/a": FILE, "/elsewhere/dir/a": FILE, ".ensue/converted/x/a": FILE},
        {"build/dir/link": "l:../../src/a", "../beside/link": "l:a", "build/dir/c": "l:../../.ensue/converted/y"},
        {"build/dir/clone/.git/HEAD": FILE},
        {"build/dir/left": "d"},
    ],
)
def test_what_is_declared_may_be_written(outputs):
    assert verdicts(outputs) == (True, True)


@pytest.mark.parametrize("path", ["build/other", "build/dirt", "ensuefile.py", ".gitignore"])
def test_only_a_signed_entry_supplies_undeclared_files(path):
    assert verdicts({path: FILE}) == (True, False)


@pytest.mark.parametrize(
    "outputs",
    [
        *(
            {path: FILE}
            for path in ("../up", "/etc/x", "//etc/x", "", ".", "..", "build/dir/../../../x", "a//b", "a\0")
        ),
        *({path: FILE} for path in (".git/hooks/x", ".GIT/config", "sub/.git", ".ensue/history", ".ensue/converted/y")),
        *({path: FILE} for path in ("away/x", "alias/config", "build/dir/left/main.c", "../beside/../x", "build")),
        *({"build/dir/a": state} for state in ("l:/etc", "l:../../..", "l:../../.git", "l:../../away", "l:", "l:b/..")),
        *({"build/dir/a": state} for state in ("", "-", "s", "../" * 21 + "x", FILE + "y", "t:1:2")),
        {"build/dir/a": "l:../../src", "build/dir/a/main.c": FILE},
        {"build/dir/A": "l:../../src", "build/dir/a/main.c": FILE},
        {"build/dir/a": FILE, "build/dir/a/b": FILE},
        {"build/dir": "l:../src"},
    ],
    ids=repr,
)
def test_no_entry_may_write_this(outputs):
    assert verdicts(outputs) == (False, False)


@pytest.mark.parametrize("folder, path", [(".", ""), ("..", "../root/")])
def test_declaring_the_whole_project_does_not_open_git(folder, path):
    assert verdicts({f"{path}a": FILE}, [(folder, True)]) == (True, True)
    assert verdicts({f"{path}.git/config": FILE}, [(folder, True)]) == (False, False)


def test_a_declared_file_must_be_supplied_and_is_no_folder():
    assert verdicts({"/abs/out": FILE}, [("/abs/out", False)]) == (True, True)
    assert verdicts({}, [("/abs/out", False)]) == (False, False)
    assert verdicts({"/abs/out": "d", "/abs/out/x": FILE}, [("/abs/out", False)]) == (False, False)


@pytest.mark.parametrize(
    "modes, fine", [({"build/dir/a": 0o600}, True), ({"build/dir/a": 0o4755}, False), ({"b": 0}, False)]
)
def test_modes(modes, fine):
    assert verdicts({"build/dir/a": FILE}, modes=modes) == (fine, fine)


def test_no_mode_for_a_folder_that_only_lies_above_an_output():
    assert verdicts({"/elsewhere": "d"}, modes={"/elsewhere": 0o777}) == (False, False)


def test_only_a_signed_entry_supplies_code(machine):
    one = machine("unused")
    data, code = one.keep({"a": [1.5]}), one.keep(pickle.PickleError())
    assert verdicts({}, value=data) == (True, True)
    for value in (code, code._replace(plain=True), data._replace(dynamic=True), data._replace(refs=("m:f",))):
        assert verdicts({}, value=value) == (True, False)


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", "", ".git", "away", "build/dir"]), max_size=4).map("/".join)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.dictionaries(PATHS, st.just("d") | PATHS.map("l:{}".format), max_size=4))
def test_whatever_is_allowed_stays_in_the_project(outputs):
    if verdicts(outputs, [("build/dir", True)])[0]:
        root = os.getcwd()

        def follow(path, depth=0):
            here = root
            for name in path.split("/") if not path.startswith("/") else ["/", *path.split("/")]:
                here = os.path.realpath(os.path.join(here, name))
                state = outputs.get(local := os.path.relpath(here, root), "")
                if state.startswith("l:") and depth < 4:
                    here = follow(os.path.join(os.path.dirname(local), state[2:]), depth + 1)
            return here

        for place in map(follow, outputs):
            assert (place + "/").startswith(root + "/") and "/.git/" not in place + "/"


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3)), max_size=3))
def test_a_mangled_entry_is_refused_or_well_formed(edits):
    entry = Entry({"ra": FILE}, (FILE,), {"build/dir/a": FILE, "l": "l:a"}, None, ORIGIN, modes={"build/dir/a": 0o600})
    data = bytearray(schema.pack_index(schema.seal(KEY, schema.SharedEntry(entry, {FILE: 9}), ""), []))
    for start, length, other in edits:
        data[start : start + length] = other
    try:
        parcels = [schema.unseal(KEY, sealed, "") for sealed in schema.unpack_index(bytes(data))]
    except Unusable:
        assert edits
    else:
        for parcel in parcels:
            assert all(len(bytes.fromhex(digest)) == 32 for digest in (*parcel.entry.files(), *parcel.entry.sets))
            assert allowed(parcel.entry, DECLARED) in (True, False)
