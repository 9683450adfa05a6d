"""Fetches Brotli's C sources from its source distribution on PyPI: `python fetch.py DIR`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VERSION = "1.2.0"


def fetch(folder: Path) -> None:
    """Make `folder`, with common/, dec/, enc/, include/ and tools/ in it."""
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=brotli"]
        subprocess.run([*pip, "--dest", scratch, f"brotli=={VERSION}"], check=True)
        shutil.unpack_archive(f"{scratch}/brotli-{VERSION}.tar.gz", scratch, filter="data")
        # The folder appears whole or not at all, so an interrupted fetch is simply done again.
        shutil.copytree(f"{scratch}/brotli-{VERSION}/c", f"{folder}.part", dirs_exist_ok=True)
        Path(f"{folder}.part").rename(folder)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
