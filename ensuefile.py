"""Ensue's own checks. Each runs again only when something that it read has changed."""

from ensue import glob, sh

sh("ruff check && ruff format --check").options(name="lint", always=False)
sh("mypy").options(name="types", always=False)
sh("lint-imports").options(name="layers", always=False)

for folder in ("code", "values"):
    sh("pytest -q {tests}", tests=glob(f"tests/{folder}/test_*.py")).options(name=f"test[{folder}]", always=False)

# These tests run Ensue's tracer, which cannot work under itself. So what they depend on is declared.
for folder in sorted({test.parent.name for test in glob("tests/*/test_*.py")} - {"code", "values"}):
    read = glob("src/**/*.*", "tests/*.py", f"tests/{folder}/*", "docs/*", "examples/*/*.*", "*.md", "pyproject.toml")
    check = sh("pytest -q tests/{folder}", folder=folder, read=read)
    check.options(name=f"test[{folder}]", always=False, trace=False)
