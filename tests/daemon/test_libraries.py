"""With its libraries kept across edits, a project gets the values, keys and observations of a cold start."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from scratch import eventually

from ensue.paths import HISTORY
from ensue.plan.stored import PLANS, Plan
from ensue.project.history import History

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the daemon needs Linux")

LIBRARY = """
    import os, sys, warnings
    LOADED_BY = os.getpid()
    SEEN = [1, os.environ.get("MODE"), os.path.exists("lib.cfg") and open("lib.cfg").read()]
"""
LOOK = """
@task
def look():
    print("loaded by", lib.LOADED_BY)
    return [lib.SEEN, EDIT]
look()
"""


def on_record(project):
    """Return all that the last run concluded: each task's key, value and observations, and those of the plan."""
    history = History(str(project / HISTORY))
    found = {"plan": Plan.read(str(max((project / PLANS).iterdir(), key=os.path.getmtime))).basis.observed}
    for name in history.recorded:
        record = history.record(name)
        sets = [history.find_set(digest) for digest in record.entry.sets]
        found[name] = record.key, record.entry.value.digest, record.entry.observed, sets
    return found


class Edits:
    """A project with a daemon, and a library beside it."""

    def __init__(self, project):
        self.project, self.count, self.loaded_by = project, 0, None
        project.env |= {"PYTHONPATH": str(project.root.parent / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
        project.write("../site/lib.py", LIBRARY)
        project.declare("")
        project.ensue("daemon", "start")

    def edit(self, top, look=LOOK, **variables):
        """Change the function, and compare with a cold start. Returns what it saw, and whether the library stayed."""
        self.count += 1
        self.project.declare(dedent(top) + look.replace("EDIT", str(self.count)))
        cold = self.project.clone("cold", share_cache=False)
        warm_run, cold_run = (one.ensue("get", "look", **variables) for one in (self.project, cold))
        assert warm_run.stdout == cold_run.stdout
        assert on_record(self.project) == on_record(cold)
        shutil.rmtree(cold.root)
        self.printed = warm_run.stderr
        before, self.loaded_by = self.loaded_by, int(re.search(r"loaded by (\d+)", warm_run.stderr)[1])
        return json.loads(warm_run.stdout)[0], before == self.loaded_by

    def twice(self, top, **options):
        self.edit(top, **options)
        return self.edit(top, **options)


@pytest.fixture
def edits(project):
    yield Edits(project)
    project.ensue("daemon", "stop")


def test_without_tracing_nothing_is_kept(edits):
    assert edits.twice("import lib", ENSUE_TRACE="0") == ([1, None, False], False)


def test_a_library_stays_until_what_it_saw_changes(edits):
    project = edits.project
    assert edits.twice("import lib") == ([1, None, False], True)
    assert "libraries are loaded" in project.ensue("daemon", "status").stdout
    assert edits.edit("import lib", MODE="caller's") == ([1, "caller's", False], False)
    project.write("lib.cfg", "set")
    assert edits.edit("import lib") == ([1, None, "set"], False)
    project.replace("../site/lib.py", "[1,", "[2,")  # An upgrade.
    assert edits.edit("import lib") == ([2, None, "set"], False)
    assert edits.edit("import lib") == ([2, None, "set"], True)


def test_a_project_file_comes_to_shadow_a_library_or_a_part_of_one(edits):
    project = edits.project
    project.write("../site/lib.py", "import os\nfrom part import SEEN\nLOADED_BY = os.getpid()")
    project.write("../site/part.py", "SEEN = 'library'")
    assert edits.twice("import lib") == ("library", True)
    project.write("part.py", "SEEN = 'part'")
    assert edits.edit("import lib") == ("part", False)
    project.write("part.py", "SEEN = 'edited'")
    assert edits.edit("import lib") == ("edited", False)
    project.write("lib.py", "import os\nSEEN = 'whole'\nLOADED_BY = len(SEEN)")
    assert edits.edit("import lib") == ("whole", False)


def test_an_editable_library_is_the_projects_code(edits):
    project, site = edits.project, edits.project.root.parent / "site-packages"
    origin = {"url": (site.parent / "site").as_uri(), "dir_info": {"editable": True}}
    project.write(site / "lib-1.dist-info/direct_url.json", json.dumps(origin))
    project.write(site / "heavy.py", "import os\nLOADED_BY = os.getpid()")
    project.ensue("daemon", "stop")
    project.env["PYTHONPATH"] += f":{site}"
    project.ensue("daemon", "start")
    look = LOOK.replace("lib.LOADED_BY", "lib.heavy.LOADED_BY")
    for version in (1, 2):
        project.write("../site/lib.py", f"import heavy\nSEEN = {version}")
        assert edits.edit("import lib", look) == (version, version == 2)


def test_a_setting_before_an_import_is_made_once_and_in_order(edits):
    edits.project.write("../site/other.py", "import os\nos.environ['MODE'] += ' other'")
    top = "os.environ['MODE'] = 'a'\nimport other\nimport lib\nlib.SEEN.append(os.environ['MODE'])"
    assert edits.twice(top) == ([1, "a other", False, "a other"], True)
    assert edits.edit(top.replace("'a'", "'b'")) == ([1, "b other", False, "b other"], False)
    assert edits.edit("import lib\nos.environ['MODE'] = 'late'")[0] == [1, None, False]


def test_imports_are_followed_through_the_projects_modules(edits):
    edits.project.write("steps/__init__.py", "from . import config")
    edits.project.write("steps/config.py", "from os import environ\nenviron.setdefault('MODE', 'default')")
    for number in range(2):
        edits.project.write("steps/a.py", f"N = {number}\ndef f(x: int = N):\n    return x + {number}")
        assert edits.edit("from steps.a import f\nimport lib") == ([1, "default", False], number == 1)


@pytest.mark.parametrize(
    ("top", "seen"),
    [
        ("os.environ['MODE'] = open('mode').read()\nimport lib", [1, "x", False]),
        ("def prepare():\n    os.environ['MODE'] = 'x'\nprepare()\nimport lib", [1, "x", False]),
        ("import sys\nsys.path.insert(0, '../vendor')\nimport lib", "vendor"),
        ("import sys\nearly = 'lib' in sys.modules\nimport lib\nassert not early", [1, None, False]),
    ],
)
def test_what_follows_the_projects_own_code_is_imported_anew(edits, top, seen):
    edits.project.write("mode", "x")
    edits.project.write("../vendor/lib.py", "import os\nSEEN, LOADED_BY = 'vendor', os.getpid()")
    assert edits.twice(top) == (seen, False)


@pytest.mark.parametrize(
    "habit",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "FILE = open(__file__)",
        "import socket; ENDS = socket.socketpair()",
        "import tempfile; tempfile.mkdtemp()",
        "import random; random.seed(1)",
    ],
)
def test_a_library_that_a_fork_would_change_is_not_kept(edits, habit):
    edits.project.write("../site/lib.py", dedent(LIBRARY) + habit)
    assert edits.twice("import lib") == ([1, None, False], False)


def test_a_name_that_a_later_library_patches_is_the_original(edits):
    edits.project.write("../site/patch.py", "import lib\nlib.SEEN = 'patched'")
    top, look = "import lib\nfrom lib import SEEN\nimport patch", LOOK.replace("lib.SEEN", "[SEEN, lib.SEEN]")
    assert edits.twice(top, look=look) == ([[1, None, False], "patched"], False)


def test_a_library_that_refuses_to_work_in_a_fork(edits):
    edits.project.write("../site/lib.py", dedent(LIBRARY) + "def start():\n    assert os.getpid() == LOADED_BY")
    assert edits.twice("import lib\nlib.start()") == ([1, None, False], False)


def test_what_a_library_prints_or_raises_is_shown_each_time(edits):
    project = edits.project
    project.write("../site/lib.py", dedent(LIBRARY) + "print('hello from lib')")
    assert edits.twice("import lib")[1] and edits.printed.count("hello from lib") == 1
    project.declare("import lib\n1 / 0")
    assert "ZeroDivisionError" in project.error("run")
    project.declare("import lib\ndef")
    assert "SyntaxError" in project.error("run")
    assert edits.edit("import lib")[1]
    project.write("../site/lib.py", "raise ValueError('broken')")
    assert re.search(r"ensuefile.py.*line 4.*broken", project.error("run"), re.S)


def test_a_killed_library_host_is_replaced(edits):
    edits.edit("import lib")
    os.kill(edits.loaded_by, signal.SIGKILL)
    assert [edits.edit("import lib")[1] for _ in range(2)] == [False, True]
    edits.project.ensue("daemon", "stop")
    eventually(lambda: not os.path.exists(f"/proc/{edits.loaded_by}/fd/0"))


def test_generators_are_seeded_as_from_cold(edits):
    pytest.importorskip("numpy")
    edits.project.write("../site/lib.py", dedent(LIBRARY) + "import numpy.random\nOWN = numpy.random.default_rng()")
    top = "import lib, random, numpy as np\nprint('drew', np.random.rand(), random.random(), lib.OWN.random())"
    draws = []
    for _ in range(2):
        is_kept = edits.edit(top)[1]
        draws += re.search(r"drew (.*)", edits.printed)[1].split()
    assert is_kept and len(set(draws)) == 6
    look = LOOK.replace("lib.SEEN", "np.random.rand()")
    assert edits.edit(top + "\nnp.random.seed(0)", look) == (pytest.approx(0.5488135), True)


def test_a_back_end_of_matplotlib(edits):
    pytest.importorskip("matplotlib")
    top = "import matplotlib\nmatplotlib.use('svg')\nimport lib"
    edits.project.write("../site/lib.py", dedent(LIBRARY) + "import matplotlib\nSEEN = matplotlib.get_backend()")
    assert edits.twice(top) == ("svg", True)
    assert edits.edit(top.replace("svg", "pdf")) == ("pdf", False)


def children_of(parent):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


def test_a_killed_standby_is_replaced(edits):
    edits.edit("import lib")
    forks = [fork for launcher in children_of(edits.loaded_by) for fork in children_of(launcher)]
    assert forks
    for fork in forks:
        os.kill(fork, signal.SIGKILL)
    assert [edits.edit("import lib")[1] for _ in range(2)] == [True, True]


def test_libraries_are_kept_for_a_build_file_that_leaves_a_process(edits):
    top = "import lib, subprocess\nHELPER = subprocess.Popen(['cat'], stdin=subprocess.PIPE)"
    edits.edit(top)
    assert edits.edit(top)[1]


def test_a_library_that_sets_itself_up_on_its_first_import_is_kept_from_the_second(edits):
    done = edits.project.root.parent / "cache-home/matplotlib/fonts"  # What lies there does not count.
    done.parent.mkdir(parents=True)
    edits.project.env["XDG_CACHE_HOME"] = str(done.parent.parent)
    setup = f"if not os.path.exists({str(done)!r}): FILE = open({str(done)!r}, 'w')"
    edits.project.write("../site/lib.py", dedent(LIBRARY) + setup)
    assert [edits.edit("import lib")[1] for _ in range(3)] == [False, False, True]


def test_a_module_of_the_projects_takes_the_place_of_a_kept_library(edits):
    top = """
        import lib, importlib.util as util, sys
        spec = util.spec_from_file_location("lib", "stub.py")
        sys.modules["lib"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["lib"])
    """
    edits.project.write("stub.py", "import os\nos.umask(0o027)")
    assert edits.twice(top) == ([1, None, False], True)
