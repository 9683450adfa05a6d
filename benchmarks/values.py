"""Time fingerprinting, storing and loading values, beside pickle and one pass of BLAKE3. Prints a Markdown table."""

import pickle
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from blake3 import blake3

from ensue.values import load, pack


def best(function):
    rounds = max(1, int(0.02 / timeit.timeit(function, number=1)))
    return f"{1000 * min(timeit.repeat(function, number=rounds, repeat=3)) / rounds:.3g}"


def pickle_and_hash(value):
    buffers = []
    hasher = blake3(pickle.dumps(value, 5, buffer_callback=buffers.append))
    for buffer in buffers:
        hasher.update(buffer.raw().cast("B"))


def main(megabytes):
    n = 1_000_000
    values = {
        "small dict": lambda: {"loss": 0.5, "steps": [1, 2, 3], "name": "a"},
        "1M floats": lambda: [i / 3 for i in range(n)],
        "1M strings": lambda: [f"word{i}" for i in range(n)],
        "100k records": lambda: [{"id": i, "name": f"n{i}", "x": i / 3} for i in range(n // 10)],
        "100k nested records": lambda: [{"id": i, "tags": ["a", i]} for i in range(n // 10)],
        "frame, 1M rows": lambda: pd.DataFrame({"x": np.arange(n) / 3, "s": [f"w{i}" for i in range(n)]}),
        f"{megabytes} MB array": lambda: np.ones(megabytes * n // 8),
    }
    print("| Value | pack, ms | pickle and hash, ms | load, ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "value")
        for name, make in values.items():
            value = make()
            with path.open("wb") as file:
                file.writelines(pack(value).chunks)
            steps = partial(pack, value), partial(pickle_and_hash, value), partial(load, str(path))
            print(f"| {name} | {' | '.join(map(best, steps))} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
