"""`ensue.run` in a real Jupyter kernel."""

import contextlib
import re

from jupyter_client.manager import start_new_kernel

CELLS = [
    "import ensue\nfrom ensue import task\nSCALE = 10",
    "def helper(n):\n    return n * SCALE",
    "@task\ndef load(n):\n    print('loading')\n    return [helper(i) for i in range(n)]",
    "@task\ndef total(numbers):\n    return sum(numbers)",
    "numbers = load(4)\nanswer = total(numbers)",
]


class Cell:
    """What running one cell showed."""

    def __init__(self, client, code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=120)
        contents = [message["content"] for message in messages]
        self.printed = "".join(one.get("text", "") for one in contents)
        self.value = next((one["data"]["text/plain"] for one in contents if "data" in one), None)
        self.error = next((f"{one['ename']}: {one['evalue']}" for one in contents if "ename" in one), None)
        self.ran = re.findall(r"^executed +(\S+)", self.printed, re.M)


@contextlib.contextmanager
def notebook(project, cells):
    env = {**project.env, "IPYTHONDIR": str(project.root.with_name("ipython"))}
    kernel, client = start_new_kernel(cwd=project.root, env=env)
    try:
        assert [Cell(client, code).error for code in cells] == [None] * len(cells)
        yield lambda code: Cell(client, code)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_cells_are_cached_across_restarts_and_rerun_when_redefined(project):
    with notebook(project, CELLS) as cell:
        assert re.search(r"total\(numbers=load\).*ensue\.run", cell("answer").value)
        first = cell("ensue.run(answer)")
        assert (first.value, first.ran) == ("60", ["load", "total"])
        assert "loading" in first.printed and "\x1b" not in first.printed

        fed = cell("ensue.run(answer, feed={numbers: [1, 2]})")
        assert (fed.value, fed.ran) == ("3", ["total"])

    with notebook(project, ["unrelated = 1", "# a comment\n" + CELLS[0], *CELLS[1:]]) as cell:
        again = cell("ensue.run(answer)")
        assert (again.value, again.ran) == ("60", [])

        cell("@task\ndef total(numbers):\n    return max(numbers)")
        redefined = cell("ensue.run(total(numbers))")
        assert (redefined.value, redefined.ran) == ("30", ["total"])

        cell("def helper(n):\n    return n + SCALE")
        assert cell("ensue.run(total(numbers))").value == "13"
        assert cell("SCALE = 20\nensue.run(total(numbers))").value == "23"


def test_a_failure_is_shown_and_the_kernel_goes_on(project):
    cells = [CELLS[0], "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: float"]
    with notebook(project, [*cells, "@task\ndef invert(n):\n    return Point(1 / n)"]) as cell:
        failed = cell("ensue.run(invert(0))")
        assert failed.error.startswith("TaskFailed") and "ZeroDivisionError" in failed.error
        assert cell("ensue.run(invert(2)) == Point(0.5)").value == "True"


def test_seeds_and_settings_of_cells_hold_and_edits_still_count(project):
    project.write("config.py", "RATE, BONUS = 1, 0\n")
    first = "import random, config\nrandom.seed(1)\nconfig.RATE = 10"
    define = "import ensue\n@ensue.task\ndef draw():\n    return random.randrange(100) * config.RATE + config.BONUS"
    with notebook(project, [first, define, "%load_ext autoreload"]) as cell:
        assert cell("ensue.run(draw())").value == "170"
        assert cell("ensue.run(draw())").ran == []
        assert cell("random.seed(2)\nconfig.RATE = 100\nensue.run(draw())").value == "700"
        project.write("config.py", "RATE, BONUS = 1, 1\n")
        assert cell("ensue.run(draw())").value == "701"
        cell("%autoreload 2 --full")
        project.write("config.py", "RATE, BONUS = 2, 2\n")
        assert cell("ensue.run(draw()), draw.__wrapped__()").value == "(16, 16)"
