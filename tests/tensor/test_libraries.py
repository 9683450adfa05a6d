"""Models of flax and equinox, trained with optax, give what the same code gives without Ensue."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ai_edge_litert.interpreter import Interpreter
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

from ensue import EnsueError, Mistake, out, tensor

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
LABELS = np.arange(8) % 4  # 64-bit, as NumPy and pandas give them
ADAM = optax.adam(0.05)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(4, 4, use_bias=False, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.last.kernel = self.first.kernel
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.activation = nnx.relu

    def __call__(self, x):
        return self.last(self.drop(self.activation(self.norm(self.first(x)))))


class WithNnx:
    @staticmethod
    def start(seed):
        model = Tied(nnx.Rngs(seed))
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    @staticmethod
    def train(state, x, labels):
        model, optimizer = state
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(x), labels))(model))
        return state

    @staticmethod
    def predict(state, x):
        state[0].eval()
        return state[0](x)


class WithEquinox:
    @staticmethod
    def start(seed):
        model = eqx.nn.Sequential([eqx.nn.MLP(4, 4, 6, 1, key=jax.random.key(seed)), eqx.nn.Dropout(0.2)])
        return {"model": model, "moments": ADAM.init(eqx.filter(model, eqx.is_array)), "key": jax.random.key(seed)}

    @staticmethod
    def train(state, x, labels):
        key, used = jax.random.split(state["key"])
        slopes = eqx.filter_grad(lambda model: cross_entropy(jax.vmap(lambda row: model(row, key=used))(x), labels))
        updates, moments = ADAM.update(slopes(state["model"]), state["moments"])
        return {"model": eqx.apply_updates(state["model"], updates), "moments": moments, "key": key}

    @staticmethod
    def predict(state, x):
        return jax.vmap(eqx.nn.inference_mode(state["model"]))(x)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.gelu(nn.LayerNorm()(nn.Dense(6)(x))))


class WithLinen:
    @staticmethod
    def start(seed):
        return TrainState.create(apply_fn=Network().apply, params=Network().init(jax.random.key(seed), X), tx=ADAM)

    @staticmethod
    def train(state, x, labels):
        slopes = jax.grad(lambda params: cross_entropy(state.apply_fn(params, x), labels))(state.params)
        return state.apply_gradients(grads=slopes)

    @staticmethod
    def predict(state, x):
        return state.apply_fn(state.params, x)


@pytest.mark.parametrize("library", [WithNnx, WithEquinox, WithLinen])
@pytest.mark.slow
def test_training_goes_on_from_a_checkpoint_and_is_exported(bench, library):
    by_hand = library.start(0)
    for _ in range(3):
        by_hand = library.train(by_hand, X, LABELS)
    expected = library.predict(by_hand, X)

    start, train, predict = map(tensor.op, (library.start, library.train, library.predict))
    x = tensor.load(bench.file("x.npy", X))
    file = tensor.save(train(train(start(0), X, LABELS), X, LABELS), out("state.safetensors"))
    logits = predict(train(tensor.load(file, like=start(1)), X, LABELS), x)
    found, path = bench.value(logits, tensor.export(logits, {"x": x}, out("m.tflite"), batch=True))
    assert_allclose(found, expected, atol=1e-4)
    exported = Interpreter(model_path=str(path)).get_signature_runner()(x=X[:2])["output_0"]
    assert_allclose(exported, found[:2], atol=1e-5)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.slow
def test_a_model_that_one_op_trains_is_unchanged_for_another(bench, keep):
    def kernels(before, after):
        return before[0].first.kernel[...], after[0].first.kernel[...], after[0].last.kernel[...]

    before = tensor.op(WithNnx.start)(0).options(keep=keep)
    after = tensor.op(WithNnx.train)(before, X, LABELS).options(keep=keep)
    old, new, tied = bench.value(tensor.op(kernels)(before, after))
    by_hand = WithNnx.start(0)
    assert_allclose(old, by_hand[0].first.kernel[...], atol=1e-6)
    assert_allclose(new, WithNnx.train(by_hand, X, LABELS)[0].first.kernel[...], atol=1e-5)
    assert_array_equal(new, tied)


def test_a_checkpoint_is_loaded_into_a_tree_of_shapes(bench):
    def make():
        return {"layer": eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0)), "key": jax.random.key(5), "epoch": 7}

    file = tensor.save(tensor.op(make)(), out("state.npz"))
    found = bench.value(tensor.load(file, like={**eqx.filter_eval_shape(make), "epoch": 0}))
    assert found["epoch"] == 7 and found["key"] == jax.random.key(5)
    assert_allclose(found["layer"](X[0]), make()["layer"](X[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("like", "words"),
    [
        ({"w": X, "b": X}, "the file lacks b"),
        ({"v": X}, "lacks v, and has w, which like= has no place for"),
        ({"w": X[:2]}, r"has w as float32 \(8, 4\), but like= has it as float32 \(2, 4\)"),
    ],
)
def test_a_checkpoint_of_another_tree_is_refused_early(bench, like, words):
    np.savez("state.npz", w=X)
    tensor.load("state.npz", like=like)
    with pytest.raises(Mistake, match=words):
        bench.plan()


def test_the_tree_that_a_checkpoint_is_loaded_into_may_be_made_from_the_feed(bench):
    np.savez("state.npz", w=X.T)
    x = tensor.load(bench.file("x.npy", X))
    weights = tensor.load("state.npz", like=tensor.op(lambda x: {"w": jnp.zeros_like(x.T)})(x))
    y = tensor.op(lambda weights, x: x @ weights["w"])(weights, x)
    again = tensor.call(tensor.export(y, {"x": x}, out("m.mlir")), 2 * X)
    found, slope = bench.value(again, tensor.grad(y, wrt=x))
    assert_allclose(found, 2 * X @ X.T, atol=1e-5)
    assert_allclose(slope, np.ones((8, 8)) @ X, atol=1e-5)


class Unregistered:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, x):
        return x @ self.weights


def test_weights_that_a_checkpoint_would_leave_out_are_refused(bench):
    with pytest.raises(EnsueError, match="layer for m.npz is a Unregistered, which hides its arrays"):
        bench.value(tensor.save({"w": X, "layer": Unregistered(X)}, out("m.npz")))
