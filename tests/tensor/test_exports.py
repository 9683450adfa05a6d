from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_allclose

from ensue import EnsueError, Mistake, out, task, tensor

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
W = np.float32([[1, 2], [3, -4], [0.5, 0]])

predict = tensor.op(lambda w, x: jnp.tanh(x @ w))
twice = tensor.op(lambda a: a * 2)


@pytest.fixture
def x(bench):
    return tensor.load(bench.file("x.npy", X))


def run_lite(path, **feeds):
    return Interpreter(model_path=str(path)).get_signature_runner()(**feeds)


@pytest.mark.parametrize("name", ["m.mlir", "m.jax"])
@pytest.mark.parametrize("batch", [False, True])
def test_an_export_is_called_again(bench, x, name, batch):
    file = tensor.export(predict(twice(W), x), feeds={"x": x}, to=out(name), batch=batch)
    other = -X[:2] if batch else -X
    assert_allclose(bench.value(twice(tensor.call(file, other))), 2 * np.tanh(other @ (2 * W)), atol=1e-6)
    assert b"test_exports" not in Path(name).read_bytes()


@pytest.mark.parametrize("name", ["m.mlir", "m.jax"])
def test_a_tree_is_fed_by_its_keys_in_any_order(bench, name):
    pair = task(lambda: {"b": X, "a": X})()
    file = tensor.export(tensor.op(lambda pair: pair["a"] - 2 * pair["b"])(pair), {"pair": pair}, out(name))
    for found in bench.value(tensor.call(file, {"a": X + 1, "b": X}), tensor.call(file, {"b": X, "a": X + 1})):
        assert_allclose(found, 1 - X, atol=1e-6)


def test_a_lite_model_has_named_ends_any_batch_and_its_unused_feed(bench, x):
    spare = tensor.load(bench.file("spare.npy", W))
    middle = twice(x)
    feeds = {"middle": middle, "spare": spare}
    path = bench.value(tensor.export({"y": predict(W, middle)}, feeds, out("m.tflite"), batch=["middle"]))
    assert_allclose(run_lite(path, middle=X[:3], spare=W)["y"], np.tanh(X[:3] @ W), atol=1e-5)


def test_nested_loops_switches_and_gradients_reach_the_lite_runtime(bench, x):
    def flow(a):
        def body(total, row):
            grown = jax.lax.while_loop(lambda v: v.sum() < 5, lambda v: v * 2 + a[3], jnp.abs(row))
            return total + grown * W[:, 0], jax.lax.switch(jnp.int32(row[0] > 0), [jnp.sin, jnp.cos], total)

        return jax.lax.scan(body, jnp.zeros(3), a)

    path = bench.value(
        tensor.export([tensor.op(flow)(x), tensor.grad(predict(W, x), wrt=x)], {"x": x}, out("m.tflite"))
    )
    found = run_lite(path, x=X)
    assert_allclose(found["output_0.0"], flow(jnp.asarray(X))[0], atol=1e-4)
    assert_allclose(found["output_0.1"], flow(jnp.asarray(X))[1], atol=1e-4)
    assert_allclose(found["output_1"], (1 - np.tanh(X @ W) ** 2) @ W.T, atol=1e-4)


def test_a_branch_gets_the_feeds_that_it_reads(bench, x):
    y, z = (tensor.load(bench.file(f"{name}.npy", X)) for name in "yz")
    choose = tensor.op(
        lambda a, b, c: jax.lax.switch(jnp.int32(a[3, 2]), [lambda: b + 1, lambda: c * 2, lambda: a - b])
    )
    path = bench.value(tensor.export(choose(x, y, z), {"x": x, "y": y, "z": z}, out("m.tflite")))
    for branch, expected in enumerate([X + 1, -2 * X, 2 - X]):
        assert_allclose(run_lite(path, x=np.full_like(X, branch), y=X, z=-X)["output_0"], expected, atol=1e-6)


@pytest.mark.parametrize("body", [jnp.sort, lambda a: a + jax.random.normal(jax.random.key(0), a.shape)])
def test_the_op_that_does_not_convert_is_named(bench, x, body):
    def awkward(a):
        return body(a)

    with pytest.raises(EnsueError, match=r"the op 'awkward' cannot be written as .tflite: LiteRT cannot take its \w"):
        bench.value(tensor.export(twice(tensor.op(awkward)(twice(x))), {"x": x}, out("m.tflite")))


def test_a_jax_export_keeps_custom_and_stopped_gradients(bench, x):
    rounded = tensor.op(lambda a: jnp.round(a), gradient=lambda upstream, a: 3 * upstream)
    result = tensor.op(lambda a, b: {"y": a * b})(rounded(x), tensor.stop_gradient(x))
    file = tensor.export(result, {"x": x}, out("m.jax"))
    assert_allclose(bench.value(tensor.grad(tensor.call(file, x), wrt=x)), 3 * X)
    loaded = jax.export.deserialize(bytearray(Path("m.jax").read_bytes()))
    assert_allclose(jax.grad(lambda a: loaded.call(a)["y"].sum())(X), 3 * X)


def test_weights_that_a_task_trained_on_the_feed_are_frozen(bench, x):
    trained = task(lambda x: W + x.max())(x)
    file = tensor.export(predict(trained, x), {"x": x}, out("m.mlir"))
    assert_allclose(bench.value(tensor.call(file, X / 2)), np.tanh(X / 2 @ (W + 1)), atol=1e-6)


@pytest.mark.parametrize("maker", [task, tensor.op(host=True)])
def test_python_between_feed_and_result_is_named(bench, x, maker):
    tensor.export(twice(maker(lambda a: a)(x).options(name="clean")), {"x": x}, out("m.mlir"))
    with pytest.raises(Mistake, match="'clean'.* cannot be exported"):
        bench.plan()


FOREIGN = """
func.func @main(%a: tensor<2xf32>) -> tensor<2xf64> {
  %0 = stablehlo.convert %a : (tensor<2xf32>) -> tensor<2xf64>
  %1 = stablehlo.multiply %0, %0 : tensor<2xf64>
  return %1 : tensor<2xf64>
}
"""


def test_foreign_text_runs_but_has_no_gradient(bench):
    Path("m.mlir").write_text(FOREIGN)
    start = twice(np.float32([0.1, 1e30]))
    found = bench.value(tensor.op(lambda a: jnp.cumsum(a / 3) + jnp.var(a * 1e-60))(tensor.call("m.mlir", start)))
    squares = np.float32([0.2, 2e30]).astype(float) ** 2
    assert_allclose(found, np.cumsum(squares / 3) + np.var(squares * 1e-60), rtol=1e-14)
    start = twice(np.float32([1, 2]))
    with pytest.raises(EnsueError, match="no gradient can pass the op 'call'"):
        bench.value(tensor.grad(tensor.call("m.mlir", start), wrt=start))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FOREIGN, r"wants float32 \(2,\)"),
        ("nonsense", "not valid StableHLO"),
        ("\0\0\0\0\0", "neither"),
        ("", "no function"),
    ],
)
def test_a_call_that_cannot_work_is_refused_early(bench, text, words):
    Path("m.mlir").write_text(text)
    tensor.call("m.mlir", X)
    with pytest.raises(Mistake, match=words):
        bench.plan()
