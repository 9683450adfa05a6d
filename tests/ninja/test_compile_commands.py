"""`ensue graph --format compile-commands`."""

import json


def test_each_call_of_a_compiler_is_listed_with_its_words(project):
    project.write("src/a b.c", "")
    project.declare("""
        made = sh("mkdir -p x && ccache $COMPILER {flags} -c {source} -o {to} 2> x/log",
                  flags=["-DA=1 2"], source=Path("src/a b.c"), to=out("a.o"))
        sh("cc {made} -o {to}", made=made, to=out("app"))
        sh("cp {source} {to}", source=Path("src/a b.c"), to=out("copy.c"))
    """)
    listed = json.loads(project.ensue("graph", "--format", "compile-commands", COMPILER="gcc-12").stdout)
    words = ["gcc-12", "-DA=1 2", "-c", "src/a b.c", "-o", "a.o"]
    assert listed == [{"directory": str(project.root), "file": "src/a b.c", "arguments": words}]
