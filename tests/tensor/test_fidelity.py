"""An op gives what plain JAX gives, wherever the borders of its cluster fall."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensue import EnsueError, Mistake, task, tensor
from ensue.tensor import executables, isolation

X = np.float32([0.5, 1.0, 2.0])
LABELS = np.int64([2, 0, 1])
LARGE = np.int64([2**40 + 5, -(2**35), 3])


def noise(shape=(3,)):
    return jax.random.normal(jax.random.key(0), shape)


@pytest.mark.parametrize(
    "body",
    [
        lambda labels, x: noise() + labels,
        lambda labels, x: jax.random.randint(jax.random.key(0), (3,), 0, 99) + labels,
        lambda labels, x: jax.random.permutation(jax.random.key(labels[0]), x),
        lambda labels, x: jax.nn.one_hot(labels, 3) @ x / np.sqrt(3) + jnp.zeros(3),
        lambda labels, x: x - labels.mean() + labels.max(),
        lambda labels, x: labels / 2,
        lambda labels, x: jax.lax.scan(lambda sum_, one: (sum_ + jax.nn.one_hot(one, 3), 0), x, labels)[0],
    ],
)
def test_64_bit_labels_change_neither_floats_nor_random_numbers(bench, body):
    found, expected = bench.value(tensor.op(body)(LABELS, X)), body(jnp.asarray(LABELS), jnp.asarray(X))
    assert found.dtype == expected.dtype
    assert_allclose(found, expected, rtol=1e-6)


def test_large_integers_stay_whole_beside_floats_and_random_numbers(bench):
    @tensor.op
    def mixed(ids, x):
        return ids * 2, ids.max(), x[ids % 3], (ids - ids[0]) / 1e9, noise() * x / np.sqrt(3)

    doubled, most, picked, seconds, noisy = bench.value(mixed(LARGE, X))
    assert doubled.tolist() == (LARGE * 2).tolist() and most == LARGE[0]
    assert_array_equal(picked, X[LARGE % 3])
    assert_array_equal(seconds, np.float32((LARGE - LARGE[0]) / 1e9))
    assert_allclose(noisy, noise() * X / np.sqrt(3), rtol=1e-6)
    assert seconds.dtype == noisy.dtype == np.float32
    assert_array_equal(bench.value(tensor.op(lambda ids: ids + 2**50)(LARGE)), LARGE + 2**50)


@pytest.mark.parametrize("use", [lambda result, x: result, lambda result, x: tensor.grad(result, wrt=x)])
def test_integers_that_jax_would_cut_short_are_refused(bench, use):
    @tensor.op
    def jittered(ids, x):
        return noise() * ids * x

    x = tensor.load(bench.file("x.npy", X))
    assert_allclose(bench.value(tensor.grad(jittered(LABELS, x), wrt=x)), noise() * LABELS, rtol=1e-6)
    with pytest.raises(EnsueError, match="the op 'jittered' was given integers that need 64 bits"):
        bench.value(use(jittered(LARGE, x), x))


def test_the_users_64_bit_mode_holds(bench):
    jax.config.update("jax_enable_x64", True)
    found = bench.value(tensor.op(lambda: noise())())
    assert found.dtype == np.float64
    assert_allclose(found, noise(), rtol=1e-12)


@pytest.mark.parametrize("keep", [False, True])
def test_each_call_gets_its_own_containers_and_constants(bench, keep):
    @tensor.op
    def spoil(state, same):
        state["rows"].append(state["rows"][0])
        state["seen"].add(1)
        state["options"].rate *= 2
        return jnp.asarray(len(same["rows"]))

    start = tensor.op(lambda x: {"rows": [x], "seen": set(), "options": types.SimpleNamespace(rate=3)})
    state = start(X).options(keep=keep)
    look = tensor.op(lambda state, length: (len(state["rows"]), state["seen"], state["options"].rate, length))
    assert bench.value(look(state, spoil(state, state).options(keep=keep))) == (1, set(), 3, 1)


def test_planning_leaves_no_mark_on_what_ops_use(bench, monkeypatch):
    monkeypatch.setitem(globals(), "GENERATOR", np.random.default_rng(0))
    assert_allclose(bench.value(drawn(X)), X + np.random.default_rng(0).random(), rtol=1e-6)


GENERATOR = None


@tensor.op
def drawn(x):
    return x + GENERATOR.random()


def test_planning_goes_on_when_an_op_needs_a_thread_that_the_fork_lacks(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr(isolation, "_STALL_SECONDS", 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(abs, -1).result() == 1
        assert isolation.in_fork(lambda: pool.submit(abs, -1).result()) is None
    assert isolation.in_fork(lambda: abs(-1)) == 1


def descend(w, batches, rate, number):
    def body(w, row):
        return w - rate * 0.9**number * jnp.tanh(w * row), None

    dropped = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), number), 0.5, (3,))
    return jax.lax.scan(body, w, batches[number])[0] + dropped / (number + 0.25)


def test_numbers_in_a_loop_are_compiled_once_and_stay_python_numbers(bench, monkeypatch):
    compiled, real = [], executables._compiled
    monkeypatch.setattr(executables, "_compiled", lambda *given: compiled.append(1) or real(*given))
    batches = np.random.default_rng(0).normal(size=(20, 2, 3)).astype("float32")
    w = expected = X
    for number in range(12, 18):
        w = tensor.op(descend, keep=True)(w, batches, 0.1 / number, number)
        expected = descend(expected, batches, 0.1 / number, number)
    assert_allclose(bench.value(w), expected, rtol=1e-5)
    assert len(compiled) == 1

    named = tensor.op(lambda x, n: {f"{type(n).__name__}{n}": jnp.tile(x, n) * (1 - 0.999999)})
    two, three = bench.value(named(X, 2), named(X, task(lambda: 3)()))
    assert_array_equal(two["int2"], jnp.tile(X, 2) * (1 - 0.999999))
    assert three["int3"].shape == (9,)


def test_operations_that_need_their_constants_keep_them(bench):
    def body(a, scale):
        a = a * scale
        largest = jax.lax.approx_max_k(a, 1)[0], jax.lax.top_k(a, 1)[0], a.argmax(0), jnp.sort(a), jnp.pad(a, 1)
        return *largest, jnp.linalg.inv(a), a.at[0].max(scale), a**2.0, a.astype("int32") % 7, jax.lax.erf(a)

    square = np.float32([[4, -1], [2, 3]])
    for found, expected in zip(bench.value(tensor.op(body)(square, 1.5)), body(jnp.asarray(square), 1.5), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "int64", "uint32", "uint64"])
def test_a_number_keeps_its_value_in_every_dtype(bench, dtype):
    number = np.iinfo(dtype).max - 1 if "int" in dtype else -0.1
    ones = np.ones(2, jnp.dtype(dtype))
    found = bench.value(
        tensor.op(lambda ones, number: ones * np.array(number, ones.dtype))(ones, int(number) or number)
    )
    assert_array_equal(found, np.full(2, number, ones.dtype))


@pytest.mark.parametrize(("rate", "most"), [(lambda number: 0.5, 1), (lambda number: 1 / (number + 2), 2)])
def test_planning_does_not_trace_each_round_of_a_loop(bench, rate, most):
    @tensor.op(keep=True)
    def epoch(x, rate):
        with open("traces", "a") as log:
            log.write("x")
        return x * rate

    x = X
    for number in range(10):
        x = epoch(x, rate(number))
    bench.plan()
    assert len((bench.root / "traces").read_text()) == most


def test_a_number_that_is_a_length_is_checked_in_each_call(bench):
    filled = tensor.op(lambda length: jnp.ones(length))
    for length in 3, 3, 1, 4:
        tensor.op(jnp.add)(filled(length), X)
    with pytest.raises(Mistake, match=r"float32 \(4,\)"):
        bench.plan()
