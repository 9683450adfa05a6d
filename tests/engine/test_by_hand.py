"""Real scripts, run by hand, as commands and as functions, leave the same files, output and exit status."""

import re
import subprocess
import sys
import zipfile

import pytest

# Each is a module whose `main` writes into the folder that it is given.
SCRIPTS = {
    "multiprocessing": """
        import concurrent.futures, multiprocessing, os
        os.environ["STEP"] = "3"

        def remember(offset):
            global OFFSET
            OFFSET = offset

        def work(n):
            return n * int(os.environ["STEP"]) + OFFSET

        def main(folder):
            for method in ("fork", "spawn", "forkserver"):
                context = multiprocessing.get_context(method)
                with concurrent.futures.ProcessPoolExecutor(2, context, remember, [10]) as pool:
                    print(method, list(pool.map(work, range(3))), flush=True)
            multiprocessing.Process(target=(folder / "never joined").write_text, args=["late"]).start()
    """,
    "joblib": """
        import joblib

        def work(folder, n):
            return (folder / str(n)).write_text("x" * n)

        def main(folder):
            print(joblib.Parallel(n_jobs=2)(joblib.delayed(work)(folder, n) for n in range(4)))
    """,
    "logging": """
        import logging, logging.handlers, warnings
        logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")

        def main(folder):
            held = logging.handlers.MemoryHandler(100, target=logging.FileHandler(folder / "log"))
            logging.getLogger().addHandler(held)
            logging.info("kept until the end")
            logging.captureWarnings(True)
            warnings.warn_explicit("careful", UserWarning, "somewhere", 1)
    """,
    "atexit": """
        import atexit, weakref
        NOTES = {}

        @atexit.register
        def first():
            for path, text in NOTES.items():
                path.write_text(text)
                print("registered at import")

        def main(folder):
            atexit.register(print, "registered in main")
            weakref.finalize(main, (folder / "finalized").write_text, "yes")
            NOTES[folder / "note"] = "bye"
    """,
    "threads": """
        import concurrent.futures, threading, time
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        FIRST = POOL.submit(sum, [1, 2]).result()

        def late(path):
            threading.main_thread().join()
            path.write_text("late")
            print("the thread has finished")

        def main(folder):
            print(FIRST, POOL.submit(sum, [3, 4]).result())
            threading.Thread(target=late, args=[folder / "late"]).start()
            threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    """,
    "files left open": """
        import csv, ctypes, zipfile
        HELD = []

        class Tables:
            writer = None

        def main(folder):
            HELD.extend([open(folder / "a.txt", "w"), zipfile.ZipFile(folder / "a.zip", "w")])
            HELD[0].write("buffered")
            HELD[1].writestr("inner", "packed")
            Tables.writer = csv.writer(open(folder / "a.csv", "w"))
            Tables.writer.writerow([1, 2])
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(bytes(folder / "c"), b"w")))
            print("no newline", end="")
    """,
    "fork": """
        import os, sys

        def main(folder):
            if not os.fork():
                sys.exit(5)
            (folder / "status").write_text(str(os.waitstatus_to_exitcode(os.wait()[1])))
    """,
    "exit 0": "import sys\ndef main(folder):\n    (folder / 'a').write_text('a')\n    sys.exit(0)",
    "exit 3": "import atexit, sys\ndef main(folder):\n    atexit.register(print, 'bye')\n    sys.exit(3)",
    "exit text": "import sys\ndef main(folder):\n    (folder / 'a').write_text('a')\n    sys.exit('no input')",
    "exception": "def main(folder):\n    print('before')\n    raise KeyError('sample')",
}
BUILD_FILE = """
    import sys, tool

    @task
    def function(folder):
        tool.main(folder)

    function(out_dir("function"))
    sh("{python} -u start.py {folder}", python=sys.executable, folder=out_dir("command")).options(name="command")
"""


def contents(folder):
    def read(path):
        return zipfile.ZipFile(path).read("inner") if path.suffix == ".zip" else path.read_bytes()

    return {path.name: read(path) for path in folder.iterdir()}


def without_frames(text):
    """A traceback starts in another place each time."""
    return re.sub(r"^  .*\n", "", text, flags=re.M).strip()


@pytest.mark.parametrize("title", SCRIPTS)
def test_a_script_does_the_same_as_a_task(project, title):
    project.write("tool.py", SCRIPTS[title])
    project.write(
        "start.py", "import pathlib, sys, tool\nif __name__ == '__main__': tool.main(pathlib.Path(sys.argv[1]))"
    )
    project.declare(BUILD_FILE)
    (project / "hand").mkdir()
    by_hand = subprocess.run(
        [sys.executable, "-u", "start.py", "hand"],
        cwd=project.root,
        env=project.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert by_hand.stdout or contents(project / "hand")

    for name in ("command", "function"):
        build = project.build(name, status=min(by_hand.returncode, 1))
        assert contents(project / name) == contents(project / "hand")
        if by_hand.stdout:
            assert without_frames(project.ensue("log", name).stdout) == without_frames(by_hand.stdout)
        if by_hand.returncode == 3:
            assert re.search(r"exit status 3|sys\.exit\(3\)", build.stderr)
