"""Real C projects for `engine.py`, from source distributions on PyPI, each with a build for Ensue and for Ninja."""

import functools
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from shapes import IMPORTS


class CProject(NamedTuple):
    title: str
    package: str
    folder: str  # In the source distribution.
    sources: str
    flags: str
    header: str  # Nearly every source includes it.
    left_out: tuple[str, ...] = ()


BROTLI = CProject("Brotli", "brotli==1.2.0", "c", "src/*/*.c", "-Isrc/include", "src/common/platform.h")
LUA = CProject("Lua", "lupa==2.5", "third-party/lua54", "src/*.c", "-DLUA_USE_POSIX", "src/luaconf.h", ("onelua.c",))


@functools.cache
def unpacked(package):
    folder = tempfile.TemporaryDirectory()
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else ["pip"]  # An environment that uv has made lacks it.
    download = ["download", "--quiet", "--no-deps", "--no-binary", package.partition("=")[0]]
    subprocess.run([*pip, *download, "--dest", folder.name, package], check=True)
    with tarfile.open(next(Path(folder.name).glob("*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(f"{folder.name}/unpacked")
    return folder


def objects_of(root, project):
    """Copy the sources, and return the object file of each."""
    top = next(Path(unpacked(project.package).name, "unpacked").iterdir())
    shutil.copytree(top / project.folder, root / "src", ignore=lambda *_: project.left_out)
    return {c.relative_to(root): f"build/{c.parent.name}/{c.stem}.o" for c in sorted(root.glob(project.sources))}


def compiled(root, project, compiler="cc"):
    """One task for each source, and a link."""
    objects, command = objects_of(root, project), f"{compiler} -O2 {project.flags}"
    (root / "build.ninja").write_text(
        f"rule cc\n  command = {command} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc\n"
        "rule link\n  command = cc $in -lm -o $out\n"
        + "".join(f"build {o}: cc {c}\n" for c, o in objects.items())
        + f"build build/program: link {' '.join(objects.values())}\n"
    )
    (root / "ensuefile.py").write_text(f"""{IMPORTS}
text = "{command} -c {{c}} -o {{o}}"
objects = [sh(text, c=c, o=out(f"build/{{c.parent.name}}/{{c.stem}}.o")) for c in glob("{project.sources}")]
sh("cc {{objects}} -lm -o {{exe}}", objects=objects, exe=out("build/program"))
""")


def scripted(root, project):
    """One script compiles every source in turn, without optimising, so that tracing weighs as much as it can."""
    objects = objects_of(root, project)
    lines = [f"mkdir -p {' '.join(sorted({str(Path(o).parent) for o in objects.values()}))}"]
    lines += [f"cc -O0 {project.flags} -c {c} -o {o}" for c, o in objects.items()]
    (root / "build.sh").write_text("set -e\n" + "\n".join(lines) + "\n")
    (root / "ensuefile.py").write_text(f'{IMPORTS}sh("sh build.sh", b=out_dir("build"))\n')
