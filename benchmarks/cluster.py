"""Time 100 tasks of 0.2 s, on two cores here and on two Dask workers. Prints a Markdown table.

python benchmarks/cluster.py [REPEATS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distributed import LocalCluster

ENSUE = str(Path(sys.executable).with_name("ensue"))
BUILD_FILES = {
    "commands": """
from ensue import out, sh

for number in range(100):
    sh("sleep 0.2; echo {number} > {dst}", number=number, dst=out(f"build/{number}"))
""",
    "functions": """
import time
from ensue import task

@task
def nap(number):
    time.sleep(0.2)
    return number

for number in range(100):
    nap(number)
""",
}


def timed(build_file, words, **variables):
    """Return the seconds of a first run, with an empty cache, and of the run after it."""
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "project")).mkdir()
        (root / "ensuefile.py").write_text(build_file)
        env = {name: text for name, text in os.environ.items() if not name.startswith("ENSUE_")}
        env |= {"ENSUE_CACHE_DIR": f"{folder}/cache", **variables}
        seconds = []
        for expected in ("100 executed", "100 up to date"):
            began = time.perf_counter()
            done = subprocess.run([ENSUE, "run", *words], cwd=root, env=env, capture_output=True, text=True)
            seconds.append(time.perf_counter() - began)
            assert expected in done.stderr, done.stderr
        return seconds


def main(repeats):
    print("| 100 tasks of 0.2 s | Where | First run | Against `-j2` | Second run |\n|---|---|---|---|---|")
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", protocol="tcp://", dashboard_address=None
    ) as cluster:
        on_dask = ["--cluster", cluster.scheduler_address]
        places = {
            "here, `-j2`": (["-j2"], {}),
            "two workers": (on_dask, {}),
            "two workers, `shared_disk`": (on_dask, {"ENSUE_SHARED_DISK": "1"}),
        }
        for kind, build_file in BUILD_FILES.items():
            local = None
            for place, (words, variables) in places.items():
                runs = [timed(build_file, words, **variables) for _ in range(repeats)]
                first, second = map(statistics.median, zip(*runs, strict=True))
                local = local or first
                print(f"| {kind} | {place} | {first:.2f} s | {first / local:.2f}× | {second:.2f} s |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
