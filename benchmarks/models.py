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
from pathlib import Path

import numpy as np
from ai_edge_quantizer import Quantizer, recipe

from ensue.models import tasks

MODELS = {"ResNet": ("pretrainedResnet", "crops32", 1), "Person detector": ("vww_96_float", "crops96", 255)}
SPLITS = {
    "even": (np.s_[::2], np.s_[1::2]),
    "odd": (np.s_[1::2], np.s_[::2]),
    "first half": (np.s_[:100], np.s_[100:]),
    "second half": (np.s_[100:], np.s_[:100]),
}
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


def measure(title, source, images, scratch):
    # The stock quantizer refuses these files as they are; cutting out the whole model adds the signature that it needs.
    model = tasks.cut.__wrapped__(source, scratch / "float.tflite", [], [])
    errors = []
    for split, (seen, unseen) in SPLITS.items():
        a, b = (mse(model, make(model, images[seen], scratch / "q.tflite"), images[unseen]) for make in (stock, ours))
        errors.append(f"| {title} | {split} | {a:.2e} | {b:.2e} | {b / a:.2f} |")

    rough, data, fed = stock(model, images, scratch / "q.tflite"), scratch / "samples.npz", feeds(model, images)
    np.savez(data, x=images)
    validate = min(
        seconds(
            lambda n=threads: Quantizer(str(model), previous_quantized_model=str(rough)).validate(fed, num_threads=n)
        )
        for threads in (1, 16)
    )
    compare = seconds(lambda: tasks.compare.__wrapped__(model, rough, data, None, "whole-model", "xnnpack"))
    command = [Path(sys.executable).with_name("ensue"), "model", "compare", model, rough, "--data", data]
    env = {**os.environ, "ENSUE_CACHE_DIR": str(scratch / "cache")}
    first, again = (
        seconds(lambda: subprocess.run(command, env=env, check=True, capture_output=True), rounds) for rounds in (1, 10)
    )
    timing = f"| {title} | {validate:.2f} | {compare:.2f} | {compare / validate:.2f} | {first:.2f} | {again:.3f} |"
    return errors, timing


def main(folder):
    results = []
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        warnings.simplefilter("ignore")
        for title, (model, samples, divisor) in MODELS.items():
            images = np.load(folder / f"samples/{samples}.npz")["x"].astype("float32") / divisor
            with tempfile.TemporaryDirectory() as scratch:
                results.append(measure(title, folder / f"models/{model}.tflite", images, Path(scratch)))
    print("| Model | Calibrated on | Stock MSE | Ensue MSE | Ratio |\n|---|---|---|---|---|")
    print(*(row for errors, _ in results for row in errors), sep="\n")
    print("\n| Model | `validate`, s | `compare`, s | Ratio | The command, s | Asking again, s |")
    print("|---|---|---|---|---|---|")
    print(*(timing for _, timing in results), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
