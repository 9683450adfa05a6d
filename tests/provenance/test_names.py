"""The names of a sweep in which several arguments vary."""

import pytest

GRID = """
    @task
    def fit(rate, depth, data):
        return rate * depth

    def grid():
        return [fit(rate, depth, "same") for rate in (1, 2) for depth in (3, 4)]
"""
SHORT_NAMES = '[one.options(name=f"fit[{1 + n // 2},{3 + n % 2}]") for n, one in enumerate(grid())]'


def test_names_have_keys_and_may_be_written_without(project):
    project.declare(GRID + "    grid()")
    assert project.build().ran[0] == "fit[rate=1,depth=3]"
    assert project.value("fit[rate=2,depth=3]") == project.value("fit[2,3]") == 6
    assert project.value("fit[2,*]") == {"fit[rate=2,depth=3]": 6, "fit[rate=2,depth=4]": 8}
    assert project.value("fit[2,4]", "--run", "last") == 8
    assert "there is no task" in project.error("run", "fit[depth=2,rate=3]")
    script = (
        'import ensue; print(ensue.run("fit[*]")["fit[2,3]"], ensue.run("fit[*]", feed={"fit[1,3]": 0})["fit[1,4]"])'
    )
    assert project.script(script) == "6 4\n"


@pytest.mark.parametrize("declare", ["{}", "task(lambda: {})()"], ids=["planned", "added"])
def test_results_under_the_short_names_do_not_run_again(project, declare):
    project.declare(GRID + "    " + declare.format(SHORT_NAMES))
    project.build()
    project.declare(GRID + "    " + declare.format("grid()"))
    assert project.build().tasks["fit[rate=2,depth=3]"]["outcome"] == "up-to-date"
    assert project.value("fit[2,3]") == 6


def test_values_that_look_like_keys_keep_the_short_name(project):
    project.declare("""
        for flags in ("a=1,b=2", "c"):
            for n in (1, 2):
                sh("echo {flags} {n}", flags=flags, n=n)
    """)
    assert project.value("echo[a=1,b=2,1]") == "a=1,b=2 1"
    assert project.value("echo[flags=c,n=1]") == "c 1"
