"""Each real tool lives through a project's usual life, beside a copy in which it is run by hand."""

import importlib.util
import re
import shutil
import subprocess

import pytest
from scratch import Project
from tools.recipes import RECIPES

IGNORED = "build\ntarget\nnode_modules\ndist\noutputs\n__pycache__\n"
SLOW = {"meson", "cargo", "go", "npm", "pytest", "sphinx"}
COMMIT = "git add -A && git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m all"


def shell(project, script):
    done = subprocess.run(["bash", "-ec", script], cwd=project.root, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def is_here(need, path):
    return importlib.util.find_spec(need[1:]) if need.startswith(":") else shutil.which(need, path=path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in RECIPES]
)
def test_a_wrapped_tool_does_what_it_does_by_hand(project, name):
    recipe = RECIPES[name]
    if not all(is_here(need, project.env["PATH"]) for need in recipe.needs.split()):
        pytest.skip(f"it needs {recipe.needs}")
    for path, text in {**recipe.files, ".gitignore": IGNORED}.items():
        project.write(path, text)
    project.declare(recipe.tasks)
    shell(project, f"{recipe.setup or ':'}; git init -q . && {COMMIT}")
    twin = project.clone("twin")

    def both(script):
        for one in (project, twin):
            shell(one, script)

    def build_and_compare(word, wrapped=project):
        said, by_hand = wrapped.ensue("run").stderr, shell(twin, recipe.by_hand)
        assert word in shell(wrapped, recipe.result)
        for question in (recipe.result, "git status --porcelain"):
            assert shell(wrapped, question) == shell(twin, question)
        assert wrapped.rescued() == []
        again = wrapped.build()
        assert again.rested, again.stderr
        return said, by_hand

    build_and_compare("one")

    both(recipe.edit or f"sed -i s/one/two/ {recipe.edited}")
    said, by_hand = build_and_compare("two")
    if recipe.step:
        steps = len(re.findall(recipe.step, said))
        assert 0 < steps <= max(1, len(re.findall(recipe.step, by_hand))), said

    both(COMMIT)
    assert project.build().rested or name == "go"  # Go writes the commit into the program.

    both("git checkout -q -b earlier HEAD~1")
    build_and_compare("one")

    both("git add -A && git checkout -q -f -")
    build_and_compare("two")
    shell(project, "git clone -q . ../second")
    build_and_compare("two", Project(project.root.with_name("second"), project.cache))
