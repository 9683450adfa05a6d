"""What a script sets in any library holds in the tasks of `ensue.run`, or is refused by name."""

import subprocess
import sys
from importlib.util import find_spec
from textwrap import dedent

import pytest

LIBRARY = """
    import contextlib, types

    options = types.SimpleNamespace(digits=1)
    TABLE = {"digits": 1}
    _digits, _named, started = 1, {}, []

    def precision(digits):
        global _digits
        _digits = digits

    def set_digits(digits):
        precision(digits)

    def set_option(name, value):
        _named[name] = value

    def set_scale(scale):
        precision(scale)

    def get_scale():
        return _digits

    def set_rule(rule):
        precision(rule(1))

    def register(name):
        _named[name] = 2

    def upload(name):
        with open(name, "a") as file:
            file.write("once")

    @contextlib.contextmanager
    def digits_context(digits):
        precision(digits)
        yield
        precision(1)

    def be_exact():
        global _digits
        _digits = 4

    def tune(n):
        precision(n)
        return "tuned"

    class Profile:
        digits = 1

        def apply(self):
            precision(self.digits + 2)

    _profile = Profile()

    def profile():
        return _profile

    def send(name):
        upload(name)

    def roughly(digits):
        return digits_context(digits)

    def digits():
        named = _named.get("a", 1) * _named.get("b", 1)
        return _profile.digits * options.digits * TABLE["digits"] * _digits * named
"""
START = """
import os, sys
import exact
from exact import TABLE, options as chosen
N = int(os.environ["DIGITS"])

def check():
    import ensue

    @ensue.task
    def digits():
        return exact.digits()

    return ensue.run(digits(), quiet=True), exact.digits()
"""
CHECK = "print(*check())"
SETTINGS = {
    "an attribute": f"exact.options.digits = N\n{CHECK}",
    "through other names": f"alias = chosen\nalias.digits = N\nTABLE['digits'] += 1\n{CHECK}",
    "in a loop": f"for n in range(N + 1):\n    chosen.digits = n\n{CHECK}",
    "a setter": f"exact.set_digits(N)\n{CHECK}",
    "a setter of another name": f"exact.precision(digits=N)\n{CHECK}",
    "a variable that is reused": f"n = N + 1\nexact.set_digits(n)\nn = 0\n{CHECK}",
    "a branch": f"exact.set_digits(7)\nif N > 2:\n    exact.set_digits(N)\n{CHECK}",
    "a helper": f"def put(name, value=5):\n    exact.set_option(name, value)\nput('a', N)\nput('b')\n{CHECK}",
    "a running function": f"def main(n):\n    exact.set_digits(n)\n    {CHECK}\n    exact.set_digits(0)\nmain(N)",
    "a running loop": f"for n in [N]:\n    exact.set_digits(n)\n    {CHECK}\n    exact.set_digits(0)",
    "a loop that has ended": f"for n in range(N + 1):\n    exact.set_digits(n)\n{CHECK}",
    "a loop over pairs": f"for k, v in dict(a=N, b=5).items():\n    w = v + 1\n    exact.set_option(k, w)\n{CHECK}",
    "an unclear call with a getter": f"while exact.digits() < N:\n    exact.set_scale(N)\n{CHECK}",
    "a lambda": f"exact.set_rule(lambda n: sum([n * N for _ in 'ab']))\n{CHECK}",
    "a block": f"with exact.digits_context(9):\n    pass\nwith exact.digits_context(N):\n    {CHECK}",
    "a call within another": f"done = [str(exact.set_digits(N))]\n{CHECK}",
    "a library's table": f"TABLE.update(digits=N)\n{CHECK}",
    "an object that the library keeps": f"mine = exact.profile()\nmine.digits = N\n{CHECK}",
    "setattr": f"setattr(chosen, 'digits', N)\n{CHECK}",
    "a patch": f"from unittest import mock\nwith mock.patch('exact._digits', N):\n    {CHECK}",
    "a method": f"class A:\n    def put(self, n):\n        exact.set_digits(n)\nA().put(N)\n{CHECK}",
    "a decorator": f"@exact.digits_context(N)\ndef main():\n    {CHECK}\nmain()",
    "a block in a function": "def main(n):\n    with exact.digits_context(n), open(os.devnull):\n"
    f"        {CHECK}\nmain(N)",
    "a handler": f"try:\n    exact.set_digits(N)\nexcept OSError:\n    pass\n{CHECK}\nexact.set_digits(0)",
    "a block in a loop": f"for n in [N]:\n    with exact.digits_context(n):\n        {CHECK}",
    "a block of the script's own": "import contextlib\n@contextlib.contextmanager\ndef own(n):\n"
    f"    with exact.digits_context(n):\n        yield\nwith own(N):\n    {CHECK}",
    "a module's import": f"import setup\n{CHECK}",
    "a module's function": f"import helpers\nhelpers.prepare(N)\n{CHECK}",
}


@pytest.fixture
def scripts(project):
    project.env["PYTHONPATH"] = str(project.write("../site-packages/exact.py", LIBRARY).parent)
    project.write("setup.py", "import exact, os\nexact.set_digits(int(os.environ['DIGITS']))")
    project.write("helpers.py", "def prepare(n):\n    from exact import set_digits\n    set_digits(n)")
    project.env["DIGITS"] = "2"
    return project


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_holds_in_the_task_and_counts(scripts, name):
    for digits in "23":
        scripts.env["DIGITS"] = digits
        in_task, in_script = scripts.script(START + SETTINGS[name]).split()
        assert in_task == in_script != "1"


@pytest.mark.parametrize(
    "setting, named",
    [
        ("for n in range(3):\n    exact.set_digits(n)\n    break", "exact.set_digits(n)"),
        ("ns = [2]\nns = ns[:].copy()\nfor n in ns:\n    exact.set_digits(n)\nns = [5]", "exact.set_digits(n)"),
        ("for k in iter('a'):\n    exact.set_option(k, 2)\nexact.set_option('b', 3)", "exact.set_option(k, 2)"),
        ("exact.set_digits(next(iter([4])))", "exact.set_digits(next("),
        ("exact.register(next(iter('a')))\nexact.register('b')", "exact.register(next("),
        ("exact.be_exact()", "exact.be_exact()"),
        ("mine = exact.Profile()\nmine.apply()", "mine.apply()"),
        ("exact.Profile().apply()", "exact.Profile().apply()"),
        ("said = exact.tune(3)", "exact.tune(3)"),
        ("held = exact.digits_context(3)\nheld.__enter__()", "exact.digits_context(3)"),
        ("import contextlib\nheld = contextlib.ExitStack()\nheld.enter_context(exact.roughly(3))", "exact.roughly(3)"),
        ("import threading\nchosen.lock = threading.Lock()", "exact.options.lock"),
    ],
)
def test_a_setting_that_cannot_be_repeated_is_refused_by_name(scripts, setting, named):
    ending = "\ntry:\n    check()\nexcept Exception as error:\n    print(type(error).__name__, error)"
    printed = scripts.script(START + setting + ending)
    assert printed.startswith("Mistake") and named in printed


def test_a_plain_call_after_an_unclear_one_settles_it(scripts):
    assert scripts.script(f"{START}exact.set_digits(next(iter([3])))\nexact.set_digits(4)\n{CHECK}") == "4 4\n"


def test_a_setting_that_cannot_be_repeated_stops_only_the_tasks_that_use_its_library(scripts):
    printed = scripts.script("""
        import ensue, exact

        exact.set_digits(next(iter([4])))
        print(ensue.run(ensue.task(lambda: 1)()))

        @ensue.task
        def late():
            import exact
            return exact.digits()

        try:
            ensue.run(late())
        except Exception as error:
            print(error)
    """)
    assert printed.startswith("1\n") and "exact.set_digits(next(" in printed


@pytest.mark.parametrize("how", ["-c", "-"])
@pytest.mark.parametrize(
    "name",
    [
        *("an attribute", "through other names", "a setter", "a setter of another name"),
        *("an unclear call with a getter", "a block", "a block in a function", "a block in a loop"),
        *("a block of the script's own", "a handler"),
    ],
)
@pytest.mark.slow
def test_a_script_without_a_file_has_its_settings_too(scripts, name, how):
    text = START + SETTINGS[name].replace(CHECK, f"[{CHECK} for _ in 'a']")
    command = [sys.executable, "-c", text] if how == "-c" else [sys.executable, "-"]
    done = subprocess.run(command, input=text, cwd=scripts.root, env=scripts.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_task, in_script = done.stdout.split()
    assert in_task == in_script != "1"


def test_an_unknown_block_is_refused_only_while_it_is_open(scripts):
    printed = scripts.script(f"""{START}
with exact.roughly(3):
    try:
        check()
    except Exception as error:
        print(error)
{CHECK}""")
    assert "exact.roughly(3)" in printed and printed.endswith("\n1 1\n")


def at_the_prompt(project, typed, *arguments):
    command = [sys.executable, "-i", *arguments]
    return subprocess.run(command, input=typed, cwd=project.root, env=project.env, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["an attribute", "a setter", "a block", "a module's function"])
def test_settings_at_the_plain_prompt_hold(scripts, name):
    start = START.replace("\n\n    ", "\n    ")
    typed = SETTINGS[name].replace("pass\n", "pass\n\n")
    done = at_the_prompt(scripts, f"import ensue{start}\n{typed}\n\n")
    assert done.stdout == "2 2\n", done.stderr


def test_the_settings_of_a_script_hold_at_the_prompt_after_it(scripts):
    scripts.write("first.py", f"import ensue{START}exact.set_digits(3)")
    done = at_the_prompt(scripts, f"chosen.digits = 2\n{CHECK}\n", "first.py")
    assert done.stdout == "6 6\n", done.stderr


def test_a_library_that_was_used_at_the_prompt_before_ensue_is_refused(scripts):
    start = START.replace("\n\n    ", "\n    ")
    done = at_the_prompt(scripts, f"{start}\nexact.set_digits(3)\n{CHECK}\n")
    assert not done.stdout and "set in exact at this prompt" in done.stderr


def test_other_calls_into_a_library_are_not_repeated(scripts):
    assert scripts.script(f"{START}exact.send('sent')\n{CHECK}") == "1 1\n" and scripts.read("sent") == "once"


def test_a_build_file_that_is_the_script_makes_its_own_settings(scripts):
    scripts.declare("""
        import ensue, exact

        exact.set_digits(param("digits", 2))
        task(lambda: exact.digits())().options(name="digits")
        if __name__ == "__main__":
            exact.options.digits = 10
            print(ensue.run("digits", params={"digits": 3}))
    """)
    start = "import os, sys; os.execv(sys.executable, [sys.executable, 'ensuefile.py'])"
    assert scripts.script(start) == "30\n"


@pytest.mark.skipif(not find_spec("IPython"), reason="it needs IPython")
def test_the_settings_of_earlier_cells_hold(scripts):
    cells = [START, "exact.set_digits(3)", CHECK, "%pwd\nexact.set_digits(5); chosen.digits = 2;", CHECK]
    printed = scripts.script(f"""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in {cells!r}:
            shell.run_cell(cell, store_history=True).raise_error()
    """)
    assert printed == "3 3\n10 10\n"


@pytest.mark.slow
def test_ordinary_work_with_real_libraries_refuses_nothing(project):
    printed = project.script("""
        import ensue, joblib, numpy as np, pandas as pd, scipy.stats, yaml
        from sklearn.linear_model import LinearRegression
        from sklearn.model_selection import train_test_split

        table = pd.DataFrame({"x": np.arange(8.0), "y": np.arange(8.0)})
        table.info(); table.describe(); table.to_csv("table.csv"); table.set_index("x", inplace=False)
        pd.testing.assert_frame_equal(table, table)
        train, _ = train_test_split(table)
        model = LinearRegression()
        model.fit(train[["x"]], train["y"])
        joblib.dump(model, "model"); np.savez("both", a=np.ones(1)); yaml.safe_dump({}); scipy.stats.norm.pdf(0)

        @ensue.task
        def uses():
            return len([joblib, np, pd, scipy.stats, yaml, LinearRegression])

        with np.load("both.npz"), joblib.Parallel(1):
            print(ensue.run(uses(), quiet=True))
    """)
    assert printed.endswith("\n6\n")


REAL = {
    "csv": ("csv.field_size_limit(9)", "csv.field_size_limit()"),
    "duckdb": (
        "duckdb.sql(\"SET default_order = 'desc'; COPY (SELECT 1) TO 'once.csv'\"); duckdb.sql('SELECT 1')",
        "duckdb.sql('SELECT * FROM range(3) ORDER BY 1').fetchall()",
    ),
    "numpy": ("numpy.set_printoptions(precision=2)", "str(numpy.ones(1) / 3)"),
    "pandas": ("pandas.options.display.float_format = lambda x: 'x'", "pandas.Series([0.5]).to_string()"),
    "polars": ("polars.Config.set_float_precision(1)", "str(polars.Series([0.123]))"),
    "mpmath": ("mpmath.mp.dps = 40", "str(+mpmath.pi)"),
    "sklearn": ("sklearn.set_config(working_memory=7)", "sklearn.get_config()['working_memory']"),
    "warnings": ("warnings.simplefilter('error', UserWarning)", "[one[0] for one in warnings.filters[:1]]"),
    "torch": (
        "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False); torch.manual_seed(1)\n"
        "torch.use_deterministic_algorithms(True); torch.backends.cudnn.benchmark = True\n"
        "torch.set_float32_matmul_precision('medium'); torch.set_printoptions(precision=2)",
        "[str(torch.nn.Linear(2, 2)(torch.ones(2))), torch.get_default_dtype().itemsize, torch.is_grad_enabled(), "
        "torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, "
        "torch.get_float32_matmul_precision()]",
    ),
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_the_settings_of_real_libraries_hold(project, name):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")
    setting, question = REAL[name]
    ending = f"""
        @ensue.task
        def ask():
            return {question}

        print(ensue.run(ask()) == {question})
    """
    assert project.script(f"import ensue, {name}\n{setting}\n{dedent(ending)}") == "True\n"
