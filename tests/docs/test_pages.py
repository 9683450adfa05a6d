"""Runs the examples of the manual. A page is followed from top to bottom, in one folder, and its blocks mean:

```LANGUAGE title="FILE"    is saved as FILE; with `append` after that, it is added to FILE
```python                   is run as a script
```console                  each line after "$ " is run, and the lines below it must appear in its output, in order.
                            Durations may differ, "…" matches anything, and "# exit N" gives the exit status
```sh                       is run, except for the lines that install or test Ensue itself
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/tutorial.md",
    "docs/everyday.md",
    "docs/reference.md",
    "docs/history.md",
    "docs/inputs.md",
    "docs/files.md",
    "docs/wrapping.md",
    "docs/ninja.md",
    "docs/migrating.md",
    "docs/daemon.md",
    "docs/extending.md",
]
SETUP = re.compile(r"^(python3 -m venv|pip install|git clone|pytest|\.ci/run).*", re.M)


def pattern(expected):
    lines = [re.escape(line.strip()).replace("…", ".*") for line in expected.strip().splitlines()]
    return re.sub(r"\d+(\\\.\d+)?\\ s\b", lambda _: r"[\d.]+ s", r"[\s\S]*".join(lines))


class Reader:
    def __init__(self, project):
        self.project, self.folder = project, project.root

    def shell(self, script, status=0):
        note = self.project.root.with_name("folder")
        done = subprocess.run(
            ["bash", "-ec", f"{script}\npwd > {shlex.quote(str(note))}"],
            cwd=self.folder,
            env=self.project.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, f"{script}\n{done.stdout}"
        self.folder = self.folder if status else Path(note.read_text().strip())
        return done.stdout

    def follow(self, language, more, text):
        if title := re.search(r'title="(.*?)"', more):
            (path := self.folder / title[1]).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(path.read_text() + "\n\n" + text if more.endswith("append") else text)
        elif language == "python":
            self.project.root.with_name("script.py").write_text(text)
            self.shell(shlex.join(["python", str(self.project.root.with_name("script.py"))]))
        elif language == "sh":
            self.shell(SETUP.sub("", text))
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                status = re.search(r"# exit (\d+)$", command)
                printed = self.shell(SETUP.sub("", command), int(status[1]) if status else 0)
                assert re.search(pattern(expected), printed), f"$ {command}\n{printed}"
        else:
            assert language in ("text", "json", "mermaid"), f"this block would go untested:\n{text}"


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_do_what_the_page_says(project, page):
    text = (ROOT / page).read_text()
    if "cd examples/" in text:
        shutil.copytree(ROOT / "examples", project / "examples", ignore=shutil.ignore_patterns(".ensue", "build"))
    reader = Reader(project)
    for block in re.findall(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", text, re.M):
        reader.follow(*block)


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
