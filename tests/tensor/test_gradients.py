from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ensue import EnsueError, Mistake, out, sh, task, tensor

X = np.float32([0.5, 1.0, 2.0])

times = tensor.op(lambda a, b: a * b)
cube = tensor.op(lambda a: a**3)


@pytest.fixture
def x(bench):
    return tensor.load(bench.file("x.npy", X))


def test_several_results_several_variables_and_upstream(bench, x):
    y = tensor.load(bench.file("y.npy", X + 1))
    unused = tensor.load(bench.file("z.npy", X))
    found = tensor.grad(
        [times(x, y), cube(x)], wrt={"x": x, "y": y, "z": unused}, upstream=[cube(y), np.float64([1, 0, 2])]
    )
    found = bench.value(found)
    assert_allclose(found["x"], (X + 1) ** 4 + 3 * X**2 * [1, 0, 2])
    assert_allclose(found["y"], (X + 1) ** 3 * X)
    assert found["x"].dtype == np.float32 and not found["z"].any()


def test_upstream_must_fit(bench, x):
    with pytest.raises(Mistake, match=r"upstream holds float32 \(2,\), but must be shaped like result: float32 \(3,\)"):
        bench.value(tensor.grad(cube(x), wrt=x, upstream=X[:2]))


def test_a_variable_computed_from_another_does_not_block_it(bench, x):
    middle = cube(x)
    of_x, of_middle = bench.value(*tensor.grad(times(middle, x), wrt=(x, middle)))
    assert_allclose(of_x, 4 * X**3)
    assert_allclose(of_middle, X)


def test_a_gradient_of_a_gradient(bench, x):
    assert_allclose(bench.value(tensor.grad(tensor.grad(cube(x), wrt=x), wrt=x)), 6 * X)


def test_a_variable_inside_another_gradient_is_refused(bench, x):
    middle = cube(x)
    tensor.grad(tensor.grad(cube(middle), wrt=x), wrt=middle)
    with pytest.raises(Mistake, match="lies inside the gradient"):
        bench.plan()


def test_a_stopped_value_is_a_constant(bench, x):
    assert_allclose(bench.value(tensor.grad(times(x, tensor.stop_gradient(cube(x))), wrt=x)), X**3)


@pytest.mark.parametrize("maker", [task, tensor.op])
def test_parts_and_wholes_of_a_tree(bench, maker):
    params = maker(lambda: {"w": X, "steps": np.int32(4)})()
    loss = tensor.op(lambda params, w: params["w"] ** 2 + w)(params, params["w"])
    whole, part = bench.value(tensor.grad(loss, wrt=params), tensor.grad(loss, wrt=params["w"]))
    assert_allclose(whole["w"], 2 * X + 1)
    assert_allclose(part, 2 * X + 1)
    assert whole["steps"] == 0


def test_a_number_from_a_task_has_a_gradient_and_whole_numbers_have_none(bench, x):
    rate = task(lambda: 0.5)()
    assert bench.value(tensor.grad(times(x, rate), wrt=rate)) == X.sum()
    counts = tensor.load(bench.file("n.npy", np.int32([1, 2, 3])))
    with pytest.raises(Mistake, match="only floating-point arrays have gradients"):
        bench.value(tensor.grad(times(counts, X), wrt=counts))


def test_two_variables_from_equal_calls_are_not_mixed_up(bench):
    ones = tensor.op(lambda: jnp.ones(3))
    first, second = ones(), ones()
    tensor.grad(times(first, cube(second)), wrt=[first, second])
    with pytest.raises(Mistake, match="tell them apart"):
        bench.plan()


@pytest.mark.parametrize(
    "gradient",
    [
        lambda upstream, a, factor, b: (upstream * factor, None, None),
        lambda upstream, a, b: [upstream * 7, None],
    ],
)
def test_a_custom_gradient_with_or_without_the_constants(bench, x, gradient):
    rounded = tensor.op(lambda a, factor, b: jnp.round(a * factor + b), gradient=gradient)
    outer = tensor.op(lambda a: rounded(a, 7, a))
    assert_allclose(bench.value(tensor.grad(outer(x), wrt=x)), [7, 7, 7])


def test_a_custom_gradient_that_does_not_fit_is_named(bench, x):
    wrong = tensor.op(lambda a, b: a + b, gradient=lambda upstream, a, b: upstream)
    with pytest.raises(Mistake, match="one gradient for each input"):
        bench.value(tensor.grad(wrong(x, X), wrt=x))


@pytest.mark.parametrize("library", [np, jnp])
def test_a_gradient_passes_a_host_op_that_has_one(bench, x, library):
    def sine(a):
        with open("calls", "a") as log:
            log.write("x")
        return np.sin(a)

    on_host = tensor.op(sine, host=True, gradient=lambda upstream, a: upstream * library.cos(a))
    assert_allclose(
        bench.value(tensor.grad(cube(on_host(cube(x))), wrt=x)), 9 * np.sin(X**3) ** 2 * np.cos(X**3) * X**2, 1e-5
    )
    assert Path("calls").read_text() == "x"


@pytest.mark.parametrize(
    ("through", "words"),
    [
        (lambda h: tensor.op(np.sort, host=True)(h), "the host op 'sort'"),
        (lambda h: task(lambda a: a, name="mine")(h), "the task 'mine'"),
        (
            lambda h: tensor.load(
                sh("cp {a} {b}", a=tensor.save(h, out("a.npy")), b=out("b.npy")).options(name="copy")
            ),
            "the command 'copy'",
        ),
    ],
)
def test_what_is_in_the_way_is_named(bench, x, through, words):
    tensor.grad(times(through(cube(x)), x), wrt=x)
    with pytest.raises(Mistake, match=f"no gradient can pass {words}"):
        bench.plan()


def test_scans_and_switches_have_gradients_and_an_open_loop_is_named(bench, x):
    @tensor.op
    def product(a):
        return jax.lax.switch(1, [jnp.sin, jnp.negative], jax.lax.scan(lambda c, one: (c * one, c), 1.0, a)[0])

    @tensor.op
    def grown(a):
        return jax.lax.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, a)

    assert_allclose(bench.value(tensor.grad(product(x), wrt=x)), -X.prod() / X)
    with pytest.raises(EnsueError, match="no gradient can pass the op 'grown'.*while_loop"):
        bench.value(tensor.grad(cube(grown(cube(x))), wrt=x))
