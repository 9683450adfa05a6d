"""The engine's use of fingerprints, from the command line."""

import pytest


def test_only_the_task_that_reaches_an_edit_reruns(project):
    project.write("helpers.py", "RATE = 2\ndef scale(x): return x * RATE\n")
    project.write("late.py", "BONUS = 1\nSPARE = 5\n")
    project.declare("""
        import helpers

        @task
        def price():
            import late
            return helpers.scale(5) + late.BONUS

        @task
        def other(): return 0

        price(), other()
    """)
    project.build()

    project.replace("helpers.py", "RATE = 2", "RATE = 3")
    build = project.build()
    assert (build.ran, build.why("price")) == (["price"], "global helpers.RATE changed")

    project.replace("late.py", "SPARE = 5", "SPARE = 6  # unused")
    assert project.build().ran == []
    project.replace("late.py", "BONUS = 1", "BONUS = 2")
    assert project.value("price") == 17
    assert project.clone("elsewhere").build().ran == []


def test_a_parameter_that_seeds_at_import_counts(project):
    project.declare("""
        import random
        random.seed(param("seed", 1))

        @task
        def draw(): return random.random()

        draw()
    """)
    assert project.value("draw") != project.value("draw", "seed=2")


def test_a_file_behind_a_memoised_call_at_import_counts(project):
    project.write("config.txt", "one")
    project.declare("""
        import functools

        @functools.cache
        def config(): return Path("config.txt").read_text()

        @task
        def use(): return config()

        print(config())
        use()
    """)
    assert project.value("use") == "one"
    project.write("config.txt", "two")
    assert project.value("use") == "two"


def test_a_generated_module_counts_as_it_is_when_the_task_runs(project):
    project.write("template.txt", "N = 1")
    project.declare("""
        made = sh("cp {source} {module}", source=Path("template.txt"), module=out("generated.py"))

        @task
        def use():
            import generated
            return generated.N

        use().options(after=made)
    """)
    for n in (1, 2, 3, 2):
        project.write("template.txt", f"N = {n}")
        assert project.value("use") == n


@pytest.mark.parametrize("first", ["pass", "steps.third()"], ids=["unused module", "used module"])
def test_what_a_library_takes_from_sys_modules_counts(project, first):
    project.write(
        "../site-packages/registry.py",
        "import sys\ndef call(module, name):\n    return getattr(sys.modules[module], name)()",
    )
    project.write("steps.py", "def chosen():\n    return 1\n\ndef other():\n    return 7\n\nthird = list\n")
    project.env["PYTHONPATH"] = str((project / "../site-packages").resolve())
    project.declare(f"""
        import registry, steps

        @task
        def use():
            {first}
            return registry.call(*"steps chosen".split())

        use()
    """)
    assert project.value("use") == 1
    project.replace("steps.py", "7", "8")
    assert project.build().rested
    project.replace("steps.py", "1", "2")
    assert project.value("use") == 2


@pytest.mark.parametrize("call", ["jobs.find('models.rate')", "in_a_worker(jobs.find, 'models.rate')"])
def test_what_a_library_finds_by_name_counts(project, call):
    project.write("jobs.py", "import pkgutil\ndef find(name):\n    return pkgutil.resolve_name(name)()")
    project.declare(f"""
        import multiprocessing
        import jobs, models

        def in_a_worker(function, name):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(function, [name])

        @task
        def use():
            return {call}

        use()
    """)
    for rate in (1, 2):
        project.write("models.py", f"def rate():\n    return {rate}")
        assert project.value("use") == rate
