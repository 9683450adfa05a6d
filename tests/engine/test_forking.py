"""A function runs in a fork of the process that imported the build file, and must not be able to tell."""

import gzip
import importlib.util

import pytest

POOLS = {
    "fork": "multiprocessing.get_context('fork').Pool(1).map(work, [2])",
    "spawn": "multiprocessing.get_context('spawn').Pool(1).map(work, [2])",
    "forkserver": "multiprocessing.get_context('forkserver').Pool(1).map(work, [2])",
    "loky": "joblib.Parallel(n_jobs=2)([joblib.delayed(work)(2)])",
}


@pytest.mark.parametrize("pool", POOLS)
def test_workers_see_parameters_and_their_lookups_count(project, pool):
    project.write("inner/a.txt", "")
    project.declare(f"""
        import multiprocessing{", joblib" if pool == "loky" else ""}
        RATE, TITLE, FOUND = param("rate", 1), param("title", ""), glob("inner/*.txt")

        def work(x):
            return [x * RATE, len(FOUND), os.environ.get("FLAVOUR")]  # a remark

        @task(cwd="inner")
        def scaled(_):
            return {POOLS[pool]}[0]

        scaled(sh("touch {{o}}", o=out("inner/made.txt")))
    """)
    assert project.value("scaled", "rate=10") == [20, 1, None]
    project.replace("ensuefile.py", "a remark", "another")
    assert project.build("rate=10", "title=new").ran == []
    assert project.build("rate=10", FLAVOUR="mint").ran == ["scaled"]


def test_another_programs_workers_are_left_alone(project):
    project.write("pool.py", "import multiprocessing as m\ndef rate(_): import ensuefile; return ensuefile.RATE\n")
    project.declare("""
        import subprocess, sys
        RATE = param("rate", 1)

        @task
        def outer():
            text = "import pool; print(pool.m.get_context('spawn').Pool(1).map(pool.rate, [0]))"
            return subprocess.check_output([sys.executable, "-c", text], text=True)

        outer()
    """)
    assert project.value("outer", "rate=5") == "[1]\n"


THREADS = {
    "concurrent": (
        "from concurrent.futures import ThreadPoolExecutor\nHELD = ThreadPoolExecutor(1); HELD.submit(int).result()",
        "HELD.submit(sum, [1, 2]).result()",
    ),
    "polars": (
        "import polars as pl\nHELD = pl.read_csv(b'a,b\\n1,x\\n2,y').sort('b')",
        "HELD.group_by('b').sum().sort('b')['a'].sum()",
    ),
    "sklearn": (
        "from sklearn.cluster import KMeans\nROWS = [[n] for n in range(2000)]; KMeans(2).fit(ROWS)",
        "len(KMeans(3).fit(ROWS).cluster_centers_)",
    ),
    "torch": ("import torch\ntorch.ones(10**6).sum()", "int(torch.ones(3 * 10**6).sum()) // 10**6"),
}


@pytest.mark.parametrize("library", THREADS)
def test_threads_that_the_build_file_leaves_do_not_hang_a_task(project, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    setup, use = THREADS[library]
    project.declare(f"""{setup}
@task(timeout=100)
def inner(): return {use}
@task
def outer(): return inner()
outer()
""")
    assert project.value("outer") == 3


def test_the_usual_libraries_are_imported_once_for_all_tasks(project):
    project.declare("""
        import matplotlib.pyplot, numpy, pandas, polars, sklearn.ensemble
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as pool:
            pool.submit(numpy.dot, numpy.ones((500, 500)), numpy.ones((500, 500)))
        os.environ["IMPORTED_BY"] = str(os.getpid())

        @task
        def is_fork():
            return os.environ["IMPORTED_BY"] != str(os.getpid())

        is_fork()
    """)
    assert project.value("is_fork") is True


def test_loaded_libraries_obey_a_tasks_thread_count(project):
    project.declare("""
        import numpy, threadpoolctl

        @task
        def threads(n):
            numpy.ones((300, 300)) @ numpy.ones((300, 300))
            return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

        for n in "13":
            threads(n).options(env={"OMP_NUM_THREADS": n, "OPENBLAS_NUM_THREADS": n})
    """)
    assert project.value("threads*") == {"threads[1]": [1], "threads[3]": [3]}


def test_buffers_reach_their_files_once(project):
    project.declare("""
        import ctypes, gzip
        LOG, HELD, libc = open(os.environ["LOG"], "a"), [], ctypes.CDLL(None)
        LOG.write("import\\n")

        @task
        def packed(to):
            HELD.append(gzip.open(to, "wt"))
            HELD[0].write("zipped")

        @task
        def logged():
            LOG.write("task\\n")
            return ctypes.CDLL(None).printf(b"from C")

        packed(out("build/a.gz")), logged()
    """)
    log = project.root.with_name("log")
    project.build(LOG=str(log))
    assert gzip.decompress((project / "build/a.gz").read_bytes()) == b"zipped"
    assert log.read_text() == "import\ntask\n"
    assert "from C" in project.ensue("log", "logged", LOG=str(log)).stdout


def test_no_task_cleans_up_what_the_import_made_for_all(project):
    project.declare("""
        import atexit, shutil, tempfile
        if param("by_hand", False):
            atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
        else:
            folder = (kept := tempfile.TemporaryDirectory()).name

        @task
        def look(n):
            return os.path.isdir(folder)

        look(1), look(2)
    """)
    for by_hand in ("no", "yes"):
        assert project.value("look*", "-j1", f"by_hand={by_hand}") == {"look[1]": True, "look[2]": True}


def test_generators_without_a_seed_differ_in_each_task_and_rerun_nothing(project):
    project.declare("""
        import random
        import numpy as np
        FREE = [np.random.default_rng(), np.random.RandomState(), random.Random(), np.random, random]
        FREE += np.random.default_rng().spawn(1)
        FIXED = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
        LATER = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        LATER[0].bit_generator.state = FIXED[0].bit_generator.state
        LATER[1].set_state(FIXED[1].get_state())
        LATER[2].seed(1)
        for one in FREE + FIXED + LATER:
            one.random()  # a remark

        @task
        def draw(n):
            return [[one.random() for one in group] for group in (FREE, FIXED)]

        @task(default=False)
        def restored():
            return [one.random() for one in LATER]

        draw(1), draw(2), restored()
    """)
    (free, fixed), (other_free, other_fixed) = project.value("draw*", "-j1").values()
    assert len({*free, *other_free}) == 12
    assert fixed == other_fixed == project.value("restored")
    project.replace("ensuefile.py", "a remark", "another")
    assert project.build().ran == []


def test_a_librarys_draws_after_a_seed_count_for_the_tasks_that_draw(project):
    project.write("rows", "3")
    project.declare("""
        import numpy as np, pandas as pd
        np.random.seed(0)
        SAMPLE = pd.Series(range(int(Path("rows").read_text()))).sample(2)

        @task
        def draw(): return np.random.rand()

        @task
        def other(): return 0

        draw(), other()
    """)
    project.build()
    project.write("rows", "30")
    assert project.build().ran == ["draw"]


def test_looking_up_a_version_counts_that_package_alone(project):
    site = project.root.with_name("site-packages")

    def install(name, version):
        project.write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")

    install("Fancy.Bars", "1.0")
    project.env["PYTHONPATH"] = str(site)
    project.declare("""
        from importlib import metadata
        metadata.version("fancy-bars")

        @task
        def version(name):
            return [one.version for one in metadata.distributions(name=name)]

        version("fancy-bars"), version("later")
    """)
    assert project.value("version*") == {"version[fancy-bars]": ["1.0"], "version[later]": []}
    install("fancy", "1.0")
    assert project.build().ran == []
    install("later", "2.0")
    assert project.build().ran == ["version[later]"]
    (site / "Fancy.Bars-1.0.dist-info").rename(project.root.with_name("removed"))
    install("fancy_bars", "1.1")
    assert project.value("version[fancy-bars]") == ["1.1"]


@pytest.mark.parametrize("way", ["scale", "Scaler()", "make()"])
def test_a_cache_that_planning_warmed_hides_no_file_from_code_in_an_argument(project, way):
    project.declare(f"""
        import functools

        @functools.cache
        def factor(): return int(Path("factor").read_text())

        def scale(): return factor()

        class Scaler:
            def __call__(self): return factor()

        @task
        def make(): return Scaler()

        @task
        def apply(function): return function()

        factor()
        apply({way})
    """)
    for factor in (2, 7):
        project.write("factor", str(factor))
        assert project.value("apply") == factor


@pytest.mark.parametrize("lookup", ["importlib.import_module(module)", "__import__(module)"])
def test_code_that_a_library_finds_by_name_counts(project, lookup):
    library = f"import importlib\ndef find(module, name): return getattr({lookup}, name)\n"
    project.env["PYTHONPATH"] = str(project.write("../site-packages/finder.py", library).parent)
    project.write("steps.py", "def one(): return 1\n")
    project.write("chosen", "steps one")
    project.declare("""
        import finder, steps

        @task
        def apply(): return finder.find(*Path("chosen").read_text().split())()

        apply()
    """)
    assert project.value("apply") == 1
    project.replace("steps.py", "1", "2")
    assert project.value("apply") == 2


def test_a_function_that_was_traced_at_import_is_traced_again(project):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("jax is not installed")
    project.declare("""
        import jax

        @jax.jit
        def scaled(x): return x * float(Path("factor").read_text())

        @task
        def apply(): return float(scaled(1.0))

        jax.eval_shape(scaled, 1.0), apply()
    """)
    for factor in (2, 7):
        project.write("factor", str(factor))
        assert project.value("apply") == factor


def test_pytorch_follows_seeds_and_thread_counts(project):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    project.declare("""
        import torch

        @task(env={"OMP_NUM_THREADS": "1"})
        def draw(n): return [torch.rand(1).item(), torch.get_num_threads()]

        draw(1), draw(2)
    """)
    one, other = project.value("draw*").values()
    assert one[0] != other[0] and one[1] == 1
    seeded = "import ensue, torch\ntorch.manual_seed(1)\nprint(ensue.run('draw[1]')[0] == torch.rand(1).item())"
    assert project.script(seeded) == "True\n"


def test_a_process_that_the_build_file_leaves_can_still_open_files(project):
    project.write("note.txt", "hello")
    project.declare("""
        import subprocess
        HELPER = subprocess.Popen("read name; cat $name", shell=True, stdin=-1, stdout=-1, text=True, bufsize=1)
        with open(os.environ["IMPORTS"], "a") as imports:
            imports.write("x")

        @task(always=True)
        def asked():
            HELPER.stdin.write("note.txt\\n")
            return HELPER.stdout.read(5)

        asked()
    """)
    imports = project.root.with_name("imports")
    assert project.value("asked", IMPORTS=str(imports)) == "hello"
    imports.write_text("")
    assert project.value("asked", IMPORTS=str(imports)) == "hello"
    assert imports.read_text() == "x"


def test_the_projects_fork_handlers_can_open_files_and_those_count(project):
    project.write("note.txt", "one")
    project.declare("""
        SEEN = {}
        os.register_at_fork(
            before=lambda: SEEN.update(before=os.path.exists("ensuefile.py")),
            after_in_child=lambda: os.path.exists("note.txt") and SEEN.update(child=open("note.txt").read()),
        )

        @task
        def seen():
            return SEEN

        seen()
    """)
    assert project.value("seen") == {"before": True, "child": "one"}
    project.write("note.txt", "two")
    assert project.value("seen") == {"before": True, "child": "two"}


def test_a_lock_that_a_function_leaves_is_free_for_the_next(project):
    project.declare("""
        import fcntl
        HELD = []

        @task
        def lock(before):
            HELD.append(bytearray(b"x") * (200 << 20))  # Its process takes long to end.
            fcntl.flock(os.open("ensuefile.py", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return before + 1

        lock(lock(lock(0))).options(name="last")
    """)
    assert project.value("last") == 3


def test_a_command_may_come_before_the_function_that_was_forked_ahead(project):
    project.declare("""
        import sys

        @task
        def shout(text):
            print("to the log", file=sys.stderr)
            return text.upper()

        shout(sh("echo quiet", always=False).options(name="first")).options(name="second")
    """)
    assert project.value("second", "-j1").strip() == "QUIET"
    assert "to the log" in project.ensue("log", "second").stdout


def test_a_large_library_keeps_one_generator_and_drops_another(project):
    project.write("../site/part.py", "")
    project.write(
        "../site/large.py",
        """
        import numpy
        numpy.random.default_rng()
        KEPT, MANY = numpy.random.default_rng(), [[] for _ in range(50_000)]
        import part
        """,
    )
    project.declare("""
        import large

        @task
        def draw(n):
            return large.KEPT.random()

        draw(1), draw(2)
    """)
    assert len(set(project.value("draw*", PYTHONPATH=str(project.root.parent / "site")).values())) == 2
