"""Train a classifier of handwritten digits, from a CSV file to an int8 model for LiteRT."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ensue import EnsueError, models, out, param, task, tensor


@task
def table(csv: Path) -> None:
    from sklearn.datasets import load_digits

    load_digits(as_frame=True).frame.to_csv(csv, index=False)


@task
def split(csv: Path) -> dict:
    rows = pd.read_csv(csv).sample(frac=1, random_state=0)
    parts = {"train": rows[:1400], "test": rows[1400:]}
    return {
        name: {"x": part.drop(columns="target").to_numpy("float32") / 16, "y": part.target.to_numpy()}
        for name, part in parts.items()
    }


@tensor.op
def initial(sizes, seed):
    keys = jax.random.split(jax.random.key(seed), len(sizes) - 1)
    return [
        {"w": jax.random.normal(key, (wide, narrow)) * (2 / wide) ** 0.5, "b": jnp.zeros(narrow)}
        for key, wide, narrow in zip(keys, sizes[:-1], sizes[1:], strict=True)
    ]


@tensor.op
def logits(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


@tensor.op
def loss(layers, data):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits(layers, data["x"])) * jax.nn.one_hot(data["y"], 10), axis=1))


@tensor.op(keep=True)  # Each round's weights are stored, so more rounds go on from the last.
def train(layers, data, rate, steps):
    def step(_, layers):
        return jax.tree.map(lambda value, slope: value - rate * slope, layers, jax.grad(loss)(layers, data))

    return jax.lax.fori_loop(0, steps, step, layers)


@task
def score(model: Path, data: dict, expected: np.ndarray) -> dict:
    """Run the exported model in the stock runtime, and compare its answers with JAX's and with the truth."""
    from ai_edge_litert.interpreter import Interpreter

    answers = Interpreter(model_path=str(model)).get_signature_runner()(pixels=data["x"])["logits"].argmax(1)
    return {
        "accuracy": float(np.mean(answers == data["y"])),
        "agreement": float(np.mean(answers == expected.argmax(1))),
    }


data = split(table(out("build/digits.csv")))
layers = initial((64, param("hidden", 32), 10), seed=0)
for number in range(1, param("rounds", 3) + 1):
    layers = train(layers, data["train"], param("rate", 0.3), steps=100).options(name=f"round{number}")

pixels = data["test"]["x"]
guess = logits(layers, pixels)
model = tensor.export({"logits": guess}, feeds={"pixels": pixels}, to=out("build/digits.tflite"), batch=True)
tensor.save(tensor.grad(guess, wrt=pixels), out("build/saliency.npy"))
score(model, data["test"], guess)


@task
def gate(exact: np.ndarray, rough: np.ndarray, truth: np.ndarray, most_lost: float) -> dict:
    """Fail the build if the int8 model gets too many more digits wrong than the float one."""
    before, after = (float(np.mean(scores.argmax(1) == truth)) for scores in (exact, rough))
    if before - after > most_lost:
        raise EnsueError(f"accuracy fell from {before:.1%} to {after:.1%}; `ensue get layers` shows where")
    return {"float": before, "int8": after}


small = models.quantize(model, data["train"]["x"], out("build/digits-int8.tflite"), clip=param("clip", 0.0))
models.compare(model, small, pixels, mode="int-per-layer").options(name="layers", default=False)
gate(models.run(model, pixels), models.run(small, pixels), data["test"]["y"], param("most_lost", 0.01))
