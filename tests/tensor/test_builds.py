"""Tensor programs through the real command. Each run that has work imports JAX, so these tell several things each."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

REPOSITORY = Path(__file__).parents[2]
TWO_DEVICES = "--xla_force_host_platform_device_count=2"
W, X, Y = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(3, 2), (4, 3), (4, 2)])

CHAIN = """
    import jax
    import jax.numpy as jnp
    from ensue import tensor

    def squash(a):
        return jnp.tanh(a)

    @tensor.op
    def predict(w, x):
        return squash(x @ w)

    @tensor.op
    def error(guess, y):
        return (guess - y) ** 2

    w, x, y = (tensor.load(f"data/{name}.npy") for name in "wxy")
    guess = predict(w, x)
    tensor.save(error(guess, y), out("build/error.npy"))
"""


@pytest.fixture
def project(project):
    (project / "data").mkdir()
    for name, array in zip("wxy", (W, X, Y), strict=True):
        np.save(project / f"data/{name}.npy", array)
    return project


@pytest.mark.slow
def test_a_cluster_runs_only_when_its_computation_or_data_changes(project):
    project.declare(CHAIN)
    assert project.build().ran == ["error", "predict", "save"]
    explanation = project.ensue("why", "predict").stdout
    assert "cluster of predict -> float32 (4, 2)" in explanation and "now: up-to-date" in explanation
    assert project.ensue("graph").stdout.count('["') == 1 and "data/y.npy: float32 (4, 2)" in explanation

    project.replace("ensuefile.py", "return jnp.tanh(a)", "renamed = a  # the same\n    return jnp.tanh(renamed)")
    assert project.build().rested
    assert " jax" not in project.ensue("run", PYTHONPROFILEIMPORTTIME="1").stderr

    project.replace("ensuefile.py", "jnp.tanh", "jnp.sin")
    build = project.build()
    assert build.ran == ["error", "predict", "save"] and "squash" in build.why("error")
    np.save(project / "data/y.npy", -Y)
    assert "data/y.npy" in project.build().why("save")
    assert_allclose(np.load(project / "build/error.npy"), (np.sin(X @ W) + Y) ** 2, atol=1e-5)
    assert_allclose(project.value("predict"), np.sin(X @ W), atol=1e-5)

    np.save(project / "data/y.npy", np.zeros((5, 7), "float32"))
    assert re.search(r"ensuefile.py:\d+: the op 'error' \(ensuefile.py:\d+\).*\(4, 2\).*\(5, 7\)", project.error("run"))


def test_a_cached_executable_that_calls_lapack_runs_in_a_new_process(project):
    project.declare("""
        import jax.numpy as jnp
        import numpy as np
        from ensue import tensor

        tensor.op(jnp.linalg.inv)(np.float32([[param("k", 2)]]))
    """)
    assert [project.value("inv", f"k={k}") for k in (2, 4)] == [[[0.5]], [[0.25]]]


def test_python_that_a_program_calls_back_counts(project):
    project.declare("""
        import jax
        import numpy as np
        from ensue import tensor

        def shift(a):
            return np.asarray(a) + 1

        @tensor.op
        def shifted(a):
            return jax.pure_callback(shift, a, a)

        shifted(np.int32([1]))
    """)
    assert project.value("shifted") == [2]
    project.replace("ensuefile.py", "+ 1", "+ 2")
    assert project.value("shifted") == [3]


def test_shards_on_two_devices_and_counts_that_do_not_fit(project):
    project.declare(f"""{CHAIN}
    guess.options(shard=0)
    w.options(shard="replicate")
    tensor.save(tensor.grad(guess, wrt=w), out("build/dw.npy"))
    error(x, 1).options(name="uneven", shard=1)
    error(x, 2).options(name="too-many", shard=(4, 1))
    """)
    build = project.build("-k", XLA_FLAGS=TWO_DEVICES, status=1)
    assert "cannot split axis 1 of shape (4, 3) evenly over 2 devices" in build.stderr
    assert "needs 4 devices, but this machine has 2" in build.stderr
    assert_allclose(np.load(project / "build/error.npy"), (np.tanh(X @ W) - Y) ** 2, atol=1e-5)
    assert_allclose(np.load(project / "build/dw.npy"), X.T @ (1 - np.tanh(X @ W) ** 2), atol=1e-5)
    assert "uneven" in project.build("uneven").ran


@pytest.mark.slow
def test_a_loop_of_tasks_that_return_ops(project):
    project.declare("""
        import jax.numpy as jnp
        from ensue import tensor

        START = jnp.ones(2)  # starts JAX's threads in the process that plans

        @tensor.op
        def halve(a):
            return a * START / 2

        @task
        def shrink(a):
            return shrink(halve(halve(a))) if a.max() > 0.1 else a

        shrink(START).options(name="smallest")
    """)
    assert project.value("smallest") == [0.0625, 0.0625]
    assert project.build().rested


@pytest.mark.slow
def test_a_script_feeds_values_and_changes_settings(project):
    printed = project.script("""
        import jax
        import numpy as np
        import ensue
        from ensue import tensor

        @tensor.op
        def noisy(a):
            return a + jax.random.normal(jax.random.key(0), a.shape)

        @tensor.op
        def total(a):
            return a.sum()

        x = tensor.load("data/x.npy")
        middle = noisy(x)
        for partitionable in True, False:
            jax.config.update("jax_threefry_partitionable", partitionable)
            print(np.allclose(ensue.run(middle), noisy.__wrapped__(np.load("data/x.npy")), atol=1e-5))
        print(ensue.run(total(middle), feed={middle: np.ones(5)}))
    """)
    assert printed.split() == ["True", "True", "5.0"]


def test_the_manual(project):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/tensors.md").read_text(), re.DOTALL)
    project.write("ensuefile.py", "\n".join(blocks))
    project.build()
    guess = np.tanh(X @ W)
    assert_allclose(np.load(project / "build/dw.npy"), X.T @ ((guess - Y) / 4 * (1 - guess**2)), atol=1e-5)
    assert_allclose(np.load(project / "build/dx.npy"), (np.cos(guess) * (1 - guess**2)) @ W.T, atol=1e-5)
    assert_allclose(np.load(project / "build/two.npy"), guess[:2], atol=1e-5)
    assert list(np.load(project / "build/slopes.npz")) == ["w", "x"]
    assert_allclose(np.load(project / "build/w.npy"), jax.random.normal(jax.random.key(0), (3, 2)), atol=1e-6)


@pytest.mark.slow
def test_the_digits_example_learns_and_reuses_its_rounds(project):
    shutil.copy(REPOSITORY / "examples/digits/ensuefile.py", project.root)
    score = project.value("score")
    assert score["accuracy"] > 0.93 and score["agreement"] == 1
    build = project.build("round4", "rounds=4")
    assert build.ran == ["round4"], build.stderr


@pytest.mark.slow
def test_a_file_that_a_caching_helper_reads_counts_for_those_who_use_the_helper(project):
    project.declare("""
        import functools
        import jax
        import numpy as np
        from ensue import tensor

        @functools.cache
        def remembered():
            return float(open("a.txt").read())

        @jax.jit
        def jitted(x):
            return x * float(open("b.txt").read())

        @tensor.op
        def scaled(x):
            return jitted(x * remembered())

        @task
        def also():
            return remembered()

        @task
        def unrelated():
            return 1

        scaled(np.float32([1])), also(), unrelated()
    """)
    project.write("a.txt", "2")
    project.write("b.txt", "3")
    project.build()
    project.write("a.txt", "5")
    assert project.build().ran == ["also", "scaled"]
    project.write("b.txt", "7")
    assert project.value("scaled") == [35]


def test_an_executable_never_comes_from_jaxs_own_cache(project, tmp_path):
    project.declare(CHAIN)
    folder = tmp_path / "jax"
    project.build(JAX_COMPILATION_CACHE_DIR=str(folder), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert not list(folder.glob("*"))


def test_new_values_of_a_feed_do_not_write_an_export_again(project):
    project.declare(f"""{CHAIN}
    tensor.export(predict(w, x), feeds={{"x": x}}, to=out("build/model.tflite"))
    """)
    assert "export" in project.build().ran
    np.save(project / "data/x.npy", 2 * X)
    assert "export" not in project.build().ran
