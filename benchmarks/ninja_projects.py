"""Build real projects with `ensue-ninja` and with Ninja, compare their bytes, and print Markdown tables.

    python benchmarks/ninja_projects.py FOLDER --cmake 'NAME -DOPTION=ON' --meson NAME --wheel NAME

Each NAME is a checkout in FOLDER, which is only read, and the words after it go to the generator or to `pip wheel`.
Ninja, ccache and the generators must be on PATH. The two tools take turns at one path, so that their outputs can be
compared. The exit status is 1 if any bytes differ, or if a project's tests fail.
"""

import argparse
import hashlib
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(sys.executable).parent
OURS, PEER = str(SCRIPTS / "ensue-ninja"), shutil.which("ninja")
EDGES_PER_FOLDER = 100
COMMENT = "\n/* Edit {number}. */\n"
# Unlike a comment, this changes every object that includes the header.
DEFINITION = """
#ifndef BRANCH
#define BRANCH "b"
static const char branch[] __attribute__((used)) = BRANCH;
#endif
"""


class Project(NamedTuple):
    kind: str  # cmake, meson or wheel
    source: Path
    options: list[str]


class Row(NamedTuple):
    project: str
    work: str
    ours: float
    peer: float
    target: float


class Place:
    """A folder in which one tool works, with caches of its own. It is removed afterwards."""

    def __init__(self, root, program):
        self.root, self.program = root, program
        self.env = {name: text for name, text in os.environ.items() if not name.startswith(("ENSUE_", "CCACHE_"))}
        self.env.pop("MAKEFLAGS", None)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env.update(NINJA=program, SOURCE_DATE_EPOCH="1700000000", CC="cc", CXX="c++")
        self.env.update(ENSUE_CACHE_DIR=str(root / "cache"), CCACHE_DIR=str(root / "ccache"))

    def __enter__(self):
        self.root.mkdir()
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.root)

    def call(self, folder, *argv):
        """Return what a command printed. The benchmark ends if it fails."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(argv, cwd=folder, env=self.env, text=True, errors="replace", **streams)
        if done.returncode:
            sys.exit(f"{shlex.join(map(str, argv))} failed in {folder}:\n{done.stdout[-4000:]}")
        return done.stdout

    def timed(self, folder, *argv):
        began = time.perf_counter()
        self.call(folder, *argv)
        return time.perf_counter() - began

    def checkout(self, project, name):
        return shutil.copytree(project.source, self.root / name, symlinks=True, ignore=shutil.ignore_patterns(".git"))

    def configure(self, project, source, *more):
        if project.kind == "meson":
            return self.timed(source, "meson", "setup", "_build", "--buildtype=release", *project.options)
        chosen = [f"-DCMAKE_MAKE_PROGRAM={self.program}", "-DCMAKE_BUILD_TYPE=Release", *more]
        return self.timed(source, "cmake", "-B", "_build", "-G", "Ninja", *chosen, *project.options)

    def configure_with_ccache(self, project, source):
        """CMake also gets the flags that `ensue-ninja` advises for a second checkout. Meson needs none."""
        if project.kind == "meson":
            self.env.update(CC="ccache cc", CXX="ccache c++")
        more = ["-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
        for language in ("C", "CXX"):
            more += [f"-DCMAKE_{language}_COMPILER_LAUNCHER=ccache"]
            more += [f"-DCMAKE_{language}_FLAGS=-ffile-prefix-map={source}=."]
        self.configure(project, source, *more)

    def build(self, source):
        return self.timed(source / "_build", self.program)


def built_files(place, source):
    """Return the digest of each file that an edge of the default targets declares."""
    build = source / "_build"
    rules = dict(line.rsplit(": ", 1) for line in place.call(build, PEER, "-t", "targets", "all").splitlines())
    made = [path for path, rule in rules.items() if rule not in ("phony", "RERUN_CMAKE", "REGENERATE_BUILD")]
    return {path: hashlib.sha256((build / path).read_bytes()).digest() for path in made if (build / path).is_file()}


def users_of_headers(place, source):
    """Return the sources that include each of the project's own headers. Ninja must have built the project."""
    users = {}
    for block in place.call(source / "_build", PEER, "-t", "deps").strip().split("\n\n"):
        compiled, *read = [(source / "_build" / line.strip()).resolve() for line in block.splitlines()[1:]]
        for path in read:
            if path.suffix in (".h", ".hpp") and path.is_relative_to(source) and "_build" not in path.parts:
                users.setdefault(path.relative_to(source), []).append(compiled.relative_to(source))
    return users


def switch_back(place, source, files):
    """Build other versions of some files, and return the time to build the first again. Git would write them so too."""
    first, times = {source / path: (source / path).read_bytes() for path in files}, []
    for _ in range(3):
        for ending in (DEFINITION.encode(), b""):
            for path, text in first.items():
                path.write_bytes(text + ending)
            seconds = place.build(source)
        times.append(seconds)
    return statistics.median(times)


def edit_comments(place, source, files):
    times = []
    for number in range(3):
        for path in files:
            with open(source / path, "a") as file:
                file.write(COMMENT.format(number=number))
        times.append(place.build(source))
    return statistics.median(times)


def restored_share(place, project, configure):
    second = place.checkout(project, "second")
    configure(project, second)
    said = place.call(second / "_build", OURS, "-d", "stats")
    executed, restored = (int(re.search(rf"^{name}\s+(\d+)", said, re.M)[1]) for name in ("executed", "restored"))
    return f"{restored} of {restored + executed}"


class Benchmark:
    def __init__(self, scratch, only_checks):
        self._root, self._only_checks = scratch / "work", only_checks
        self.rows = []
        self.checks = []
        self.has_differences = False

    def _compare(self, name, ours, theirs, *more):
        differing = sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))
        self.has_differences |= bool(differing) or not ours
        same = f"differ: {', '.join(differing[:5])}" if differing else f"all {len(ours)}"
        self.checks.append(f"| {' | '.join([name, same, *more])} |")

    def files_to_edit(self, users):
        """Choose the header that most sources include."""
        return [max(users, key=lambda header: len(users[header]))]

    def generated(self, project):
        name = project.source.name
        with Place(self._root, PEER) as place:
            source = place.checkout(project, "first")
            peer_configure, peer_cold = place.configure(project, source), place.build(source)
            theirs, edited = built_files(place, source), self.files_to_edit(users_of_headers(place, source))
        with Place(self._root, OURS) as place:
            source = place.checkout(project, "first")
            self.rows.append(Row(name, "Configure", place.configure(project, source), peer_configure, 2))
            self.rows.append(Row(name, "Cold build", place.build(source), peer_cold, 1.15))
            ours = built_files(place, source)
            if self._only_checks:
                said = place.call(source / "_build", OURS, "test")
                found = re.search(r"Ok: +(\d+)|0 tests failed out of (\d+)", said)
                return self._compare(name, ours, theirs, f"{found[1] or found[2]} pass")
            restored, switch = restored_share(place, project, place.configure), switch_back(place, source, edited)
        self._compare(name, ours, theirs, restored, self._with_ccache(project, edited, switch))

    def _with_ccache(self, project, edited, our_switch):
        """Return the share of edges that a second checkout restores with the advised flags."""
        name = project.source.name
        with Place(self._root, PEER) as place:
            source = place.checkout(project, "first")
            place.configure_with_ccache(project, source)
            place.build(source)
            peer_switch, peer_edit = switch_back(place, source, edited), edit_comments(place, source, edited)
        with Place(self._root, OURS) as place:
            source = place.checkout(project, "first")
            place.configure_with_ccache(project, source)
            place.build(source)
            restored = restored_share(place, project, place.configure_with_ccache)
            our_edit = edit_comments(place, source, edited)
        self.rows.append(Row(name, "Switch back, against a warm ccache", our_switch, peer_switch, 0.5))
        self.rows.append(Row(name, "A comment in a header, both with ccache", our_edit, peer_edit, 1.3))
        return restored

    def wheel(self, project, python):
        seconds, members, tests = {}, {}, ""
        for program in (PEER, OURS):
            with Place(self._root, program) as place:
                source, unpacked = place.checkout(project, "first"), place.root / "unpacked"
                # A fixed build folder, since its path may end up in the files. Each back end ignores the other's words.
                words = ["--no-deps", "--no-build-isolation", "-w", place.root, f"-Cbuild-dir={source}/_build"]
                place.env["CMAKE_ARGS"] = f"-GNinja -DCMAKE_MAKE_PROGRAM={program}"
                seconds[program] = place.timed(source, python, "-m", "pip", "wheel", *words, *project.options, ".")
                if (source / "_build/.ensue").is_dir() != (program == OURS):
                    sys.exit(f"{project.source.name} was not built by {program}")
                with zipfile.ZipFile(next(place.root.glob("*.whl"))) as wheel:
                    members[program] = {name: wheel.read(name) for name in wheel.namelist()}
                    wheel.extractall(unpacked)
                if self._only_checks and program == OURS:
                    shutil.copytree(source / "tests", unpacked / "tests")
                    said = place.call(unpacked, python, "-m", "pytest", "-q", "tests")
                    tests = re.search(r"(\d+) passed", said)[1] + " pass"
        self.rows.append(Row(project.source.name, "`pip wheel`", seconds[OURS], seconds[PEER], 1.15))
        self._compare(project.source.name, members[OURS], members[PEER], tests)

    def idle(self, edges):
        seconds = {}
        for program in (PEER, OURS):
            with Place(self._root, program) as place:
                folder = place.root / "project"
                write_manifest(folder, edges)
                place.call(folder, program)
                if "no work to do" not in place.call(folder, program):
                    sys.exit(f"{program} found work to do")
                seconds[program] = statistics.median(place.timed(folder, program) for _ in range(9))
        self.rows.append(Row(f"{edges:,} edges", "Nothing to do", seconds[OURS], seconds[PEER], 1))

    def repeated_do(self):
        """Return the time of a repeated `ensue do`, and that of its command alone."""
        command = ["cc", "-O2", "main.c", "-o", "main"]
        with Place(self._root, OURS) as place:
            folder = place.root / "project"
            folder.mkdir()
            (folder / "main.c").write_text('#include <stdio.h>\nint main(void) { puts("hello"); }\n')
            ours = [place.timed(folder, SCRIPTS / "ensue", "do", *command) for _ in range(10)]
            return statistics.median(ours[1:]), place.timed(folder, *command)


def write_manifest(folder, edges):
    """Each edge copies a source of its own, apart from the last in each folder, which joins those copies."""
    lines = ["rule join", "  command = cat $in > $out"]
    for part in range(edges // EDGES_PER_FOLDER):
        (folder / f"src/{part}").mkdir(parents=True)
        names = [f"{part}/{number}.txt" for number in range(EDGES_PER_FOLDER - 1)]
        for name in names:
            (folder / "src" / name).write_text(name)
            lines.append(f"build out/{name}: join src/{name}")
        lines.append(f"build out/{part}.txt: join " + " ".join(f"out/{name}" for name in names))
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for kind in ("cmake", "meson", "wheel"):
        parser.add_argument(f"--{kind}", action="append", default=[], metavar="'NAME [OPTION…]'")
    parser.add_argument("--python", default=sys.executable, help="one that has what the wheels need to build and test")
    parser.add_argument("--edges", type=int, default=30_000, help="of the generated manifest; 0 leaves it out")
    parser.add_argument("--check", action="store_true", help="only build, compare bytes and run the projects' tests")
    return parser.parse_args()


def projects_in(given):
    for kind in ("cmake", "meson", "wheel"):
        for name, *options in map(shlex.split, getattr(given, kind)):
            yield Project(kind, given.folder.resolve() / name, options)


def measure(benchmark, given):
    for project in projects_in(given):
        if project.kind == "wheel":
            benchmark.wheel(project, given.python)
        else:
            benchmark.generated(project)


def main():
    given = arguments()
    if not PEER:
        sys.exit("ninja is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch).resolve(), given.check)
        measure(benchmark, given)
        if given.edges and not given.check:
            benchmark.idle(given.edges)
        if not given.check:
            print("| Project | Work | Ensue | Ninja | Ratio | Target |\n|---|---|---|---|---|---|")
            for name, work, ours, peer, target in benchmark.rows:
                print(f"| {name} | {work} | {ours:.3f} s | {peer:.3f} s | {ours / peer:.2f} | {target} |")
            ours, alone = benchmark.repeated_do()
            print(f"| One C file | A repeated `ensue do` (by hand: {alone:.3f} s) | {ours:.3f} s | | | 0.05 s |\n")
    more = ["Its tests"] if given.check else ["Restored in a second checkout", "… with the advised flags"]
    print(f"| Project | Files with Ninja's bytes | {' | '.join(more)} |\n" + "|---" * (2 + len(more)) + "|")
    print("\n".join(benchmark.checks))
    sys.exit(benchmark.has_differences)


if __name__ == "__main__":
    main()
