"""Generated build files, whole and damaged, mean to us what they mean to Ninja. NINJA_TEST_SEEDS asks for more."""

import contextlib
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue.ninja import dyndep, parser, targets
from ensue.ninja.errors import NinjaError
from ninja.parts import assert_same, load, ours, real, write

SEEDS = range(int(os.environ.get("NINJA_TEST_SEEDS", 150)))
NAMES = ["a", "b", "x.y", "c-d", "description", "depfile", "rspfile", "command", "in", "out", "in_newline"]
SPELLINGS = ["{}", "./{}", "d/../{}", "{}/", "{}/.", "d/$\n  ../{}", "{}${{unset}}", "e/f/..//../{}"]
STEMS = ["f", "f", "d/f", "../f", "/f", "/../f", "a$ b", "c$:d", "it's", "é", "\udcff", "$$", "#", "t\tab", "a=b", "^f"]
NOISE = [*"$:| \n\r\t#=\0{}@.é\udcff", "$\n", "\r\n", "  ", "||", "|@", "build ", "rule ", "pool ", "default ", "${a}"]


class Generator:
    """Makes a sound build file, with others that it includes. Edges use only paths that came before them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.files, self.paths, self.outputs, self.count = {}, [], [], 0
        self.file("build.ninja", ["phony"], depth=0)

    def some(self, make, most):
        return [make() for _ in range(self.random.randint(0, most))]

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def value(self, names=NAMES):
        pieces = ["text", " ", ":", "|", "$$", "$ ", "$:", "$\n   ", "#", "'", '"\\', "\t", "é", "\udce9", "\x01"]
        pieces += [f"${name} " for name in names] + [f"${{{name}}}" for name in names] * 2
        return "".join(self.some(lambda: self.random.choice(pieces), 5))

    def binding(self, name, value, indent=""):
        comment = self.random.choice(["", "", "", "# note\n", "   # note $\n"])
        return comment + indent + name + self.random.choice([" = ", "=", "  =  ", " $\n = $\n "]) + value + "\n"

    def listed(self, paths):
        spelled = [path if path[0] in "/." else self.random.choice(SPELLINGS).format(path) for path in paths]
        return "".join(self.random.choice([" ", "  ", " $\n    "]) + path for path in spelled)

    def new_path(self):
        return self.fresh(self.random.choice(STEMS))

    def old_path(self):
        if not self.paths or self.random.random() < 0.3:
            self.paths.append(self.new_path())
        return self.random.choice(self.paths)

    def rule(self, name):
        plain = ["a", "b", "x.y", "c-d", "in", "out", "in_newline"]
        flag = self.random.choice(["@", "-f ", "--option-file=", ""])
        text = f"rule {name}\n" + self.binding("command", f"run {flag}$rspfile " + self.value(plain + NAMES[4:7]), "  ")
        for variable in self.random.sample(["description", "depfile", "generator", "restat"], 2):
            text += self.binding(variable, self.value(plain), " ")
        if self.random.random() < 0.4:
            text += "  rspfile = $out.rsp\n" + self.binding("rspfile_content", "x" + self.value(plain), "  ")
        return text

    def edge(self, rules):
        outputs = [self.new_path(), *self.some(self.new_path, 2)]
        cut = self.random.randint(0, 3)
        text = "build " + self.listed(outputs[:cut]) + (" |" + self.listed(outputs[cut:]) if outputs[cut:] else "")
        text += self.random.choice([": ", ":", " : "]) + self.random.choice(rules)
        text += self.listed(self.some(self.old_path, 3))
        for separator in (" |", "||", " |@"):
            if self.random.random() < 0.4:
                text += " " + separator + self.listed(self.some(self.old_path, 2))
        self.paths += outputs
        self.outputs += outputs
        return text + "\n" + "".join(self.some(lambda: self.binding(self.random.choice(NAMES), self.value(), "  "), 3))

    def file(self, name, rules, depth):
        text, own_rules = "", set()
        for _ in range(self.random.randint(3, 12)):
            kind = self.random.choice("bbbbrrvvvpdisn")
            if kind == "b":
                text += self.edge(rules)
            elif kind == "r":
                may_shadow = name.startswith("sub") and not own_rules
                rules.append(self.random.choice(rules) if may_shadow else self.fresh("rule."))
                own_rules.add(rules[-1])
                text += self.rule(rules[-1])
            elif kind == "v":
                text += self.binding(self.random.choice(NAMES), self.value())
            elif kind == "p":
                text += f"pool {self.fresh('pool')}\n  depth = {self.random.choice(['0', '3', '2x', '$unset'])}\n"
            elif kind == "d" and self.outputs and self.random.random() < 0.4:
                text += "default" + self.listed([self.random.choice(self.outputs)]) + "\n"
            elif kind == "i" and depth < 2:
                text += f"include {self.file(self.fresh('inc'), rules, depth + 1)}\n"
            elif kind == "s" and depth < 2:
                text += f"subninja {self.file(self.fresh('sub'), list(rules), depth + 1)}\n"
            else:
                text += self.random.choice(["\n", "   \n", "# note\n"])
        self.files[name] = text.replace("\n", "\r\n") if self.random.random() < 0.2 else text
        return name

    def damage(self, text):
        for _ in range(self.random.randint(1, 2)):
            start = self.random.randrange(len(text) + 1)
            if self.random.random() < 0.2:
                lines = text.splitlines(keepends=True) or [""]
                lines.insert(self.random.randrange(len(lines)), self.random.choice(lines))
                text = "".join(lines)
            else:
                noise = self.random.choice(["", self.random.choice(NOISE), self.random.choice(NOISE)])
                text = text[:start] + noise + text[start + self.random.choice([0, 1, 1, 4, 30]) :]
        return text


def generated(seed):
    generator = Generator(seed)
    for name, text in generator.files.items():
        write(name, text)
    return generator


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_every_tool_agrees(seed):
    generator = generated(seed)
    for words in (
        "compdb", "compdb -x", "commands", "commands -s", "targets all", "targets depth 0", "targets depth 2",
        "targets", "targets rule", "targets rule phony", "rules -d", "inputs", "inputs -d0E", "multi-inputs -d:",
        "graph",
    ):  # fmt: skip
        assert_same("-t", *words.split())
    with contextlib.suppress(NinjaError):
        manifest = parser.load("build.ninja", pytest.fail)
        paths = generator.random.sample(list(manifest.paths), min(4, len(manifest.paths)))
        for tool in ("query", "commands", "compdb-targets", "inputs"):
            assert_same("-t", tool, *paths)
        assert_same("-t", "query", *(path + "^" for path in paths))
        for edge in manifest.edges:
            for path in (*edge.all_outputs(), edge.depfile, edge.rspfile):
                if path and not path.startswith(("/", "..")) and "/" not in path.replace("d/", "", 1):
                    with contextlib.suppress(OSError):
                        write(path, "")
        rules = [rule for rule in manifest.rules if rule != "phony"]
        for words in ([], ["-g"], paths):
            assert_same("-n", "-t", "clean", *words)
        mine, theirs = (run("-n", "-t", "clean", "-r", "nonesuch", *rules) for run in (ours, real))
        assert (mine[0], mine[2]) == (theirs[0], theirs[2])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_gets_the_same_message_or_the_same_meaning(seed):
    generator = generated(seed)
    for _ in range(5):
        name = generator.random.choice(list(generator.files))
        write(name, generator.damage(generator.files[name]))
        # Ninja finds such a cycle only when a tool asks for that variable of that edge.
        if "cycle in rule variables" not in ours("-t", "compdb")[2]:
            assert_same("-t", "compdb")
        write(name, generator.files[name])


WITH_DYNDEP = "rule r\n  command = x\nbuild a b: r in || dd\n  dyndep = dd\nbuild c: r dd\n  dyndep = dd\nbuild d: r\n"
DYNDEP = "ninja_dyndep_version = 1.0\n# note\nbuild b | m ./n$ o: dyndep | d x\n  restat = 1\n\nbuild c: dyndep | m\n"


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_damaged_dyndep_file_gets_the_same_message_or_the_same_meaning(seed):
    write("build.ninja", WITH_DYNDEP)
    generator = Generator(seed)
    for text in (DYNDEP, *(generator.damage(DYNDEP) for _ in range(6))):
        write("dd", text)
        mine, theirs = ours("-t", "query", "a", "c"), real("-t", "query", "a", "c")
        if "bad $-escape" in mine[2] or "unexpected EOF" in mine[2] or "lexing error" in mine[2]:
            continue  # In a list of paths, Ninja reads on after such a mistake, and reports what follows from it.
        if theirs[2]:
            assert mine[2] == theirs[2]  # After an error, Ninja keeps what it had applied, and we apply nothing.
        else:
            assert mine == theirs


FRAGMENTS = [*NOISE, *NAMES, "r", "phony", " = ", "include f\n", "subninja f\n", "dyndep", "depth", "rule r\n command="]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(NinjaError):
        manifest = parser.load("f", lambda message: None, read=lambda path: text)
        targets.needed_edges(manifest, targets.resolve(manifest, []))
    with contextlib.suppress(NinjaError):
        dyndep.parse(parser.load("f", pytest.fail, read=lambda path: WITH_DYNDEP), "dd", DYNDEP[:27] + text)


def test_the_generator_makes_sound_files():
    edges = 0
    for seed in range(20):
        edges += len(load(generated(seed).files["build.ninja"]).edges)
    assert edges > 50
