"""Set quantizing and comparing beside ai-edge-quantizer's own. Prints Markdown tables.

    python benchmarks/models.py FOLDER

FOLDER holds `models/pretrainedResnet.tflite` and `models/vww_96_float.tflite` from MLPerf Tiny, and 200 uint8 images
for each as the array `x` of `samples/crops32.npz` and `samples/crops96.npz`.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
from ai_edge_quantizer import Quantizer, recipe

from ensue.models import flatbuffer, tasks
from ensue.models.model import load
from ensue.models.schema import WEIGHTED

MODELS = {"ResNet": ("pretrainedResnet", "crops32", 1), "Person detector": ("vww_96_float", "crops96", 255)}
SPLITS = {
    "even": (np.s_[::2], np.s_[1::2]),
    "odd": (np.s_[1::2], np.s_[::2]),
    "first half": (np.s_[:100], np.s_[100:]),
    "second half": (np.s_[100:], np.s_[:100]),
}
LOCAL = ("int-per-layer", "float-per-layer")
CHOICES = {"keep_float": [], "max_error": None, "clip": 0.0, "io": "float", "kernels": "xnnpack"}


def ours(model, images, to):
    ranges = tasks.calibrate.__wrapped__(model, images, False)
    return tasks.quantize.__wrapped__(model, images, ranges, to, **CHOICES)


def feeds(model, images):
    (name,) = tasks.inspect.__wrapped__(model)["signatures"][0]["inputs"]
    return {"serving_default": [{name: image[None]} for image in images]}


def stock(model, images, to):
    quantizer = Quantizer(str(model), recipe.static_wi8_ai8())
    to.write_bytes(quantizer.quantize(quantizer.calibrate(feeds(model, images))).quantized_model)
    return to


def mse(model, quantized, images):
    exact, rough = (tasks.run.__wrapped__(one, images, None, "xnnpack", False) for one in (model, quantized))
    return np.mean((exact - rough) ** 2)


def seconds(action, rounds=3):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)


def errors(model, images, scratch):
    """Calibrated on | Stock MSE | Ensue MSE | Ratio"""
    for split, (seen, unseen) in SPLITS.items():
        a, b = (mse(model, make(model, images[seen], scratch / "q.tflite"), images[unseen]) for make in (stock, ours))
        yield f"{split} | {a:.2e} | {b:.2e} | {b / a:.2f}"


def searches(model, images, scratch):
    """Given | `--max-error` | Layers in float | KB | Error held out | Error unseen"""
    for split in ("even", "odd"):
        seen, unseen = (images[part] for part in SPLITS[split])
        ranges = tasks.calibrate.__wrapped__(model, seen, True)
        variance = tasks.run.__wrapped__(model, unseen, None, "xnnpack", False).var()
        for bound in (0.01, 0.003):
            made = tasks.quantize.__wrapped__(model, seen, ranges, None, **{**CHOICES, "max_error": bound})
            (scratch / "q.tflite").write_bytes(made["content"])
            both = f"{made['error']:.4f} | {mse(model, scratch / 'q.tflite', unseen) / variance:.4f}"
            yield f"{split} | {bound} | {len(made['float_layers'])} | {made['bytes'] / 1024:.0f} | {both}"


def ranks(model, images, scratch):
    """Scale spoiled | Layers | First in `int-per-layer` | First in `float-per-layer`"""
    sound, spoiled = ours(model, images, scratch / "q.tflite"), scratch / "spoiled.tflite"
    for which, factor in (("output", 16), ("output", 0.125), ("weights", 2)):
        hits = []
        for layer in load(sound).layers:
            if layer.op in WEIGHTED:
                flat = load(sound).flat
                grid = (
                    flat.subgraphs[0].tensors[layer.outputs[0] if which == "output" else layer.inputs[1]].quantization
                )
                grid.scale = grid.scale * np.float32(factor)
                spoiled.write_bytes(flatbuffer.pack(flat))
                found = (
                    tasks.compare.__wrapped__(model, spoiled, images[::20], None, mode, "xnnpack") for mode in LOCAL
                )
                hits.append([one["layers"][layer.position - 1]["rank"] == 1 for one in found])  # after the QUANTIZE
        yield f"{which} × {factor} | {len(hits)} | {' | '.join(map(str, np.sum(hits, 0)))}"


def times(model, images, scratch):
    """`validate`, s | `compare`, s | Ratio | The command, s | Asking again, s"""
    rough, data, fed = stock(model, images, scratch / "q.tflite"), scratch / "samples.npz", feeds(model, images)
    np.savez(data, x=images)
    quantizer = Quantizer(str(model), previous_quantized_model=str(rough))
    validate = min(seconds(partial(quantizer.validate, fed, num_threads=threads)) for threads in (1, 16))
    compare = seconds(partial(tasks.compare.__wrapped__, model, rough, data, None, "whole-model", "xnnpack"))
    command = [Path(sys.executable).with_name("ensue"), "model", "compare", model, rough, "--data", data]
    env = {**os.environ, "ENSUE_CACHE_DIR": str(scratch / "cache")}
    ask = partial(subprocess.run, command, env=env, check=True, capture_output=True)
    yield f"{validate:.2f} | {compare:.2f} | {compare / validate:.2f} | {seconds(ask, 1):.2f} | {seconds(ask, 10):.3f}"


def main(folder):
    warnings.simplefilter("ignore")
    for table in (errors, searches, ranks, times):
        print(f"\n| Model | {table.__doc__} |\n" + "|---" * (table.__doc__.count("|") + 2) + "|")
        for title, (name, samples, divisor) in MODELS.items():
            images = np.load(folder / f"samples/{samples}.npz")["x"].astype("float32") / divisor
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                # The stock quantizer refuses these files. Cutting out the whole model adds the signature that it needs.
                model = tasks.cut.__wrapped__(folder / f"models/{name}.tflite", Path(scratch, "float.tflite"), [], [])
                rows = list(table(model, images, Path(scratch)))
            print(*(f"| {title} | {row} |" for row in rows), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
