"""`ensue report`, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from scratch import eventually

from ensue.formats import frames

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def view(browser, project):
    """Open the report. No page may raise an error or a dialog, or ask for anything but itself."""
    page, troubles = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith("/report.html") or troubles.append(request.url))

    def open_report(*words):
        page.goto(Path(project.ensue("report", *words).stdout.strip()).as_uri())
        return page

    yield open_report
    page.close()
    assert troubles == []


def listed(page):
    rows = (row.split("\t") for row in page.locator("#rows tr").all_inner_texts())
    return {row[0].strip(): row[1].strip() for row in rows}


def details(page, name):
    page.locator("#rows").get_by_role("button", name=name, exact=True).click()
    return page.inner_text("#details")


def figure(page, words):
    return page.locator("#figures div", has_text=words).locator("b").inner_text()


def test_the_page_tells_what_happened_to_each_task(project, view):
    project.declare("""
        @task
        def count(text, scale):
            print("counting\\r50%\\r\\x1b[32mcounted\\x1b[0m")
            return {"letters": len(text.read_text()) * scale}
        @task
        def draw(counts, svg):
            svg.write_text('<svg xmlns="http://www.w3.org/2000/svg" width="70" height="9"/>')

        copy = sh("sleep 0.3; cp {a} {b}", a=Path("in.txt"), b=out("build/copy.txt")).options(name="copy")
        drawn = draw(count(copy, param("scale", 1)), out("build/picture.svg"))
        broken = sh("echo oh no; test {n} = 1; touch {to}", n=param("scale", 1), to=out("build/broken"))
        sh("cp {a} {b}", a=broken, b=out("build/after"))
        sh("touch {to}", to=out("build/still"))
        sh("echo deploying").options(name="deploy")
    """)
    project.write("in.txt", "four")
    assert set(listed(view()).values()) == {"not in this run"}
    project.build()
    (project / "build/copy.txt").unlink()
    project.build("-k", "scale=10", status=1)
    history = (project / ".ensue/history.1").read_bytes()

    page = view()

    assert listed(page) == {
        **{"build/broken": "failed", "build/after": "skipped", "count": "executed", "draw": "executed"},
        **{"copy": "from cache", "build/still": "up to date", "deploy": "not in this run"},
    }
    assert all(text in page.inner_text("#details") for text in ("build/broken", "oh no", "exit status 1"))
    shown = details(page, "count")
    assert all(text in shown for text in ('{"letters": 40}', "argument scale changed", "scale\t10", "\ncounted"))
    assert "counting" not in shown
    assert "saving" in details(page, "copy") and "four" in page.inner_text("#details pre")
    assert figure(page, "saved") != "0 ms"
    page.locator("#graph g", has_text="draw").click()
    assert page.locator("#details img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 70
    assert list(listed(view("count"))) == ["count", "copy"]
    assert (project / ".ensue/history.1").read_bytes() == history


def test_the_timeline_marks_the_critical_path_and_can_be_clicked(project, view):
    project.declare("""
        first = [sh("sleep {s}; touch {to}", s=s, to=out(name)) for name, s in (("slow", 1), ("quick", 0))]
        sh("touch {to}", first=first, to=out("last"))
    """)
    project.build("-j1")
    page = view()

    page.get_by_role("button", name="critical path").click()
    assert list(listed(page)) == ["slow", "last"]

    started, seconds, total = page.evaluate("[critical[0].started, critical[0].seconds, end]")
    width = page.locator("canvas").bounding_box()["width"]
    page.locator("canvas").click(position={"x": width * (started + seconds / 2) / total, "y": 34})
    assert page.inner_text("#details h2") == "slow"


def test_names_logs_and_results_stay_text(project, view):
    markup = "</script><!-- <img src=x onerror=alert(1)>"
    project.declare(f"""
        @task
        def shout(text, svg):
            os.write(1, text.encode() + b"\\xff")
            svg.write_text('<svg xmlns="http://www.w3.org/2000/svg" onload="alert(2)"/>')
            return text
        shout({markup!r}, out("build/<i>\\udcff.svg")).options(name={markup!r})
    """)
    project.build()
    page = view()
    assert details(page, markup).count(markup) == 4  # name, result, log, argument
    assert page.locator("img").count() == 1 and page.locator("i").count() == 0


def test_no_pickle_is_loaded_and_no_secret_is_shown(project):
    project.declare("""
        class Loud:
            def __reduce__(self): return os.mkdir, (os.path.abspath("../unpickled"),)
        @task
        def make(): return Loud()
        @task
        def take(thing): return 1

        make()
        take(Loud()).options(default=False)
        made = sh("echo {key} | tee {to}", key=env("KEY", secret=True), to=out("build/key.txt"))
        sh("cp {a} {b}", a=made, b=out("build/copy.txt"))
    """)
    project.build(KEY="opensesame")
    shutil.rmtree(project / "../unpickled", ignore_errors=True)

    project.ensue("report", "-o", "pages/all.html", KEY="opensesame")

    assert "a value of" in project.read("pages/all.html") and "opensesame" not in project.read("pages/all.html")
    assert not (project / "../unpickled").exists()


@pytest.mark.parametrize("needs", ["made[:1]", "made[-1:]"], ids=["wide", "deep"])
@pytest.mark.slow
def test_ten_thousand_tasks_make_a_small_page(project, view, needs):
    project.declare(f"""
        made = []
        for n in range(10_000):
            made.append(sh("touch {{to}}", needs={needs}, to=out(f"build/{{n}}")))
    """)
    # Running them all would test nothing more of the page.
    rows = [(f"build/{n}", "failed" if n == 7777 else "executed", ["why"], 0.5, None, n / 16) for n in range(10_000)]
    frames.replace(str(project / ".ensue/last-run"), frames.frame({"run": "r", "seconds": 626.0, "rows": rows}))

    page = view()

    assert figure(page, "tasks") == "10,000" and page.locator("*").count() < 2500
    assert page.inner_text("#details h2") == page.text_content("#graph .selected text") == "build/7777"
    page.fill("#search", "build/9999")
    assert list(listed(page)) == ["build/9999"]
    assert "build/9999" in details(page, "build/9999")
    assert page.text_content("#graph .selected text") == "build/9999"
    if needs == "made[:1]":
        page.locator("#graph .group").click()
        assert len(listed(page)) == 200 and "9,79" in page.inner_text("#more")


SWEEP = """
    @task
    def train(rate):
        print("done", end="\\r")
        return {"loss": 10 - rate, "gap": float("nan")}
    @task
    def draw(scores, svg, table):
        svg.write_text(f'<svg xmlns="http://www.w3.org/2000/svg" width="{scores["loss"]}0" height="40"/>')
        table.write_text('name,loss\\n"a, b",1\\n')

    draw(train(param("rate", 1)), out("build/loss.svg"), out("build/loss.csv"))
"""


@pytest.mark.parametrize("width", [1400, 390], ids=["laptop", "phone"])
def test_past_runs_can_be_sorted_plotted_and_compared(project, view, width):
    project.declare(SWEEP)
    project.build()
    project.build("rate=2")
    page = view("rate=7")
    page.set_viewport_size({"width": width, "height": 800})
    assert "rate=2" in page.inner_text("#run")
    for summary in page.locator("summary").all():
        summary.click()
    page.locator("#lineage li").first.wait_for()

    assert page.locator("#runs tbody tr").count() == page.locator("#results circle").count() == 2
    for first in ("8", "9"):
        page.get_by_role("button", name="result.loss").press("Enter")
        assert page.locator("#results tbody td").nth(1).inner_text() == first
    sizes = "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
    assert page.locator("#compare img").evaluate_all(sizes) == [90, 80]
    assert "train: rate=2" in page.inner_text("#lineage")
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    assert "a, b\t1" in details(page, "draw")
    page.locator("#details img").click()
    assert page.locator("dialog img").bounding_box()["width"] > 0.9 * width
    page.keyboard.press("Escape")
    details(page, "train")
    page.reload()
    assert all(text in page.inner_text("#details") for text in ('"gap": NaN', "done"))


def test_a_killed_run_and_a_broken_build_file_are_named(project, view):
    project.declare('sh("echo {n} | tee {to} ../began; sleep {n}", n=param("n", 0), to=out("made"))')
    project.build()
    process = project.spawn("run", "n=30")
    eventually(lambda: project.read("../began") == "30\n")
    page = view()
    assert "still going on" in page.inner_text("#notices") and page.locator("#log").count() == 0
    process.kill()
    process.communicate()
    project.write("ensuefile.py", "1 / 0")
    page = view()
    assert "ZeroDivisionError" in page.inner_text("#notices") and listed(page) == {"made": "executed"}
    assert "was cut short" in page.inner_text("#notices")
    project.declare("")
    project.build()  # It does no work, but puts the killed run on record.
    assert "(cut short) came later" in view().inner_text("#notices")


def test_idle_and_refused_runs_are_named_and_the_import_is_labelled(project, view):
    project.declare('import time; time.sleep(0.3); sh("echo {n} > {to}", n=param("n", 0), to=out("made"))')
    project.build()
    page = view()
    assert page.inner_text("#notices") == ""
    page.locator("canvas").hover(position={"x": 40, "y": 58})
    assert page.get_attribute("canvas", "title").startswith("loading the build file: ")
    for _ in range(2):  # The certificate answers the second at the latest.
        project.error("run", "missing")
        assert "was refused: there is no task or output 'missing'" in view().inner_text("#notices")
        project.ensue("run")
        assert "had nothing to do" in view().inner_text("#notices")
    project.build("n=1")
    assert view().inner_text("#notices") == ""


def test_an_import_for_a_stored_plan_is_not_the_work_of_a_task(project, view):
    project.write("in", "1")
    project.declare("""
        import time
        time.sleep(1)
        @task
        def read(file):
            return file.read_text()
        read(Path("in"))
    """)
    project.build()
    project.write("in", "2")
    project.build()
    page = view()
    assert figure(page, "loading the build file").endswith(" s")
    assert page.evaluate("tasks[0].started") >= 1  # The import alone takes that long.


def test_wide_tables_long_dicts_and_large_files_can_be_read(project, view):
    project.declare("""
        @task
        def frame():
            import pandas
            return pandas.DataFrame({f"a_long_column_{n}": [n] for n in range(14)})
        @task
        def many():
            return {f"é {n}": n for n in range(25)}
        frame(), many()
        sh("seq -f %.0f,x 400000 > {to}", to=out("large.csv"))
    """)
    project.build()
    page = view()
    assert all(f"a_long_column_{n}" in details(page, "frame") for n in (0, 7, 13))
    assert '\n  "é 24": 24\n' in details(page, "many")
    assert "\n2\tx\n" in details(page, "large.csv")


def test_the_time_of_a_task_includes_its_retries(project):
    project.declare("""
        sh("test -e ../tried || (touch ../tried; sleep 0.5; false); touch {to}", to=out("made")).options(
            retries=1, trace=False
        )
    """)
    assert project.build().tasks["made"]["seconds"] >= 0.5
