"""Ten element-wise steps on a large array: Ensue against joblib.Memory and against a warm hand-written jax.jit.
Then a loop that passes an op a new number in each round, against one that passes the same.

python benchmarks/tensors.py [MEGABYTES [REPEATS]]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ENSUE = str(Path(sys.executable).with_name("ensue"))
STEPS = "a * 1.5|a + 2|xp.abs(a)|xp.sqrt(a)|a - 1|a * a|xp.tanh(a)|a / 3|xp.maximum(a, 0.01)|1 - a".split("|")
CHAIN = "".join(f"step{number}(" for number in reversed(range(len(STEPS)))) + "{}" + ")" * len(STEPS)


def functions(decorator):
    return "".join(f"{decorator}\ndef step{number}(a):\n    return {body}\n" for number, body in enumerate(STEPS))


BUILD_FILE = f"""
import jax.numpy as xp
from ensue import out, tensor
{functions("@tensor.op")}
tensor.save({CHAIN.format('tensor.load("x.npy")')}, out("ensue.npy"))
"""
JOBLIB = f"""
import joblib
import numpy as xp
memory = joblib.Memory("joblib-cache", verbose=0)
{functions("@memory.cache")}
xp.save("joblib.npy", {CHAIN.format('xp.load("x.npy")')})
"""
BY_HAND = f"""
import sys
import jax
import jax.numpy as xp
import numpy as np
{functions("")}
program = jax.jit(lambda a: {CHAIN.format("a")})
for _ in sys.stdin:
    np.save("jit.npy", program(np.load("x.npy")))
    print(flush=True)
"""
LOOP = """
import jax
import jax.numpy as jnp
import numpy as np
from ensue import param, tensor

@tensor.op(keep=True)
def epoch(layers, x, rate):
    def loss(layers):
        hidden = x
        for w in layers:
            hidden = jax.nn.gelu(jax.nn.standardize(hidden @ w))
        return jnp.mean(hidden**2)

    return [w - rate * slope for w, slope in zip(layers, jax.grad(loss)(layers))]

random = np.random.default_rng(0)
layers, x = list(random.random((8, 32, 32), "float32")), random.random((64, 32), "float32")
for number in range(30):
    layers = epoch(layers, x, 0.1 * param("decay", 1.0) ** number).options(name=f"epoch{number}")
"""


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def median_seconds(action, repeats, before=lambda: None):
    times = []
    for _ in range(repeats):
        before()
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def megabytes_in(*folders):
    return sum(file.stat().st_size for folder in folders for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def measure(megabytes, repeats):
    random = np.random.default_rng(0)

    def new_input():
        np.save("x.npy", random.random(megabytes * 250_000, "float32"))
        os.sync()  # so that neither side pays for the other's writes

    def ensue():
        run(ENSUE, "run")

    def joblib():
        run(sys.executable, "with_joblib.py")

    Path("ensuefile.py").write_text(BUILD_FILE)
    Path("with_joblib.py").write_text(JOBLIB)
    new_input()
    rows = [("First run, s", "joblib", median_seconds(ensue, 1), median_seconds(joblib, 1))]
    np.testing.assert_allclose(np.load("ensue.npy"), np.load("joblib.npy"), atol=1e-5)
    rows.append(("Stored, MB", "joblib", megabytes_in("cache", ".ensue"), megabytes_in("joblib-cache")))
    ensue()
    rows.append(("No-op, s", "joblib", median_seconds(ensue, repeats), median_seconds(joblib, repeats)))

    def clean_input():
        run("rm", "-r", "joblib-cache")
        new_input()

    fresh = median_seconds(ensue, repeats, new_input), median_seconds(joblib, repeats, clean_input)
    rows.append(("Fresh input, s", "joblib", *fresh))

    run(ENSUE, "daemon", "start")
    try:
        median_seconds(ensue, 1, new_input)
        warm = median_seconds(ensue, repeats, new_input)
    finally:
        run(ENSUE, "daemon", "stop")
    with subprocess.Popen([sys.executable, "-c", BY_HAND], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def by_hand():
            os.write(process.stdin.fileno(), b"\n")
            assert process.stdout.readline()

        by_hand()
        rows.append(("Fresh input with the daemon, s", "warm jit", warm, median_seconds(by_hand, repeats, new_input)))
    return rows


def loop_seconds(folder, decay):
    """Time thirty epochs from an empty cache."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    os.environ["ENSUE_CACHE_DIR"] = os.path.abspath("cache")
    Path("ensuefile.py").write_text(LOOP)
    return median_seconds(lambda: run(ENSUE, "run", f"decay={decay}"), 1)


def main(megabytes=200, repeats=3):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ENSUE_CACHE_DIR"] = f"{folder}/cache"
        rows = measure(megabytes, repeats)
        loops = loop_seconds(folder, 0.9), loop_seconds(folder, 1.0)
        rows.append(("Thirty small epochs, each with its own rate, s", "one rate", *loops))
    print(f"| Ten steps on {megabytes} MB | Against | Ensue | The other | Ratio |\n|---|---|---|---|---|")
    for case, rival, ours, theirs in rows:
        print(f"| {case} | {rival} | {ours:.4g} | {theirs:.4g} | {ours / theirs:.3f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
