"""Depfiles, as compilers write them and as Make reads them."""

import contextlib
import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue.formats import depfile


@pytest.mark.parametrize(
    "text, targets, inputs",
    [
        (b"", [], []),
        (b"\n \n# only a comment\n", [], []),
        (b"o: a b", ["o"], ["a", "b"]),
        (b"o:a b\n", ["o"], ["a", "b"]),
        (b"o :a\n", ["o"], ["a"]),
        (b"o p : a\n", ["o", "p"], ["a"]),
        (b"o:: a\n", ["o"], ["a"]),
        (b"o:\\\n a\\\n\tb \\\n", ["o"], ["a", "b"]),
        (b"o: a \\\r\n b\r\nb:\r\n", ["o"], ["a", "b"]),
        (b"o: a b\n\na:\n\nb:\n", ["o"], ["a", "b"]),
        (b"o: a\np: a b\nb: c\n", ["o", "p"], ["a", "b", "c"]),
        (b"o: link/../a ./b //c\n", ["o"], ["link/../a", "./b", "//c"]),
        (rb"o\ 1: a\ b c\#d e$$f g\:h i\j", ["o 1"], ["a b", "c#d", "e$f", "g:h", r"i\j"]),
        (rb"o: k\\\ l m\\ n", ["o"], [r"k\ l", "m\\\\", "n"]),
        (b"x:y.o: c:/a b:c\nb:c:\n", ["x:y.o"], ["c:/a", "b:c"]),
        (rb"x\:y:a", ["x:y"], ["a"]),
        (b"o: a#1.rs b # not: this\n\n# env-dep:HOME=/root\n", ["o"], ["a#1.rs", "b"]),
        (b"o: a | b\n.PHONY: c\nIMPORTS += d:e\nV := f\n", ["o"], ["a", "b"]),
        (b"k=v/o: a=b *;<>^`\n", ["k=v/o"], ["a=b", "*;<>^`"]),
        (b"o: \xff\xfe caf\xc3\xa9\xc2\xa0x\n", ["o"], ["\udcff\udcfe", "caf\xe9\xa0x"]),
    ],
)  # fmt: skip
def test_forms(text, targets, inputs):
    assert depfile.parse(text) == (targets, inputs)


def test_text_without_a_rule_is_refused():
    with pytest.raises(depfile.DepfileError, match="expected ':'"):
        depfile.parse(b"a.o a.c\n")


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not on PATH")
def test_odd_names_come_back_from_a_real_compiler(tmp_path):
    names = ["a b.h", "c#d.h", "e$f.h", "g:h.h", "i\\ j.h", "k\tl.h", "m%n;'o'.h", "\udce9.h", "p\\q.h", "#r.h"]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(f"int v{number};\n")
    (tmp_path / "main.c").write_bytes(os.fsencode("".join(f'#include "{name}"\n' for name in names)))
    subprocess.run(["cc", "-MMD", "-MP", "-c", "main.c", "-o", "the main.o"], cwd=tmp_path, check=True)

    assert depfile.read(str(tmp_path / "the main.d")) == (["the main.o"], ["main.c", *names])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([bytes([byte]) for byte in b"ab:\\ \t\r\n\0#$|=\xff"])).map(b"".join))
def test_any_bytes_give_names_or_a_clear_error(data):
    with contextlib.suppress(depfile.DepfileError):
        targets, inputs = depfile.parse(data)
        assert all(name and "\0" not in name and "\n" not in name for name in targets + inputs)
