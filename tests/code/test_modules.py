import importlib
import inspect
import json
import os
import py_compile
import sys
import traceback

import pytest

import ensue
from ensue.fingerprint.code import Modules, resolve

from .code_program import code_of, in_child, read, write


@pytest.mark.parametrize("folder", ["project", "library"])
def test_bytecode_that_python_would_trust_never_runs(tmp_path, folder):
    source = tmp_path / folder / "rates.py"
    write(tmp_path, {f"{folder}/rates.py": "RATE = 1", "project/ensuefile.py": ""})
    stamp = source.stat().st_mtime_ns
    os.utime(py_compile.compile(source), ns=(stamp, stamp))
    source.write_text("RATE = 2")
    os.utime(source, ns=(stamp, stamp))

    def action(modules):
        sys.path.append(str(tmp_path / "library"))
        return resolve("rates:RATE")

    assert in_child(tmp_path / "project", action) == 2


def test_imports_write_no_bytecode_and_keep_tracebacks_and_sources(tmp_path):
    write(tmp_path, {"ensuefile.py": "import pkg.inner", "pkg/inner.py": "def fail():\n    return 1 / 0\n"})

    def action(modules):
        sys.dont_write_bytecode = False
        assert modules.run_main("ensuefile.py") is importlib.import_module("ensuefile")
        with pytest.raises(ZeroDivisionError) as caught:
            resolve("pkg.inner:fail")()
        return traceback.format_tb(caught.tb)[-1], inspect.getsource(resolve("pkg.inner:fail")), [*modules.sources]

    frame, source, files = in_child(tmp_path, action)
    assert "1 / 0" in frame and source.startswith("def fail")
    assert files == [str(tmp_path / "ensuefile.py"), str(tmp_path / "pkg/inner.py")]
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
    ],
    ids=["crlf", "bom", "latin-1", "tabs"],
)
def test_how_a_file_is_saved_changes_nothing(tmp_path, save):
    files = {
        "ensuefile.py": "import os\nos.environ['A'] = 'é'\ndef f():\n    import late\n    return late.g(), '''é\n'''\n",
        "late.py": "def g():\n    return 'é'\n",
    }
    write(tmp_path, files)
    plain = code_of(tmp_path)
    write(tmp_path, {name: save(text) for name, text in files.items()})
    assert code_of(tmp_path) == plain


def test_which_files_are_the_projects(tmp_path, monkeypatch):
    site = tmp_path / "project/.venv/lib/site-packages"
    for name, editable in {"mine": True, "theirs": False}.items():
        origin = {"url": (tmp_path / f"{name} lib").as_uri(), "dir_info": {"editable": editable}}
        write(site, {f"{name}-1.dist-info/direct_url.json": json.dumps(origin)})
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "project/.venv"))
    owns = Modules(str(tmp_path / "project"), read).owns

    mine = ["project/a.py", "project/pkg/../b.py", "mine lib/src/mine.py"]
    theirs = ["project2/a.py", "project/../a.py", "project/fast.so", "project/.venv/bin/tool.py", "theirs lib/a.py"]
    theirs += [site / "numpy.py", os.__file__, ensue.__file__]
    assert [name for name in mine + theirs if owns(str(tmp_path / name))] == mine
    assert not owns("<string>")
