import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ensue import EnsueError, Mistake, out, task, tensor
from ensue.tensor import clusters, executables, stablehlo

X = np.arange(6, dtype="float32").reshape(2, 3) / 5

# Each takes the array library, so that the same text is both the op and its oracle.
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a * xp.cos(b),
    lambda xp, a, b: xp.tanh(a - 2 * b),
    lambda xp, a, b: xp.sin(a @ b.T @ a),
    lambda xp, a, b: a / (1 + b * b),
    lambda xp, a, b: a - xp.mean(b, axis=0),
]
GRAPHS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 9), st.integers(0, 9), st.booleans()), min_size=1, max_size=6
)
QUICK = settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@tensor.op
def step(kind, a, b):
    return STEPS[kind](jnp, a, b)


@tensor.op
def twice(a):
    return a * 2


@tensor.op
def add(a, b):
    return a + b


def declared(graph, start):
    made = [start]
    for kind, a, b, keep in graph:
        made.append(step(kind, made[-1 - a % len(made)], made[b % len(made)]).options(keep=keep))
    return made[-1]


def by_numpy(graph, start):
    made = [start]
    for kind, a, b, _ in graph:
        made.append(STEPS[kind](np, made[-1 - a % len(made)], made[b % len(made)]))
    return made[-1]


@QUICK
@given(GRAPHS)
def test_fused_results_are_numpys(bench, graph):
    result = bench.value(declared(graph, tensor.load(bench.file("x.npy", X))))
    assert result.dtype == np.float32
    assert_allclose(result, by_numpy(graph, X), rtol=1e-4, atol=1e-5)


@QUICK
@given(GRAPHS)
def test_gradients_are_finite_differences(bench, graph):
    x = X.astype("float64")
    start = tensor.load(bench.file("x.npy", x))
    nudges = np.eye(6).reshape(6, 2, 3) * 1e-6
    expected = [(by_numpy(graph, x + one) - by_numpy(graph, x - one)).sum() / 2e-6 for one in nudges]
    assert_allclose(bench.value(tensor.grad(declared(graph, start), wrt=start)).ravel(), expected, rtol=1e-5, atol=1e-6)


def test_a_chain_and_its_save_are_one_task(bench):
    tensor.save(add(twice(tensor.load("x.npy")), 1), out("y.npy"))
    assert bench.tasks() == {"save": ["twice", "add"]}


def test_keep_options_and_other_tasks_make_borders(bench):
    first = twice(X).options(name="kept", keep=True)
    second = twice(first).options(name="reserved", cpus=2)
    third = twice(twice(second).options(name="inner")).options(name="shown")
    task(lambda value: 1, name="show")(third)
    add(third, 1)
    assert bench.tasks() == {"kept": [], "reserved": [], "shown": ["inner"], "show": [], "add": []}


def test_a_value_that_two_clusters_need_is_stored_but_a_diamond_is_fused(bench):
    shared = twice(X).options(name="shared")
    top = add(shared, 1).options(name="top")
    add(twice(top), top).options(name="left")
    add(shared, 2).options(name="right")
    assert bench.tasks() == {"shared": [], "left": ["top", "twice"], "right": []}


def test_calls_are_told_apart_by_their_files_and_equal_calls_are_one(bench):
    for name in "aab":
        twice(tensor.load(f"{name}.npy"))
    assert sorted(bench.tasks()) == ["twice[a.npy]", "twice[b.npy]"]


def test_a_long_chain_is_cut_and_each_op_can_be_asked_for(bench):
    value = tensor.load("unknown.npy")
    for _ in range(clusters.MAX_OPS + 600):
        value = add(value, 1)
    specs = bench.plan().values()
    assert sum(spec.options.default for spec in specs) == 3
    assert sum(spec.name.startswith("add") for spec in specs) == clusters.MAX_OPS + 600


class Pair(NamedTuple):
    low: object
    high: object


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: object
    activation: str


def test_trees_constants_and_composed_ops(bench):
    @tensor.op
    def apply(layer, extras, *, axis=0):
        result = getattr(jnp, layer.activation)(twice(layer.weights)) + extras["b"][0] + extras["a"]
        return {"z": Pair(result.min(axis), result.max(axis)), "order": list(extras), "layer": layer}

    both = apply(Layer(twice(X), "tanh"), {"b": [X, "unused"], "a": 1}, axis=1)
    whole, high = bench.value(both, twice(both["z"][1]))
    assert list(whole) == ["z", "order", "layer"] and whole["order"] == ["b", "a"]
    assert whole["layer"].activation == "tanh"
    assert_allclose(whole["z"].low, (np.tanh(4 * X) + X + 1).min(1), rtol=1e-6)
    assert_allclose(high, 2 * whole["z"].high)


def test_ops_take_tables_numbers_and_files_from_tasks(bench):
    @task
    def table():
        return {"rows": pd.DataFrame({"a": [1.5, 2.5]}), "count": 3}

    @task
    def written(to: Path) -> None:
        np.save(to, X)

    tiled = tensor.op(lambda rows, count: jnp.tile(rows, (1, count)))(table()["rows"], table()["count"])
    file = written(out("made.npy"))
    assert_array_equal(bench.value(add(add(tiled, file), tensor.load(file))), [[1.5], [2.5]] + X.astype(float) + X)


def test_a_column_of_text_is_named(bench):
    frame = task(lambda: pd.DataFrame({"a": ["x"]}))()
    with pytest.raises(EnsueError, match="DataFrame given to an op has the dtype object"):
        bench.value(twice(frame))


def test_each_op_is_as_wide_as_its_own_inputs(bench):
    @tensor.op
    def noisy(a, scale):
        return a / np.sqrt(3) * scale + jnp.zeros(3) + jax.random.normal(jax.random.key(0), (3,))

    alone = bench.value(noisy(X, np.sqrt(2)))
    narrow, wide = bench.value(tensor.op(lambda *both: both)(noisy(X, np.sqrt(2)), twice(np.array([2**40 + 5]))))
    assert narrow.dtype == np.float32 and wide.tolist() == [2**41 + 10]
    assert_allclose(narrow, alone, rtol=1e-6)


def test_a_wide_constant_is_refused_rather_than_narrowed(bench):
    with pytest.raises(Mistake, match="OverflowError"):
        bench.value(add(np.int32([1]), np.int64(2**40 + 5)))


def test_random_keys_cross_borders(bench):
    key = tensor.op(lambda seed: jax.random.key(seed))(3).options(keep=True)
    drawn = bench.value(tensor.op(lambda key: jax.random.normal(key, (2,)))(key))
    assert_allclose(drawn, jax.random.normal(jax.random.key(3), (2,)), rtol=1e-6)


def test_loops_switches_and_scans(bench):
    @tensor.op
    def flow(a, branch):
        total, stacked = jax.lax.scan(lambda total, row: (total + row, total), jnp.zeros(3), a)
        doubled = jax.lax.while_loop(lambda x: x.sum() < 100, twice, total)
        return jax.lax.switch(branch, [jnp.negative, jnp.square], doubled), stacked

    result, stacked = bench.value(flow(X, np.int32(0)))
    assert_allclose(result, -X.sum(0) * 64)
    assert_allclose(stacked, [np.zeros(3), X[0]])


def test_a_shape_error_names_the_op_its_lines_and_both_shapes(bench):
    add(twice(tensor.load(bench.file("x.npy", X))), np.zeros((5, 7), "int8"))
    with pytest.raises(Mistake, match=r"programs.py:\d+: the op 'add'.* a: float32 \(2, 3\), b: int8 \(5, 7\)"):
        bench.plan()


def test_a_file_that_a_task_will_replace_is_not_checked_early(bench):
    task(lambda to: np.save(to, X))(out(bench.file("x.npy", np.zeros(9))))
    assert_array_equal(bench.value(add(tensor.load("x.npy"), X)), 2 * X)


def test_numpy_in_an_op_points_to_host(bench):
    tensor.op(lambda a: np.linalg.norm(a))(X)
    with pytest.raises(Mistake, match="host=True"):
        bench.plan()


def test_a_host_op_is_held_to_its_shape_function(bench):
    total = tensor.op(lambda a: float(a.sum()), host=True, shape=lambda a: ((), a.dtype))
    assert bench.value(twice(total(X))) == np.float32(6)
    with pytest.raises(EnsueError, match=r"returned float32 \(6,\), but its shape function says float32 \(2, 3\)"):
        bench.value(tensor.op(lambda a: a.ravel(), host=True, shape=lambda a: a)(X))


def test_a_host_op_without_a_shape_and_one_inside_an_op(bench):
    distinct = tensor.op(lambda a: np.unique(a), host=True)
    ordered = tensor.op(lambda a: np.sort(a)[::-1], host=True, shape=lambda a: a)
    big = np.arange(300_000) % 150_000 + 2**40
    assert_array_equal(bench.value(tensor.op(lambda a: ordered(a + 1))(distinct(big))), np.unique(big)[::-1] + 1)


def test_the_normal_form_ignores_names_but_not_constants():
    def form(function):
        return stablehlo.normalised(stablehlo.exported(function, [X])).serialize()

    def helper(a):
        return jnp.tanh(a)

    def renamed(value):
        return jnp.tanh(value)

    first = form(lambda a: jax.jit(helper)(a) + X)
    assert first == form(lambda other: jax.jit(renamed)(other) + X.copy())
    assert first != form(lambda a: jax.jit(helper)(a) + X[::-1])
    assert b"test_programs" not in first


def test_an_executable_is_compiled_once_and_damage_is_a_miss(bench, monkeypatch):
    compiled, real = [], executables._compiled
    monkeypatch.setattr(executables, "_compiled", lambda *given: compiled.append(1) or real(*given))
    bench.value(twice(X))
    assert_array_equal(bench.value(twice(X + 1)), 2 * (X + 1))
    assert len(compiled) == 1
    (blob,) = (bench.root / "cache").glob("*/blobs/*/*")
    blob.write_bytes(b"torn")
    assert_array_equal(bench.value(twice(X)), 2 * X)
    assert len(compiled) == 2


def test_state_is_donated_unless_it_is_a_large_map():
    state, batch, large = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(4,), (9, 4), (1 << 20,)])
    exported = stablehlo.exported(lambda w, x, big: (w - x.sum(0), big + 1), [state, batch, large])
    assert executables.donated(exported, "cpu") == (0,)
    assert executables.donated(exported, "gpu") == (0, 2)
    assert executables._compiled(exported, jax.devices()[:1]).memory_analysis().alias_size_in_bytes == 16


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: twice(X).options(shard="rows"), "must be an axis"),
        (lambda: twice(X).options(keep="yes"), "True or False"),
        (lambda: [*twice(X)], "pick its parts"),
        (lambda: twice(X, X), "does not fit twice"),
        (lambda: tensor.op(abs, shape=abs), "host=True"),
        (lambda: tensor.load("table.csv"), "not a .npy"),
        (lambda: tensor.save(twice(X), "y.npy"), r"out\(path\)"),
        (lambda: tensor.grad(twice(X), wrt=X), "must be made of handles"),
        (lambda: tensor.export(twice(X), [X], out("m.mlir")), "must be a dict"),
        (lambda: add(X, out("y.npy")), "use tensor.save"),
    ],
)
def test_mistakes_name_the_way_out(bench, mistake, words):
    with pytest.raises(Mistake, match=words):
        mistake()
        bench.plan()
