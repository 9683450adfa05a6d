"""A `.tflite` export computes what JAX does, or is refused."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from jax import lax
from numpy.testing import assert_allclose

from ensue import EnsueError, out, tensor
from ensue.tensor import exports
from ensue.tensor.tflite import rewrites


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


REALS = np.float32([[-7.5, -2.5, -1, 0, 0.5, 2.5, 3, 7.25]])
IMAGES, KERNEL, W = normal(2, 5, 5, 2), normal(3, 3, 2, 4), normal(8, 3)

twice = tensor.op(lambda a: a * 2, name="twice")


def exported(bench, body, example, **options):
    def layer(x):
        return body(x)

    x = tensor.load(bench.file("x.npy", example))
    return bench.value(tensor.export(tensor.op(layer)(x), {"x": x}, out("m.tflite"), **options))


def run(path, x):
    return Interpreter(model_path=str(path)).get_signature_runner()(x=x)["output_0"]


def layers(path):
    """Return the kind and the name of each operator."""
    model = flatbuffer_utils.read_model(str(path))
    graph = model.subgraphs[0]
    return [
        (flatbuffer_utils.opcode_to_name(model, one.opcodeIndex), graph.tensors[one.outputs[0]].name.decode())
        for one in graph.operators
    ]


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda x: jnp.fmod(x, 3), np.int32([[-7, 7, -3, 0]])),
        (lambda x: jnp.stack([jnp.fmod(x, -3), x % 3, x // 3, jnp.cbrt(x), lax.round(x)], 1), REALS),
        (jnp.nan_to_num, np.float32([[np.nan, np.inf, -np.inf, 1]])),
        (lambda x: jnp.where(x > 0, x, -jnp.inf), REALS),
        (lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME"), IMAGES),
        (lambda x: lax.conv_transpose(x, KERNEL, (2, 3), ((3, 0), (1, 4))), IMAGES),
        (lambda x: lax.conv_transpose(x[:, 0], KERNEL[0], (2,), "SAME"), IMAGES),
    ],
)
def test_what_the_converter_gets_wrong_is_rewritten(bench, body, x):
    assert_allclose(run(exported(bench, body, np.zeros_like(x)), x), body(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("example", "words"), [(REALS, "its feeds"), (np.zeros_like(REALS), "random feeds")])
def test_a_model_that_differs_is_refused_by_the_name_of_its_op(bench, monkeypatch, example, words):
    monkeypatch.delitem(rewrites._REWRITES, "stablehlo.remainder")
    x = tensor.load(bench.file("x.npy", example))
    wrapped = tensor.op(lambda a: jnp.fmod(a, 3), name="wrapped")
    with pytest.raises(EnsueError, match=f"the op 'wrapped' cannot be written as .tflite: on {words}, the file gives"):
        bench.value(tensor.export(twice(wrapped(twice(x))), {"x": x}, out("m.tflite")))
    assert not Path("m.tflite").exists()


@pytest.mark.parametrize("name", ["m.mlir", "m.jax"])
def test_the_other_formats_are_checked_too(bench, monkeypatch, name):
    real = exports._Function.__call__
    monkeypatch.setattr(exports._Function, "__call__", lambda *given: [one * 1.01 for one in real(*given)])
    x = tensor.load(bench.file("x.npy", REALS))
    assert bench.value(tensor.export(twice(x), {"x": x}, out(f"loose-{name}"), tolerance=0.02)).exists()
    with pytest.raises(EnsueError, match="the op 'twice' cannot be written.*raise tolerance="):
        bench.value(tensor.export(twice(x), {"x": x}, out(name)))


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda x: (jnp.log(x) @ W).argmax(1), np.abs(REALS) + 1),
        (lambda x: jnp.asarray(W)[x] + jax.nn.one_hot(x, 3) / np.sqrt(3), np.int64([[0, 2, 7]])),
        (lambda x: jnp.asarray(W[:3])[x], np.int32([[0, 2]])),
        (lambda x: (x - x.mean(1, keepdims=True)).sum(1), normal(4, 80)),
    ],
)
def test_neither_rounding_nor_random_feeds_outside_its_domain_refuse_a_right_model(bench, body, x):
    assert_allclose(run(exported(bench, body, x), x), body(x), atol=1e-4)


def test_any_batch_size_costs_no_operators(bench):
    def classify(x):
        return jax.nn.softmax(jax.nn.relu(x.reshape(x.shape[0], -1)[:, 2:18:2] @ W + 1))

    fixed = [kind for kind, _ in layers(exported(bench, classify, IMAGES))]
    assert [kind for kind, _ in layers(exported(bench, classify, IMAGES, batch=True))] == fixed
    assert fixed[-2:] == ["FULLY_CONNECTED", "SOFTMAX"]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[:, 1:, 0].argmax(1),
        lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME"),
        lambda x: jnp.concatenate([x, jnp.ones_like(x)], 3),
        lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
        lambda x: lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1],
        lambda x: x - x.mean(0),
    ],
)
@pytest.mark.slow
def test_a_model_for_any_batch_size_is_right_for_each(bench, body):
    path = exported(bench, body, IMAGES, batch=True)
    for size in 1, 6, 70:
        x = normal(size, 5, 5, 2)
        assert_allclose(run(path, x), body(x), atol=1e-5)


def test_a_length_that_stops_growing_with_the_batch_is_not_taken_to_grow(bench):
    with pytest.raises(EnsueError, match="Export it without batch="):
        exported(bench, lambda x: x[:80] * 2, REALS, batch=True)


def test_layers_are_named_after_their_ops(bench):
    @tensor.op
    def dense(x, w):
        return jax.nn.silu(x @ w)

    x = tensor.load(bench.file("x.npy", REALS))
    y = dense(dense(x, W), W.T).options(name="head")
    path = bench.value(tensor.export(y, {"x": x}, out("m.tflite"), batch=True))
    assert [name.partition("/")[0] for _, name in layers(path)] == ["dense"] * 3 + ["head"] * 3
    assert b"test_lite" not in path.read_bytes() and b".py" not in path.read_bytes()
