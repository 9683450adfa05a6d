"""The search of files for the names of variables."""

import tracemalloc
import zipfile

import pytest

from ensue.fingerprint.files import CHUNK
from ensue.observe.names import named_in_file

OTHERS = [f"ABSENT{letter}" for letter in "ABCDEFGH"]


@pytest.mark.parametrize("others", [[], OTHERS])
@pytest.mark.parametrize("before_the_border", [0, 3, 20])
def test_a_name_is_found_wherever_the_pieces_of_a_file_meet(tmp_path, before_the_border, others):
    path = tmp_path / "data"
    path.write_bytes(b" " * (CHUNK - before_the_border) + b"$FLAVOUR lower VITE_ UNSALTED " + b" " * CHUNK)
    names = frozenset(["FLAVOUR", "lower", "VITE_API", "SALT", *others])
    assert named_in_file(str(path), names) == {"FLAVOUR", "lower", "VITE_API"}


@pytest.mark.parametrize("sign, found", [(b"Go buildinf:", {"FLAVOUR"}), (b"", set())])
def test_a_name_inside_other_text_counts_in_a_go_program_however_far_its_mark_is(tmp_path, sign, found):
    path = tmp_path / "program"
    path.write_bytes(b"\0oneFLAVOURtwo" + bytes(2 * CHUNK) + sign)
    assert named_in_file(str(path), frozenset(["FLAVOUR"])) == found


def test_a_large_member_of_an_archive_is_searched_in_little_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "tool.jar", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("data", bytes(70 << 20) + b"FLAVOUR")
    tracemalloc.start()
    try:
        assert named_in_file(str(tmp_path / "tool.jar"), frozenset(["FLAVOUR"])) == {"FLAVOUR"}
        assert tracemalloc.get_traced_memory()[1] < 10 * CHUNK
    finally:
        tracemalloc.stop()


def test_a_variable_that_only_a_large_data_file_names_counts(project):
    with open(project / "template", "wb") as file:
        file.seek(70 << 20)
        file.write(b"\nFLAVOUR\n")
    project.declare('sh("printenv $(tail -c 8 template) > {to}", to=out("taste"))')
    for word in ("mint", "sage"):
        project.build(FLAVOUR=word)
        assert project.read("taste") == word + "\n"
    assert project.build(FLAVOUR="sage", UNRELATED="1").rested
