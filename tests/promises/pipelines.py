"""Random pipelines: the build file that declares one, and a plain Python model of what it must leave."""

from hashlib import md5
from typing import NamedTuple

from scratch import PRELUDE

SOURCES = {
    "declared": ["fixed/0", "fixed/1", "fixed/2"],
    "undeclared": ["notes/0", "notes/1", "notes/2"],
    "glob": ["src/0.txt", "src/1.txt", "src/2.txt", "src/other.md"],
    "folder": ["tree/0", "tree/1", "tree/deep/0", "tree/deep/1"],
}
HELPER = "FACTOR = {1}\n\ndef first():\n    return 'first {0}'\n\ndef second():\n    return str(FACTOR * 2)\n"
PREAMBLE = """
import subprocess
import helper
from hashlib import md5

LEVEL = param("level", 0)

def digest(parts):
    return md5("".join(parts).encode()).hexdigest()

def maybe(path):
    return Path(path).read_text() if os.path.exists(path) else ""

def named(files):
    return "".join(f"{file}\\n{file.read_text()}" for file in sorted(files, key=str) if file.is_file())

def locked(path):
    if not os.path.exists(path):
        Path(path).write_text("pinned\\n")
    return Path(path).read_text()

def copied(work, path):
    # This incremental tool trusts file times, and so misses some edits.
    work.mkdir(exist_ok=True)
    if not (work / "copy").exists() or (work / "copy").stat().st_mtime_ns <= os.stat(path).st_mtime_ns:
        (work / "copy").write_text(Path(path).read_text())
    return (work / "copy").read_text()

@task
def piece(text, target):
    target.write_text(text)

@task
def join(pieces):
    return "".join(piece.read_text() for piece in pieces)
"""


class Task(NamedTuple):
    id: str  # names its files
    name: str
    command: bool
    makes: str  # file, site (files in a shared folder), value, handles, mirror (takes Changes)
    reads: tuple  # pairs of a kind and what is read
    salt: int
    side: bool  # it also writes a file that it does not declare
    blunt: bool  # its result ignores what it reads, so changes stop here
    policy: str = ""  # "always" or "uncached". Such a task also leaves a stamp, with bytes that no other run makes.
    logs: bool = False  # it appends to a log that all share


def random_task(random, id, name, earlier):
    makes = random.choice(["file", "file", "site", "site", "value", "value", "handles", "mirror"])
    reads = [
        ("undeclared", random.choice(SOURCES["undeclared"])),
        ("helper", random.choice(["first", "second"])),
        *[(kind, "") for kind in ("listing", "link", "variable", "script", "parameter")],
        ("lock", f"locks/{id}.lock"),
    ]
    if makes != "mirror":
        reads += [("declared", random.choice(SOURCES["declared"])), ("glob", ""), ("folder", "")]
        reads += [("state", random.choice(SOURCES["declared"]))]
    chosen = random.sample(reads, random.randint(1, 3))
    for other in random.sample(earlier, min(len(earlier), random.randint(0, 2))) if makes != "mirror" else ():
        chosen.append((random.choice(["handle", "path", "side"]), other))
    command = makes in ("file", "site", "value") and random.random() < 0.55
    side = makes in ("file", "site") and random.random() < 0.4
    policy = random.choice(["", "", "", "", "always", "uncached"]) if makes in ("file", "site", "value") else ""
    policy = "" if command and makes == "value" and policy == "always" else policy  # That would be an effect.
    blunt, logs = random.random() < 0.15, random.random() < 0.3
    return Task(id, name, command, makes, tuple(chosen), random.randrange(3), side, blunt, policy, logs)


def _digest(text):
    return md5(text.encode()).hexdigest()


class Pipeline:
    def __init__(self):
        self.tasks = {}  # by id, each after those it reads
        self.files = {}  # the user's
        self.helper = [0, 0]
        self.spice = None
        self.imports = ""  # further lines for the top of the build file
        self.link, self.flavour, self.level, self.comments = "notes/0", None, 0, 0

    def reads_of(self, task):
        """Return what a task reads, given what the tasks before it have since become."""
        found = []
        for kind, what in task.reads:
            if kind not in ("handle", "path", "side"):
                found.append((kind, what))
            elif other := self.tasks.get(what):
                if kind == "side" and other.side or kind == "path" and other.makes == "file":
                    found.append((kind, what))
                else:
                    found.append(({"file": "handle", "site": "site", "mirror": "site"}.get(other.makes, "value"), what))
        return found

    def closure(self, id):
        above = (self.closure(what) for _, what in self.reads_of(self.tasks[id]) if what in self.tasks)
        return {id}.union(*above)

    def sources(self):
        comments = "# a remark\n" * self.comments
        tasks = "\n".join(map(self._declaration, self.tasks.values()))
        return {
            **self.files,
            "season.sh": 'printf %s "$SPICE"\n',
            "helper.py": comments + HELPER.format(*self.helper),
            "ensuefile.py": comments + PRELUDE + self.imports + PREAMBLE + tasks,
        }

    def _declaration(self, task):
        arguments, lines, after = {}, [], []
        for index, (kind, what) in enumerate(self.reads_of(task)):
            argument, shell, python = _read(kind, what, name := f"a{index}", task.id)
            arguments |= {name: argument} if argument else {}
            lines.append(shell if task.command else python)
            after += [what] * (kind == "side")
        if task.makes == "file":
            arguments["target"] = f"out('build/{task.id}.txt')"
        elif task.makes in ("site", "mirror"):
            arguments["target"] = "out_dir('build/site')"
        if task.makes == "mirror":
            arguments["tree"] = "Path('tree')"
        has_stamp = task.policy and task.makes == "file"  # Otherwise the stamp is a by-product.
        if has_stamp:
            arguments["stamp"] = f"out('stamps/{task.id}')"
        given = ", ".join(f"{name}={value}" for name, value in arguments.items())
        policy = f"always={task.policy == 'always'}, cache={task.policy != 'uncached'}"
        options = f".options(name={task.name!r}, after=[{', '.join(after)}], {policy})"
        options += "['target']\n" if has_stamp else "\n"
        if task.command:
            return f"{task.id} = sh({_command(task, lines)!r}, {given}){options}"
        names = ", ".join([*arguments, *["changes: Changes"] * (task.makes == "mirror")])
        body = "\n    ".join(_body(task, lines))
        return f"@task\ndef do_{task.id}({names}):\n    {body}\n\n{task.id} = do_{task.id}({given}){options}"

    def evaluate(self):
        """Return by id what each task reads, its result, and the files that it leaves."""
        seen, results, made = {}, {}, {}
        for id, task in self.tasks.items():
            seen[id] = [self._text(kind, what, results, made) for kind, what in self.reads_of(task)]
            text = results[id] = _digest(f"{task.salt}\n" + "".join(seen[id] * (not task.blunt)))
            made[id] = {f"build/{id}.side": text} if task.side else {}
            if task.makes == "file":
                made[id][f"build/{id}.txt"] = text
            elif task.makes == "site":
                made[id] |= {f"build/site/{id}-{end}": text for end in ("index", "page" + text[0])}
            elif task.makes == "handles":
                made[id] = {f"build/{id}.piece{text[at]}{at}": text[at] for at in (0, 1)}
                results[id] = text[:2]
            elif task.makes == "mirror":
                tree = {path.replace("/", "_"): data for path, data in self.files.items() if path.startswith("tree/")}
                made[id] = {f"build/site/{id}-{name}": text + _digest(data) for name, data in tree.items()}
        return seen, results, made

    def _text(self, kind, what, results, made):
        files = self.files
        if kind == "lock":
            return files.get(what, "pinned\n")
        if kind == "script":
            return self.spice or ""
        if kind in ("declared", "undeclared", "link", "state"):
            return files.get(what or self.link, "")
        if kind in ("glob", "folder"):
            chosen = (path for path in sorted(files) if (path[-4:] == ".txt" if kind == "glob" else path[:4] == "tree"))
            return "".join(f"{path}\n{files[path]}" for path in chosen)
        if kind == "listing":
            return "".join(path[6:] + "\n" for path in sorted(files) if path.startswith("notes/"))
        if kind == "helper":
            return f"first {self.helper[0]}" if what == "first" else str(self.helper[1] * 2)
        if kind == "site":
            return "".join(text for path, text in sorted(made[what].items()) if path.startswith("build/site/"))
        return {"variable": self.flavour or "", "parameter": str(self.level)}.get(kind, results.get(what))


def _read(kind, what, name, id):
    """Return the argument for one read, if it has one, and how a command and a function do it."""
    leaf, each = "{" + name + "}", 'do echo "$f"; cat "$f"; done'
    whole = f"cat {leaf}", f"{name}.read_text()"
    if kind in ("undeclared", "link"):
        path = what or "current"
        return "", f"if [ -e {path} ]; then cat {path}; fi", f"maybe({path!r})"
    return {
        "declared": (f"Path({what!r})", *whole),
        "path": (f"Path('build/{what}.txt')", *whole),
        "handle": (what, *whole),
        "side": ("", f"cat build/{what}.side", f"maybe('build/{what}.side')"),
        "value": (what, f"printf %s {leaf}", name),
        "site": (what, f"cat {leaf}/{what}-*", f"''.join(map(maybe, sorted({name}.glob('{what}-*'))))"),
        "glob": ("glob('src/*.txt')", f"for f in {leaf}; {each}", f"named({name})"),
        "folder": (
            "Path('tree')",
            f"for f in $(find {leaf} -type f | LC_ALL=C sort); {each}",
            f"named({name}.rglob('*'))",
        ),
        "listing": ("", "ls notes", "''.join(one + '\\n' for one in sorted(os.listdir('notes')))"),
        "helper": ("", f"python -c 'import helper; print(end=helper.{what}())'", f"helper.{what}()"),
        "variable": ("", 'printf %s "$FLAVOUR"', "os.environ.get('FLAVOUR', '')"),
        "script": ("", "sh season.sh", "subprocess.check_output(['sh', 'season.sh'], text=True)"),
        "lock": ("", f"test -e {what} || echo pinned > {what}; cat {what}", f"locked({what!r})"),
        "state": (
            f"state('work/{id}')",
            f"mkdir -p {leaf}; test {leaf}/copy -nt {what} || cp {what} {leaf}/copy; cat {leaf}/copy",
            f"copied({name}, {what!r})",
        ),
        "parameter": ("LEVEL", f"printf %s {leaf}", f"str({name})"),
    }[kind]


def _command(task, reads):
    reading = f"( {'; '.join(reads or [':'])} ){' > /dev/null' * task.blunt}"
    # A file is written in two halves, so that a kill can fall between them.
    writing = {
        "file": "printf %s ${t:0:9} > {target}; printf %s ${t:9} >> {target}",
        "site": f"for end in index page${{t:0:1}}; do printf %s $t >> {{target}}/{task.id}-$end; done",
        "value": "echo $t",
    }[task.makes]
    side = f"printf %s $t > build/{task.id}.side; " * task.side
    side += f"echo stamp $RANDOM$RANDOM$RANDOM > stamps/{task.id}; " * bool(task.policy)
    side += f"echo {task.id} >> runs.log; " * task.logs
    return f"t=$( (echo {task.salt}; {reading}) | md5sum); t=${{t:0:32}}; {side}{writing}"


def _body(task, reads):
    yield f"read = [{', '.join(reads)}]"
    yield f"text = digest(['{task.salt}\\n'{'' if task.blunt else ', *read'}])"
    if task.side:
        yield f"Path('build/{task.id}.side').write_text(text)"
    if task.policy:
        yield f"Path('stamps/{task.id}').write_text('stamp ' + os.urandom(8).hex())"
    if task.logs:
        yield f"with open('runs.log', 'a') as log: print({task.id!r}, file=log)"
    if task.makes == "file":
        yield "target.write_text(text)"
    elif task.makes == "site":
        yield f"for end in ('index', 'page' + text[0]): (target / f'{task.id}-{{end}}').write_text(text)"
    elif task.makes == "value":
        yield "return text"
    elif task.makes == "handles":
        yield f"return join([piece(text[at], out(f'build/{task.id}.piece{{text[at]}}{{at}}')) for at in (0, 1)])"
    else:
        copy = f"(target / ('{task.id}-' + str(file).replace('/', '_')))"
        yield f"for file in changes.removed: {copy}.unlink()"
        yield f"for file in [*changes.added, *changes.modified]: {copy}.write_text(text + digest([file.read_text()]))"
