"""What differs between versions of Python. `.ci/run` runs this folder on the oldest and the newest."""

import dis
import sys

import pytest

from ensue.fingerprint.code import opcodes

from .code_program import changed, code_of


def since(*version):
    return pytest.mark.skipif(sys.version_info < version, reason="this Python lacks the syntax")


def test_this_pythons_instructions_are_known():
    internal = {"CACHE", "RESERVED", "ENTER_EXECUTOR", "INTERPRETER_EXIT", "TRACE_RECORD"}
    real = {name for name, number in dis.opmap.items() if number < 256 and not name.startswith("INSTRUMENTED_")}
    assert real - internal <= opcodes.KNOWN


def test_an_unknown_instruction_widens_to_the_whole_module(tmp_path, monkeypatch):
    text = "import helpers\nSPARE = 1\ndef f(): return -helpers.g()  # one\n--- helpers.py\ndef g(): return 2"
    assert changed(code_of(tmp_path, text), code_of(tmp_path, text.replace("= 1", "= 5"))) == []

    monkeypatch.setattr(opcodes, "KNOWN", opcodes.KNOWN - {"UNARY_NEGATIVE"})
    before = code_of(tmp_path, text)
    assert "module ensuefile" in changed(before, code_of(tmp_path, text.replace("= 1", "= 5")))
    assert "function helpers.g" in changed(before, code_of(tmp_path, text.replace("2", "3")))
    assert changed(before, code_of(tmp_path, text.replace("# one", "# two"))) == []


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("class A:\n  def g(self): return 1\nclass B(A):\n  def g(self): return super().g()\nf = B"),
        pytest.param("type N = list[Item]\nclass Item: n = 1\ndef f[T](x: T): return N", marks=since(3, 12)),
        pytest.param("N = 1\ndef f(): return t'{N}'", marks=since(3, 14)),
        pytest.param("import dataclasses\n@dataclasses.dataclass\nclass f:\n  x: Absent = 1", marks=since(3, 14)),
        pytest.param("lazy import h\ndef f(): return h.N\n--- h.py\nN = 1", marks=since(3, 15)),
        pytest.param("lazy from h import N\ndef f(): return N\n--- h.py\nN = 1", marks=since(3, 15)),
        pytest.param("N = 1\ndef f(): return [*x for x in [[N]]]", marks=since(3, 15)),
    ],
)
def test_newer_syntax(tmp_path, text):
    before = code_of(tmp_path / "a", text)
    assert changed(before, code_of(tmp_path / "b", "# a comment\n" + text)) == []
    assert changed(before, code_of(tmp_path / "c", text.replace("1", "2")))


def test_a_task_with_a_late_import_and_an_annotation_for_the_checker(project):
    project.write("helper.py", "def rate(): return 1\n")
    annotation = "Unknown" if sys.version_info >= (3, 14) else "'Unknown'"
    project.declare(f"""
        @task
        def start(text: {annotation}):
            import helper
            return text[:2] * helper.rate()

        start("abc")
    """)
    assert project.value("start") == "ab"
    project.replace("helper.py", "1", "2")
    assert project.value("start") == "abab"


def test_a_scripts_function_may_be_wrapped_anew(project):
    text = (
        "import ensue, time\n@ensue.task\ndef f(a, b):\n  return ((a and b) or time.time())\nprint(ensue.run(f(0, 0)))"
    )
    assert project.script(text) == project.script(text.replace(" or ", "\n or "))
