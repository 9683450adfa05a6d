"""`ensue graph`, and the trace for Perfetto."""

import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

SWEEP = """
    @task
    def settings(sheet): return sheet.read_text().split()
    @task
    def fit(name): return name.upper()
    @task
    def sweep(names): return {name: fit(name) for name in names}
    @task
    def table(fits): return len(fits)
    @task
    def other(): return 1

    table(sweep(settings(Path("sheet"))))
    other()
"""


def arrows(project, *words):
    text = project.ensue("graph", *words).stdout
    names = dict(re.findall(r'^  (t\d+)\["(.*)"\]$', text, re.M))
    drawn = re.findall(r"^  (t\d+) (\S+) (t\d+)$", text, re.M)
    return {*names.values(), *(f"{names[tail]} {arrow} {names[head]}" for tail, arrow, head in drawn)}


def test_added_tasks_appear_once_they_are_known_and_go_with_their_row(project):
    project.declare(SWEEP)
    project.write("sheet", "a b c")
    assert {"settings --> sweep", "sweep --> table", "other"} < arrows(project)
    assert not (project / ".ensue/history.1").exists()

    project.build()
    project.write("sheet", "a b")
    project.build()
    history = (project / ".ensue/history.1").read_bytes()

    assert arrows(project, "table") == {
        *("settings", "sweep", "fit[a]", "fit[b]", "table", "settings --> sweep"),
        *("sweep -.-> fit[a]", "sweep -.-> fit[b]", "fit[a] --> table", "fit[b] --> table"),
    }
    assert arrows(project, "fit[b]") == {"settings", "sweep", "fit[b]", "settings --> sweep", "sweep -.-> fit[b]"}
    assert "fit[c]" in project.error("graph", "fit[c]")
    assert "Did you mean table?" in project.error("graph", "tabel")
    assert (project / ".ensue/history.1").read_bytes() == history


def test_parts_paths_and_branches_are_arrows_between_tasks(project):
    project.declare("""
        @task
        def pair(): return {"x": 1}
        @task
        def write(x, to): to.write_text(str(x))
        @task
        def choose(): return written
        @task
        def last(chosen): return 0

        written = write(pair()["x"], out("build/x"))
        sh("cat {x}", x=Path("build/x"))
        last(choose())
    """)
    project.build()
    drawn = {one for one in arrows(project) if ">" in one}
    assert drawn == {"pair --> write", "write --> cat", "write --> last", "choose --> last"}


def test_a_task_shows_its_details_and_the_names_that_it_reports_for(project):
    project.declare("""
        fused = sh("touch {to}", to=out("build/x"))
        fused.settings.update(hidden=True, reports=["scale", "shift"], details="float32[3]")
    """)
    assert arrows(project) == arrows(project, "shift") == {"scale<br>shift<br>float32[3]"}


def test_many_parts_of_many_results_do_not_multiply_the_arrows(project):
    project.declare("""
        from ensue.graph.builtin import gather
        everything = gather([sh(f"echo {n}") for n in range(100)])
        for n in range(100):
            sh("echo {part}", part=everything[n])
    """)
    assert len(arrows(project)) == 201 + 200


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text(project):
    name = 'a"]; x -> y \\N &amp; <b>`c`</b> %%{init}%% é'
    project.declare(f'sh("true", a=out("build/new\\nline")); sh("true").options(name={name!r})')

    labels = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), one) for one in arrows(project)]
    assert sorted(labels) == [name, "build/new\\nline"]
    assert not set("".join(arrows(project))) & set('"<>`%&\\')

    dot = project.ensue("graph", "--format", "dot").stdout
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True).stdout
    assert sorted(one.text for one in ElementTree.fromstring(svg).iterfind(".//{*}text")) == sorted(labels)


def test_the_trace_puts_tasks_that_ran_together_in_different_lanes(project):
    project.declare("""
        meet = "touch {outside}/{me}; until test -e {outside}/{you}; do sleep 0.01; done; touch {to}"
        both = [sh(meet, outside="..", me=a, you=b, to=out(f"build/{a}")) for a, b in ("ab", "ba")]
        sh("exit 3", both=both, to=out("build/c"))
    """)
    project.ensue("run", "-j2", "--trace-file", "traces/run.json", status=1)

    events = json.loads(project.read("traces/run.json"))["traceEvents"]
    a, b, c = sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["name"])
    assert {a["tid"], b["tid"]} == {1, 2} and c["tid"] == 1
    assert c["ts"] >= max(a["ts"] + a["dur"], b["ts"] + b["dur"]) - 100
    assert (a["cat"], c["cat"]) == ("executed", "failed") and "exit status 3" in c["args"]["reasons"]
