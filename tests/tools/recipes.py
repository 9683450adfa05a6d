"""Small projects for real tools, each wrapped as docs/wrapping.md says. In each, an edit turns "one" into "two"."""

from typing import NamedTuple


class Recipe(NamedTuple):
    needs: str  # programs on PATH, and Python modules with a leading colon
    files: dict
    tasks: str
    by_hand: str
    result: str  # a command that prints what was made
    edited: str = ""  # the file to edit
    step: str = ""  # a pattern for each step that the tool reports
    setup: str = ""  # a command that makes further sources
    edit: str = ""  # a command that edits a file that is not text


C_SOURCES = {
    "main.c": "#include <stdio.h>\nconst char *word(void);\nint main(void) { puts(word()); return 0; }\n",
    "word.c": 'const char *word(void) { return "one"; }\n',
}
CMAKE = {
    **C_SOURCES,
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nadd_executable(app main.c word.c)\n",
}
IN_BUILD = 'b=state("build"), app=out("build/app")'


def cmake(generator, program):
    command = f"cmake -S . -B build -G '{generator}' && cmake --build build"
    tasks = f"sh({command.replace('-B build', '-B {b}')!r}, {IN_BUILD})"
    return Recipe(f"cmake cc {program}", CMAKE, tasks, command, "build/app", "word.c", "Building C|Linking C")


def database(module, needs):
    connect = f"import {module}; base = {module}.connect('shop.db')"
    return Recipe(
        needs,
        {
            "query.py": f"import sys; {connect}\nprint('querying', file=sys.stderr)\n"
            "print(base.execute('select w from t').fetchone()[0])\n"
        },
        'sh("python query.py > {to}", to=out("build/word"))',
        "mkdir -p build; python query.py > build/word",
        "cat build/word",
        step="querying",
        setup=f'''python -c "{connect}; base.execute('create table t as select \\\\'one\\\\' w'); base.commit()"''',
        edit=f'''python -c "{connect}; base.execute('update t set w = \\\\'two\\\\''); base.commit()"''',
    )


AUTOTOOLS = "mkdir -p build && cd build && (test -e Makefile || ../configure) && make"
FAIDX = "echo fetching >&2; samtools faidx genome.fa $name"  # samtools itself says nothing of its steps.
RECIPES = {
    "cmake-ninja": cmake("Ninja", "ninja"),
    "cmake-make": cmake("Unix Makefiles", "make"),
    "meson": Recipe(
        "meson ninja cc",
        {**C_SOURCES, "meson.build": "project('p', 'c')\nexecutable('app', 'main.c', 'word.c')\n"},
        f'sh("meson setup {{b}} && meson compile -C {{b}}", {IN_BUILD})',
        "meson setup build && meson compile -C build",
        "build/app",
        "word.c",
        "Compiling C|Linking target",
    ),
    "autotools": Recipe(
        "autoreconf automake make cc",
        {
            **C_SOURCES,
            "configure.ac": "AC_INIT([p], [1])\nAM_INIT_AUTOMAKE([foreign])\nAM_MAINTAINER_MODE\nAC_PROG_CC\n"
            "AC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n",
            "Makefile.am": "bin_PROGRAMS = app\napp_SOURCES = main.c word.c\n",
        },
        f"sh({AUTOTOOLS.replace('build', '{b}')!r}, {IN_BUILD})",
        AUTOTOOLS,
        "build/app",
        "word.c",
        r"(?m)^\S*cc .* -o ",
        setup="autoreconf -i && rm -r autom4te.cache",
    ),
    "cargo": Recipe(
        "cargo",
        {
            "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n',
            "src/main.rs": 'fn main() { println!("one"); }\n#[test]\nfn passes() {}\n',
        },
        'sh("cargo build --offline && cp target/debug/app {app}", app=out("build/app"))\n'
        'sh("cargo test --offline").options(name="test", always=False)',
        "cargo build --offline && mkdir -p build && cp target/debug/app build/app && cargo test --offline",
        "build/app",
        "src/main.rs",
        "Compiling app",
    ),
    "go": Recipe(
        "go",
        {"go.mod": "module app\n\ngo 1.20\n", "main.go": 'package main\n\nfunc main() { println("one") }\n'},
        'sh("go build -v -o {app} .", app=out("build/app"))',
        "go build -v -o build/app .",
        "build/app 2>&1",
        "main.go",
        r"(?m)^app$",
    ),
    "npm": Recipe(
        "npm",
        {
            "package.json": '{"name": "p", "type": "module", "devDependencies": {"typescript": "5", "vitest": "2"}}\n',
            "tsconfig.json": '{"compilerOptions": {"outDir": "dist", "module": "es2020", "types": []}, '
            '"include": ["src"]}',
            "src/word.ts": 'console.log("one");\nexport const size = 3;\n',
            "size.test.js": 'import { expect, test } from "vitest";\nimport { size } from "./src/word";\n'
            'test("size", () => expect(size).toMatchSnapshot());\n',
        },
        'modules = sh("npm ci", to=out_dir("node_modules"))\n'
        'sh("npx tsc", to=out_dir("dist")).options(after=modules)\n'
        'sh("CI= npx vitest run").options(name="test", always=False, after=modules)',
        "(test -e node_modules || npm ci) && npx tsc && CI= npx vitest run",
        "node dist/word.js; cat __snapshots__/*",
        "src/word.ts",
        r"added \d+ packages|Test Files",
        setup="npm install --package-lock-only",
    ),
    "pytest": Recipe(
        "pytest",
        {"word.py": 'WORD = "one"\n', "test_word.py": "import word\n\ndef test_it():\n    print('said', word.WORD)\n"},
        'sh("pytest -s | grep -o \'said.*\' > {to}", to=out("build/said"))\nsh("pytest").options(always=False)',
        "mkdir -p build; rm -rf __pycache__; pytest -s | grep -o 'said.*' > build/said; pytest",
        "cat build/said",
        "word.py",
        "1 passed",
    ),
    "sphinx": Recipe(
        "sphinx-build",
        {
            "docs/conf.py": "",
            "docs/index.rst": "Index\n=====\n\n.. toctree::\n\n   word\n   other\n",
            "docs/word.rst": "Word\n====\n\nThe word is one.\n",
            "docs/other.rst": "Other\n=====\n",
        },
        'sh("sphinx-build -d {work} docs {to}", work=state("build/doctrees"), to=out_dir("build/html"))',
        "sphinx-build -d build/doctrees docs build/html",
        "grep -o 'word is [a-z]*' build/html/word.html; cd build/html; cat *.html | md5sum",
        "docs/word.rst",
        r"reading sources\.\.\. .*\w",
    ),
    "hydra": Recipe(
        ":hydra",
        {
            "conf.yaml": "word: one\nto: model\n",
            "train.py": "import hydra, logging\n\n@hydra.main('.', 'conf', version_base=None)\ndef main(conf):\n"
            "    logging.info('training')\n    with open(conf.to, 'w') as file:\n        file.write(conf.word)\n"
            "\nmain()\n",
        },
        'sh("python train.py to={to}", to=out("build/model"))',
        "mkdir -p build; python train.py to=build/model",
        "cat build/model",
        "conf.yaml",
        "training",
    ),
    "samtools": Recipe(
        "samtools",
        {"genome.fa": ">chr1\none\n>chr2\nACGT\n"},
        'for name in ("chr1", "chr2"):\n'
        f'    sh({FAIDX.replace("$name", "{name}") + " > {to}"!r}, name=name, to=out(f"build/{{name}}"))',
        f"mkdir -p build; for name in chr1 chr2; do {FAIDX} > build/$name; done",
        "cat build/chr1 build/chr2",
        "genome.fa",
        "fetching",
    ),
    "sqlite": database("sqlite3", ":sqlite3"),
    "duckdb": database("duckdb", ":duckdb"),
}
