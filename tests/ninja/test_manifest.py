"""The records that a build file gives, its mistakes and its limits."""

import os
import subprocess
import sys

import pytest

from ensue.ninja import VERSION, clean, dyndep, parser, showincludes, targets, variables
from ensue.ninja.errors import NinjaError
from ninja.parts import ENV, assert_same, load, ours, program, real, write

RULE = "rule r\n  command = run $in > $out\n"


def test_every_field():
    write("sub/more.ninja", "where = inner\nbuild b: all a$ b\n  pool = console\n")
    manifest = load(
        "ninja_required_version = 1.10\nbuilddir = out\nwhere = early\npool two\n  depth = 2\n"
        "rule all\n  command = cc @$rspfile $where\n  description = CC $out\n  depfile = $out.d\n  deps = gcc\n"
        "  msvc_deps_prefix = Note:\n  rspfile = $out.rsp\n  rspfile_content = $in_newline\n  pool = two\n"
        "  generator = 1\n  restat = 0\n"
        "build ./a$ b | $side: all x it's | y || z/../dd |@ v\n  side = s\n  dyndep = ./dd\n"
        "subninja sub/more.ninja\nwhere = late\ndefault b\n"
    )
    first, second = manifest.edges
    assert {name: getattr(first, name) for name in first.__slots__} == {
        "rule": "all", "is_phony": False, "file": "build.ninja", "line": 17,
        "outputs": ["a b"], "implicit_outputs": ["s"], "inputs": ["x", "it's"], "implicit_inputs": ["y"],
        "order_only_inputs": ["dd"], "validations": ["v"],
        "command": "cc @'a b'.rsp late", "description": "CC 'a b'", "depfile": "a b.d", "deps": "gcc",
        "msvc_deps_prefix": "Note:", "rspfile": "a b.rsp", "rspfile_content": "x\n'it'\\''s'",
        "pool": "two", "generator": True, "restat": True, "dyndep": "dd",
    }  # fmt: skip
    assert (second.command, second.pool, second.file, second.line) == (
        "cc @b.rsp inner",
        "console",
        "sub/more.ninja",
        2,
    )
    assert manifest.producers == {"a b": first, "s": first, "b": second}
    assert (manifest.defaults, manifest.pools) == (["b"], {"console": 1, "two": 2})
    assert (manifest.builddir, manifest.required_version) == ("out", "1.10")
    assert manifest.files == ["build.ninja", "sub/more.ninja"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("x = 1", "unexpected EOF"),
        ("\ufeffx = 1\n", "lexing error"),
        ("rule r\n\tcommand = x\n", "expected 'command =' line"),
        ("\tx = 1\n", "tabs are not allowed"),
        ("é = " + "x" * 100 + "\n", "lexing error"),
        ("x = é$!" + "x" * 100 + "\n", "bad $-escape"),
        ("build a b\n", "expected ':', got newline"),
        ("build : phony\n", "expected path"),
        ("build $x: phony\n", "empty path"),
        ("build a: nope\n", "unknown build rule"),
        ("build a ./a: phony\n", "multiple times"),
        ("build a: phony\nbuild a: phony\n", "multiple rules"),
        ("build a: phony\n  pool = p\n", "unknown pool"),
        ("build a: phony\n  dyndep = d\n", "is not an input"),
        ("build a: phony a\nbuild b: phony a\n", "names itself"),
        ("default a\n", "unknown target"),
        ("default\n", "expected target name"),
        ("include nowhere\n", "No such file"),
        ("pool console\n  depth = 1\n", "duplicate pool"),
        ("pool p\n  depth = -1\n", "invalid pool depth"),
        ("pool p\n", "expected 'depth =' line"),
        ("rule phony\n  command = x\n", "duplicate rule"),
        ("rule r\n  command = x\n  rspfile = y\n", "both specified"),
        ("rule r\n  command = x\n  other = y\n", "unexpected variable"),
        ("rule r\n  command = $depfile\n  depfile = $command\nbuild a: r b\n", "depfile -> command -> depfile"),
        ("ninja_required_version = 1.14\n!", "incompatible"),
        ("ninja_required_version = 0.9\n", "may be incompatible"),
    ],
)
def test_mistakes(text, cause):
    write("build.ninja", text)
    assert cause in ours("-t", "commands")[2]
    assert_same("-t", "commands")


@pytest.mark.parametrize(
    "text, words, cause",
    [
        ("build a b: r c\nbuild c: r a\n", "b", "a -> c -> a"),
        ("build a: r b\nbuild b: r || c\nbuild c: r | b\n", "a", "b -> c -> b"),
        ("build a: r |@ v\nbuild v: r w\nbuild w: r v\n", "a", "v -> w -> v"),
        ("build a: phony a\n", "-w phonycycle=err a", "a -> a [-w phonycycle=err]"),
        ("build a: r a\n", "", "could not determine root nodes"),
        ("build library: r source\n", "libary", "did you mean 'library'?"),
        ("build library: r source\n", "soruce^", "did you mean 'source'?"),
        ("build library: r source\n", "./nothing/like/it", "unknown target 'nothing/like/it'\n"),
        ("build library: r source\n", "library^", "has no out edge"),
        ("", "clean", "ninja -t clean"),
        ("", "help", "ninja -h"),
    ],
)
def test_mistakes_in_targets(text, words, cause):
    write("build.ninja", RULE + text)
    assert cause in ours(*words.split())[2]
    assert_same(*words.split())


def test_a_missing_source_has_ninjas_message():
    write("build.ninja", RULE + "build a: r b\n")
    assert real("a")[2] == targets.missing_source("b", "a").stderr
    assert real("b")[2] == targets.missing_source("b", None).stderr


def test_needed_edges_come_after_their_inputs_and_include_validations():
    manifest = load(RULE + "build a: r b |@ v\nbuild v: r a w\nbuild w: r\nbuild b: phony\nbuild other: r\n")
    assert [edge.outputs[0] for edge in targets.needed_edges(manifest, ["a"])] == ["b", "a", "w", "v"]
    assert targets.resolve(manifest, ["b^", "found.h^"], {"found.h": "w"}.get) == ["a", "w"]


def test_a_chain_may_be_of_any_length():
    manifest = load(RULE + "".join(f"build {number + 1}: r {number}\n" for number in range(5000)))
    assert len(targets.needed_edges(manifest, ["5000"])) == len(clean.select(manifest, ["5000"]).files()) == 5000
    for tool in ("commands", "inputs", "targets depth 0", "graph"):
        assert ours("-t", *tool.split())[1].count("\n") >= 5000


def test_includes_have_a_limit():
    write("other", "subninja build.ninja\n")
    with pytest.raises(NinjaError, match=r":1: include cycle: other -> build.ninja -> other\n"):
        load("include other\n")
    for number in range(parser.DEEPEST_INCLUDE + 1):
        write(str(number), f"include {number + 1}\n")
    write(str(parser.DEEPEST_INCLUDE + 1), "")
    assert len(load("include 2\n").files) == parser.DEEPEST_INCLUDE + 1
    with pytest.raises(NinjaError, match="more than 100 deep"):
        load("include 1\n")


@pytest.mark.parametrize("text", ["x = $x$x\n" * 60, "rule r\n  command = " + "$x" * 999 + "\nbuild a: r\n"])
def test_values_have_a_limit(text, monkeypatch):
    monkeypatch.setattr(variables, "LONGEST_VALUE", 1000)
    with pytest.raises(NinjaError, match=r"build.ninja:\d+: a value expands to more than"):
        load("x = 12\n" + text)


def test_a_dyndep_file_is_applied_whole_or_not_at_all():
    manifest = load(RULE + "build a: r || dd\n  dyndep = dd\nbuild b: r || dd\n  dyndep = dd\nbuild c: r\n")
    a, b, _ = manifest.edges
    good = "ninja_dyndep_version = 1\nbuild a | m: dyndep\n  restat = 1\n"
    for rest, cause in (
        ("", "'b' not mentioned"),
        ("build b | m: dyndep\n", "multiple rules generate m"),
        ("build b: dyndep\nbuild c: dyndep\n", "mentions output 'c'"),
    ):
        write("dd", good + rest)
        with pytest.raises(NinjaError, match=cause):
            dyndep.load(manifest, "dd")
        assert (a.implicit_outputs, a.restat, list(manifest.pending_dyndeps)) == ([], False, ["dd"])
    write("dd", good + "build b: dyndep | m\n")
    assert list(dyndep.load(manifest, "dd")) == [a, b]
    assert (manifest.producers["m"], a.restat, b.implicit_inputs, manifest.pending_dyndeps) == (a, True, ["m"], {})
    assert targets.needed_edges(manifest, ["b"]) == [a, b]


def test_clean_spares_sources():
    manifest = load(RULE + "build header.h: phony\nbuild a: r was-built\n  depfile = a.d\n")
    assert clean.select(manifest, ["-r", "phony", "r"]).files() == ["a", "a.d"]
    assert clean.select_dead(manifest, ["a", "was-built", "gone"]).files() == ["gone"]


def test_the_headers_in_the_output_of_an_msvc_edge():
    output = b"main.C\r\nNote: including file:   inc/../a.h\r\nwarning in a.c\r\nNote: including file: a.h"
    assert showincludes.split_output(output, "") == (["a.h"], b"warning in a.c\n")
    assert showincludes.split_output(b"Hinweis: b.h\n", "Hinweis:") == (["b.h"], b"")


def test_the_modules_import_little():
    modules = "parser dyndep options tools clean status buildlog".split()
    code = f"import sys, ensue.execute.jobserver, {', '.join('ensue.ninja.' + name for name in modules)}\n"
    source = os.path.dirname(os.path.dirname(os.path.dirname(parser.__file__)))
    said = subprocess.check_output([sys.executable, "-S", "-c", code + "print(*sys.modules)"], cwd=source, text=True)
    assert {"typing", "dataclasses", "argparse", "json", "tempfile"}.isdisjoint(said.split())


CMAKE = """
cmake_minimum_required(VERSION 3.16)
project(p C)
set(CMAKE_NINJA_FORCE_RESPONSE_FILE ON)
set_property(GLOBAL PROPERTY JOB_POOLS links=1)
add_custom_command(OUTPUT made.c COMMAND echo "int m$;" > made.c BYPRODUCTS side DEPFILE made.d VERBATIM)
add_library(lib SHARED "a b.c" made.c)
set_target_properties(lib PROPERTIES VERSION 1.2 JOB_POOL_LINK links)
add_executable(app main.c)
target_link_libraries(app lib)
target_compile_definitions(app PRIVATE "TEXT=\\"it's $é\\"")
add_custom_target(run app USES_TERMINAL)
install(TARGETS app)
"""
MESON = """
project('p', 'c')
made = custom_target(output: 'made.c', command: ['echo', 'int m$;'], capture: true)
app = executable('app', 'main.c', link_with: shared_library('lib', 'a b.c', made), c_args: '-DTEXT="it\\'s é"')
test('app', app)
"""


@pytest.mark.parametrize(
    "generator, file, text, words",
    [
        ("cmake", "CMakeLists.txt", CMAKE, ["-S", ".", "-B", "build", "-G", "Ninja"]),
        ("cmake", "CMakeLists.txt", CMAKE, ["-S", ".", "-B", "build", "-G", "Ninja Multi-Config"]),
        ("meson", "meson.build", MESON, ["setup", "build"]),
    ],
    ids=["cmake", "multi-config", "meson"],
)
def test_what_real_generators_write(generator, file, text, words):
    program("cc")
    for name, content in ((file, text), ("main.c", "int main(void) { return 0; }\n"), ("a b.c", "int a;\n")):
        write(name, content)
    path = os.path.dirname(program("ninja", VERSION)) + os.pathsep + ENV["PATH"]
    subprocess.run([program(generator), *words], env=ENV | {"PATH": path}, check=True, capture_output=True)
    os.chdir("build")
    for tool in ("compdb -x", "commands", "targets all", "targets depth 0", "rules -d", "inputs", "graph"):
        assert assert_same("-t", *tool.split())[1].count("\n") > 3
    assert assert_same("-t", "query", *parser.load("build.ninja", pytest.fail).producers)[0] == 0
