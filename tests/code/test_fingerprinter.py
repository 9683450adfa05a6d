import os
import subprocess
import sys
from pathlib import Path

import pytest

from ensue.fingerprint.code import resolve
from ensue.fingerprint.code.fingerprinter import Fingerprinter

from .code_program import changed, code_of, in_child, split, write
from .test_edits import PROGRAMS


@pytest.mark.parametrize(
    "text, sees_import, sees_params",
    [
        ("import os\nN = os.environ.get('N')\ndef f(): return N", False, False),
        ("import sys, warnings\nsys.path.insert(0, 'x')\nwarnings.simplefilter('ignore')\ndef f(): pass", False, False),
        ("import os\nos.environ['A'] = 'b'\ndef f(): pass", False, False),
        ("import os\nos.environ['A'] = os.environ['PATH']\ndef f(): pass", True, False),
        ("import os\nos.environ.setdefault('A', 'b')\ndef f(): pass", True, False),
        ("import mimetypes\nmimetypes.init([])\ndef f(): pass", True, False),
        ("import random, ensue\nrandom.seed(ensue.param('seed', 1))\ndef f(): pass", True, True),
        ("import random, ensue\nSEED = ensue.param('seed', 1)\nrandom.seed(SEED)\ndef f(): pass", False, False),
        ("LINES = open(__file__)\ndef f(): return LINES", True, True),
        ("LINES = open(__file__)\ndef f(): pass", False, False),
        ("import functools\n@functools.cache\ndef g(): pass\ndef f(): return g()", False, False),
        ("import functools\n@functools.cache\ndef g(): pass\ng()\ndef f(): return g()", True, True),
    ],
)
def test_reads_at_import_count_only_where_values_do_not_show_them(tmp_path, text, sees_import, sees_params):
    code = code_of(tmp_path, text)
    assert (code.sees_import, code.sees_params) == (sees_import, sees_params)


def test_a_value_read_at_import_counts_even_beside_an_object_without_a_digest(tmp_path):
    text = "HELD = [open(__file__), open('n.txt').read()]\ndef f(): return HELD\n--- n.txt\n"
    assert changed(code_of(tmp_path, text + "1"), code_of(tmp_path, text + "2")) == ["global ensuefile.HELD"]


def test_a_late_module_is_covered_without_being_run(tmp_path):
    code = code_of(tmp_path, "def f():\n    import late\n--- late.py\nopen('ran', 'w')")
    assert code.covered == {str(tmp_path / "late.py")}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "def f(name):\n    import late\n    __import__(name)\n--- late.py\nN = 1",
        "def f():\n    import late\n--- late.py\ndef (",
        "def f():\n    import absent.too\n    from . import nothing",
    ],
)
def test_nothing_is_covered_where_imports_are_unknown(tmp_path, text):
    assert code_of(tmp_path, text).covered == frozenset()


def test_resolving_a_late_module_leaves_other_fingerprints_as_they_were(tmp_path):
    alone = code_of(tmp_path, "def f():\n    import late\n    return late.Row()\n--- late.py\nclass Row: n = 1")

    def action(modules):
        build = modules.run_main("ensuefile.py")
        fingerprinter = Fingerprinter(modules)
        return [fingerprinter.of(one) for one in (resolve("late:Row"), resolve("late:"), build.f)]

    row, module, after = in_child(tmp_path, action)
    assert after == alone
    assert "class late.Row" in row.parts.keys() & module.parts.keys()


def test_callables_of_every_kind_differ(tmp_path):
    text = """
        import functools, math
        def bare(fn):
            return lambda: fn()
        def ping(): return pong()
        def pong(): return ping()
        class Scale:
            def __init__(self, by): self.by = by
            def __call__(self): return self.by
        ALL = [ping, pong, bare(ping), bare(pong), Scale, Scale(1), Scale(2), Scale(1).__call__, Scale(2).__call__]
        ALL += [functools.partial(bare, 1), functools.partial(bare, 2), functools.cache(ping), functools.cache(pong)]
        ALL += [lambda: 1, lambda: 2, math.sin, math.cos, functools.reduce, dict, list]
    """
    write(tmp_path, split(text))

    def action(modules, step):
        callables = modules.run_main("ensuefile.py").ALL
        fingerprinter = Fingerprinter(modules)
        return [sorted(fingerprinter.of(one).parts.items()) for one in callables[::step]][::step]

    forwards, backwards = (in_child(tmp_path, lambda modules, step=step: action(modules, step)) for step in (1, -1))
    assert len(set(map(repr, forwards))) == 20
    assert forwards == backwards


@pytest.mark.slow
def test_long_chains_do_not_overflow_the_stack(tmp_path):
    calls = "".join(f"def g{i}(): return g{i + 1}()\n" for i in range(3000))
    text = f"import random\n{calls}def g3000(): random.seed(1)\nif not random: g0()\nf = g0\n"
    text += "for _ in range(3000):\n    f = (lambda inner: lambda: inner())(f)\n"
    text += "random.seed(" + " + ".join(["len('')"] * 900) + ")\n"
    assert "function ensuefile.g3000" in code_of(tmp_path, text).parts


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **environment}, check=True, capture_output=True).stdout


def test_digests_are_the_same_under_any_hash_seed(tmp_path):
    titles = ["standard objects in globals", "decorators, closures, lambdas and partials", "effects at import"]
    for title in titles:
        write(tmp_path / title, split(PROGRAMS[title].split("\n>>> ")[0]))
    script = f"""if True:
        import sys, pathlib
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from code_program import code_of
        print([code_of(pathlib.Path(root)) for root in sys.argv[1:]])
    """
    assert len({python(script, *(tmp_path / title for title in titles), PYTHONHASHSEED=seed) for seed in "123"}) == 1


def test_a_notebook_function_is_the_same_after_a_restart_and_in_any_cell(tmp_path):
    cell = "import dataclasses\nRATE = 2\n@dataclasses.dataclass\nclass Row:\n    n: int = 1\n"
    cell += "def helper(x): return x * RATE\ndef f(): return helper(Row().n)\n"
    kernel = """if True:
        import sys, cloudpickle
        exec(compile(sys.argv[1], sys.argv[2], "exec"))
        sys.stdout.buffer.write(cloudpickle.dumps(f))
    """

    def code(text, filename):
        import pickle

        sent = python(kernel, text, filename)
        return in_child(tmp_path, lambda modules: Fingerprinter(modules).of(pickle.loads(sent)))

    first = code(cell, "/tmp/ipykernel_1/1.py")
    assert code("# again\n\n" + cell, "<ipython-input-7-abc>") == first
    assert changed(first, code(cell.replace("= 2", "= 3"), "<cell>")) == ["global __main__.RATE"]
    assert "class __main__.Row" in changed(first, code(cell.replace("= 1", "= 3"), "<cell>"))
