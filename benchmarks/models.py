"""Set quantizing and comparing TFLite models beside ai-edge-quantizer's own. Prints Markdown tables.

    python benchmarks/models.py FOLDER [errors] [searches] [ranks] [times]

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

from ensue.models import formats, tasks
from ensue.models.options import Preprocessing, QuantizeOptions
from ensue.models.tflite import flatbuffer

MODELS = {"ResNet": ("pretrainedResnet", "crops32", 1), "Person detector": ("vww_96_float", "crops96", 255)}
SPLITS = {
    "even": (np.s_[::2], np.s_[1::2]),
    "odd": (np.s_[1::2], np.s_[::2]),
    "first half": (np.s_[:100], np.s_[100:]),
    "second half": (np.s_[100:], np.s_[:100]),
}
LOCAL = ("int-per-layer", "float-per-layer")
RANDOM_SPLITS = 20


def ours(model, images, to, max_error=None):
    calibration = tasks.calibrate.__wrapped__(model, images, Preprocessing(), max_error is not None)
    options = QuantizeOptions(max_error=max_error)
    report = tasks.apply_recipe.__wrapped__(model, images, Preprocessing(), calibration, options)
    to.write_bytes(report["content"])
    return report


def answers(model, images):
    return tasks.run.__wrapped__(model, images, Preprocessing(), None, None, False)


def compared(model, quantized, images, mode):
    return tasks.compare.__wrapped__(model, quantized, images, Preprocessing(), None, mode, None)["layers"]


def feeds(model, images):
    (name,) = tasks.inspect.__wrapped__(model)["signatures"][0]["inputs"]
    return {"serving_default": [{name: image[None]} for image in images]}


def stock(model, images, to):
    quantizer = Quantizer(str(model), recipe.static_wi8_ai8())
    to.write_bytes(quantizer.quantize(quantizer.calibrate(feeds(model, images))).quantized_model)
    return to


def mse(model, quantized, images):
    return np.mean((answers(model, images) - answers(quantized, images)) ** 2)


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
        stock(model, images[seen], scratch / "stock.tflite")
        ours(model, images[seen], scratch / "ours.tflite")
        peer, own = (mse(model, scratch / f"{name}.tflite", images[unseen]) for name in ("stock", "ours"))
        yield f"{split} | {peer:.2e} | {own:.2e} | {own / peer:.2f}"


def searches(model, images, scratch):
    """`--max-error` | Splits | Met | Of those, above it unseen | Worst error unseen | Median layers in float"""
    for bound in (0.03, 0.01):
        unseen_errors, floats = [], []
        for split in range(RANDOM_SPLITS):
            seen, unseen = np.split(np.random.default_rng(split).permutation(images), 2)
            report = ours(model, seen, scratch / "q.tflite", bound)
            if report["bound"]["met"]:
                unseen_errors.append(mse(model, scratch / "q.tflite", unseen) / answers(model, unseen).var(0).mean())
                floats.append(len(report["float_layers"]))
        above = sum(error > bound for error in unseen_errors)
        yield f"{bound} | {RANDOM_SPLITS} | {len(floats)} | {above} | {max(unseen_errors):.4f} | {np.median(floats):g}"


def ranks(model, images, scratch):
    """Scale spoiled | Layers | First in `int-per-layer` | First in `float-per-layer`"""
    sound, spoiled = scratch / "q.tflite", scratch / "spoiled.tflite"
    ours(model, images, sound)
    layers = [layer for layer in formats.load(sound).layers if layer.weighted]
    for which, factor in (("output", 16), ("output", 0.125), ("weights", 2)):
        hits = dict.fromkeys(LOCAL, 0)
        for layer in layers:
            copy = formats.load(sound)
            grid = copy.graph.tensors[layer.outputs[0] if which == "output" else layer.weighted.weights].quantization
            grid.scale = grid.scale * np.float32(factor)
            spoiled.write_bytes(flatbuffer.pack(copy.flat))
            for mode in LOCAL:
                first = min(compared(model, spoiled, images[::20], mode), key=lambda one: one["rank"])
                hits[mode] += first["quantized_name"] == copy.names[layer.outputs[0]]
        yield f"{which} × {factor} | {len(layers)} | {' | '.join(map(str, hits.values()))}"


def times(model, images, scratch):
    """`validate`, s | `compare`, s | Ratio | The command, s | Asking again, s"""
    rough, data, fed = stock(model, images, scratch / "q.tflite"), scratch / "samples.npz", feeds(model, images)
    np.savez(data, x=images)
    quantizer = Quantizer(str(model), previous_quantized_model=str(rough))
    validate = min(seconds(partial(quantizer.validate, fed, num_threads=threads)) for threads in (1, 16))
    compare = seconds(partial(compared, model, rough, data, "whole-model"))
    command = [Path(sys.executable).with_name("ensue"), "model", "compare", model, rough, "--data", data]
    env = {**os.environ, "ENSUE_CACHE_DIR": str(scratch / "cache")}
    ask = partial(subprocess.run, command, env=env, check=True, capture_output=True)
    yield f"{validate:.2f} | {compare:.2f} | {compare / validate:.2f} | {seconds(ask, 1):.2f} | {seconds(ask, 10):.3f}"


def main(folder, wanted):
    warnings.simplefilter("ignore")
    for table in (errors, searches, ranks, times):
        if wanted and table.__name__ not in wanted:
            continue
        print(f"\n| Model | {table.__doc__} |\n" + "|---" * (table.__doc__.count("|") + 2) + "|")
        for title, (name, samples, divisor) in MODELS.items():
            images = np.load(folder / f"samples/{samples}.npz")["x"].astype("float32") / divisor
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                # The stock quantizer refuses these files. Cutting out the whole model adds the signature that it needs.
                model = tasks.cut.__wrapped__(folder / f"models/{name}.tflite", Path(scratch, "float.tflite"), [], [])
                rows = list(table(model, images, Path(scratch)))
            print(*(f"| {title} | {row} |" for row in rows), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
