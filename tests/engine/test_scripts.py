"""What a script sets up before `ensue.run` holds in its tasks, and counts for them."""

from importlib.util import find_spec

import pytest

CONFIG = """
    RATE = 1
    TABLE = {"depth": 1}
    _level, _link = 1, None
    LOCK = None

    class Options:
        width = 1

    def set_level(level):
        global _level, _link
        _level, _link = level, open(__file__)

    def depth(table=TABLE):
        return table["depth"]
"""
SHOW = """
@ensue.task
def show():
    return [config.RATE, config.depth(), config._level, config.Options.width, before.RATE, after.RATE]

print(ensue.run(show()))
"""


@pytest.mark.parametrize("first", ["import ensue", "from ensue import task"])
def test_settings_hold_and_count_whenever_ensue_was_first_used(project, first):
    project.write("config.py", CONFIG)
    for name in ("before", "after"):
        project.write(f"{name}.py", "from config import RATE\n")
    for n in (2, 3):
        setup = f"config.RATE = config.TABLE['depth'] = config.Options.width = {n}\nconfig.set_level({n})\n"
        text = f"import config, before, ensue\n{first}\n{setup}ensue.task\nimport after\n{SHOW}"
        assert project.script(text) == f"{[n, n, n, n, 1, n]}\n"


def test_what_the_script_did_not_set_follows_the_files(project):
    project.write("size", "1")
    project.write("config.py", "SIZES, RATE, OTHER = [open('size').read()], 1, 1\n")
    said = project.script("""
        import importlib, pathlib, config
        from ensue import run, task

        @task
        def show():
            return [config.SIZES, config.RATE, config.OTHER]

        config.OTHER = 5
        print(run(show()))
        pathlib.Path("size").write_text("2")
        pathlib.Path("config.py").write_text("SIZES, RATE, OTHER = [open('size').read()], 20, 20\\n")
        print(run(show()))
        importlib.reload(config)
        print(run(show()))
    """)
    assert said.splitlines() == ["[['1'], 1, 5]", "[['2'], 20, 5]", "[['2'], 20, 20]"]


def test_a_plug_in_that_the_script_imports_is_there_once(project):
    project.write("registry.py", "NAMES = []\n")
    project.write("plugin.py", "import registry\nregistry.NAMES.append('a')\n")
    text = "from ensue import run, task\nimport registry\nimport plugin\nprint(run(task(lambda: registry.NAMES)()))"
    assert project.script(text) == "['a']\n"


def test_a_setting_that_cannot_be_sent_fails_the_task_that_uses_it(project):
    project.write("config.py", CONFIG)
    said = project.script("""
        import threading, config
        from ensue import TaskFailed, run, task

        config.LOCK = threading.Lock()
        print(run(task(lambda: config.RATE)()))
        try:
            run(task(lambda: config.LOCK and config.LOCK.locked())())
        except TaskFailed as failure:
            print(failure)
    """)
    assert said.startswith("1\n") and "config.LOCK cannot be pickled" in said


def test_parameters_outrank_what_the_script_imported_and_keep_their_values(project):
    project.write("config.py", "RATE, NAMES, WIDTH = 0, [], 0\n")
    project.write("a", "")
    project.declare("""
        import enum, random, config, ensue
        config.RATE = param("rate", 1)
        config.NAMES.append("a")
        random.seed(param("seed", 1))

        class Mode(enum.Enum):
            FAST = 1

        @task
        def show(*values):
            return repr([config.RATE, config.NAMES, config.WIDTH, random.randrange(100), *values])

        show(param("any", None), param("path", Path("config.py")), param("model", {"lr": 1.0}))

        if __name__ == "__main__":
            config.WIDTH = 4
            seed = 2
            print(ensue.run("show", params={"rate": 2, "seed": seed, "any": "3", "model.lr": (1,)}))
    """)
    as_script = project.script("import os, sys\nos.execl(sys.executable, sys.executable, 'ensuefile.py')")
    assert as_script == "[2, ['a'], 4, 7, '3', PosixPath('config.py'), {'lr': (1,)}]\n"
    said = project.script("""
        import config, ensuefile, ensue
        config.WIDTH = 5
        print(ensue.run("show", params={"rate": 0.5, "seed": 2, "any": ensuefile.Mode.FAST, "path": "a"}))
    """)
    assert said == "[0.5, ['a'], 5, 7, <Mode.FAST: 1>, PosixPath('a'), {'lr': 1.0}]\n"


@pytest.mark.parametrize("first", ["import ensue", "from ensue import task"])
@pytest.mark.slow
def test_seeds_hold_and_count_only_for_tasks_that_draw(project, first):
    text = f"""
        import random, time
        from random import seed, uniform
        import numpy as np
        {first}
        import ensue
        SEED = None
        seed(SEED), np.random.seed(SEED)

        @ensue.task
        def draw():
            return [uniform(0, 1), np.random.rand()]

        @ensue.task
        def stamp():
            return time.time()

        print(ensue.run(draw()) == draw.__wrapped__(), ensue.run(stamp()))
    """
    said = [project.script(text.replace("None", seed)).split() for seed in ("None", "1", "2")]
    assert [same for same, _ in said][1:] == ["True", "True"] and len({stamp for _, stamp in said}) == 1


def test_without_a_seed_a_task_that_draws_is_not_rerun(project):
    text = """
        import random, numpy, ensue
        from random import uniform
        random.random(), numpy.random.rand(9000)

        @ensue.task
        def draw():
            random.seed(), numpy.random.seed()
            return [uniform(0, 1), numpy.random.rand()]

        print(ensue.run(draw()))
    """
    assert project.script(text) == project.script(text)


def test_a_scripts_functions_and_classes_reach_workers_and_pickles(project):
    project.write("config.py", CONFIG)
    text = """
        import multiprocessing, pickle, config
        from ensue import out, run, task

        class Model:
            def predict(self, x):
                return x * config.RATE + 100

        @task
        def save(to):
            to.write_bytes(pickle.dumps(Model()))

        @task
        def use(file):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(pickle.loads(file.read_bytes()).predict, [2])

        config.RATE = 3
        print(run(use(save(out("build/model")))))
    """
    assert project.script(text) == "[106]\n"
    assert project.script(text.replace("100", "200")) == "[206]\n"


@pytest.mark.slow
def test_the_options_of_libraries_hold_in_a_task(project):
    for name in ("jax", "matplotlib", "sklearn"):
        if not find_spec(name):
            pytest.skip(f"{name} is not installed")
    printed = project.script("""
        import ensue, jax, matplotlib, numpy, pandas, sklearn

        numpy.seterr(divide="raise")
        pandas.set_option("compute.use_numexpr", False)
        sklearn.set_config(transform_output="pandas")
        matplotlib.rc("font", size=7)
        jax.config.update("jax_enable_x64", True)

        @ensue.task
        def options():
            found = [numpy.geterr()["divide"], pandas.get_option("compute.use_numexpr"), jax.config.jax_enable_x64]
            return [*found, sklearn.get_config()["transform_output"], matplotlib.rcParams["font.size"]]

        print(*ensue.run(options()))
    """)
    assert printed == "raise False True pandas 7.0\n"


def test_a_librarys_option_counts_unless_it_only_hides_warnings(project):
    text = """
        import decimal, time, ensue, numpy
        SETTING

        @ensue.task
        def third():
            return str(decimal.Decimal(1) / 3), time.time()

        print(*ensue.run(third()))
    """
    settings = ("", "import warnings; warnings.simplefilter('ignore')", "decimal.getcontext().prec = 3")
    plain, shown, changed = (project.script(text.replace("SETTING", one)) for one in settings)
    assert plain == shown and changed.startswith("0.333 ")
