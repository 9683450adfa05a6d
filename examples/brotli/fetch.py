"""Fetches Brotli's C sources from its source distribution on PyPI: `python fetch.py DIR`."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "1.2.0"


def fetch(folder: Path) -> None:
    """Make `folder`, with common/, dec/, enc/, include/ and tools/ in it."""
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=brotli"]
        subprocess.run([*pip, "--dest", scratch, f"brotli=={VERSION}"], check=True)
        with tarfile.open(f"{scratch}/brotli-{VERSION}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
            archive.extractall(scratch)
        # The folder appears whole or not at all, so an interrupted fetch is simply done again.
        shutil.copytree(f"{scratch}/brotli-{VERSION}/c", f"{folder}.part", dirs_exist_ok=True)
        Path(f"{folder}.part").rename(folder)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
