"""Running, resting, restoring, and the reasons for each."""

import json
import os
import shutil

PROGRAM = """
    objects = [sh("cc -c {c} -o {o}", c=c, o=out(f"build/{c.stem}.o")) for c in glob("src/*.c")]
    app = sh("cc {objects} -o {exe}", objects=objects, exe=out("build/app")).options(name="app")
    sh("{app} > {said}", app=app, said=out("build/said")).options(name="said")
"""


def program(project):
    project.write("src/limit.h", "#define LIMIT 7\n")
    project.write("src/limit.c", '#include "limit.h"\nint limit(void) { return LIMIT; }\n')
    project.write("src/main.c", '#include <stdio.h>\nint limit(void);\nint main(void) { printf("%d", limit()); }\n')
    project.declare(PROGRAM)
    return project.build()


def test_a_header_reruns_only_what_includes_it_and_undoing_restores(project):
    first = program(project)
    assert len(first.ran) == 4 and project.build().rested

    project.write("src/limit.h", "#define LIMIT 8\n")
    second = project.build()
    assert second.ran == ["app", "build/limit.o", "said"] and project.read("build/said") == "8"
    assert second.why("build/limit.o") == "file src/limit.h changed"
    assert second.why("app") == "input objects.0 (build/limit.o) changed"

    project.write("src/limit.h", "#define LIMIT 7\n")
    third = project.build()
    assert third.restored == second.ran and project.read("build/said") == "7"
    assert third.tasks["app"]["origin"] == first.tasks["app"]["origin"]


def test_a_comment_recompiles_but_does_not_relink(project):
    program(project)
    project.write("src/limit.h", "#define LIMIT 7 /* days */\n")
    assert project.build().ran == ["build/limit.o"]


def test_a_second_checkout_restores_everything(project):
    program(project)
    other = project.clone("other")
    assert len(other.build().restored) == 4 and os.access(other / "build/app", os.X_OK)


def test_an_idle_run_imports_no_engine(project):
    program(project)
    project.ensue("run", PYTHONPROFILEIMPORTTIME="1")
    imports = project.ensue("run", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "4 up to date" in imports
    assert not {"typing", "re", "blake3", "ensue.engine"} & {
        line.split("|")[-1].strip() for line in imports.splitlines()
    }


def test_runs_with_other_parameters_do_not_fool_the_certificate(project):
    project.write("a", "1")
    project.declare("""
        @task
        def base(n):
            return n

        @task
        def total(n, file):
            return n + int(file.read_text())

        total(base(param("n", 10)), Path("a"))
    """)
    assert project.value("total") == 11
    assert project.value("total", "n=20") == 21
    project.write("a", "2")
    assert project.value("total") == 12


def test_a_file_added_to_a_list_is_the_one_reason(project):
    project.write("src/b", "b")
    project.write("src/c", "c")
    project.declare('sh("cat {parts} > {all}", parts=glob("src/*"), all=out("build/all"))')
    project.build()
    project.write("src/a", "a")
    assert project.build().why("build/all") == "input parts.0 (src/a) was added"


def test_a_folder_input_names_the_file(project):
    project.write("data/deep/x", "1")
    project.declare('sh("tar cf {tar} {data}", data=Path("data"), tar=out("build/data.tar"))')
    project.build()
    project.write("data/__pycache__/junk.pyc", "")
    assert project.build().rested
    project.write("data/deep/x", "2")
    assert "data/deep/x changed" in project.build().why("build/data.tar")


def test_a_renamed_task_keeps_its_result_even_uncached(project):
    project.declare("""
        @task(cache=False)
        def fit(kind):
            return os.urandom(4).hex()

        fit("a")
    """)
    before = project.value("fit")
    project.replace("ensuefile.py", 'fit("a")', 'fit("a"), fit("b")')
    assert project.build().ran == ["fit[b]"]
    assert project.value("fit*")["fit[a]"] == before


def test_equal_calls_share_one_result(project):
    project.declare("""
        @task
        def draw():
            return os.urandom(4).hex()

        draw().options(name="one"), draw().options(name="two")
    """)
    assert len(project.build().ran) == 1
    assert project.value("one") == project.value("two")


def test_a_value_lost_from_the_cache_is_made_again_only_when_needed(project):
    project.declare("""
        @task
        def big():
            return os.urandom(50_000)

        @task
        def start(data, n):
            return data[:n].hex()

        data = big()
        start(data, 2).options(name="fixed"), start(data, param("n", 3)).options(name="varied")
    """)
    project.build()
    shutil.rmtree(project.cache)
    assert project.build().rested
    assert project.build("n=4").ran == ["big", "fixed", "varied"]
    assert project.value("varied", "n=4").startswith(project.value("fixed", "n=4"))


def test_dry_runs_and_why_change_nothing(project):
    program(project)
    project.write("src/limit.h", "#define LIMIT 9\n")
    history = (project / ".ensue/history.1").read_bytes()
    dry = project.build("-n")
    assert dry.named("would-run") == ["build/limit.o"] and dry.named("may-run") == ["app", "said"]
    answer = project.ensue("why", "build/said").stdout
    assert "last: executed" in answer and "may-run" in answer and "src/limit.h" in answer
    assert "src/limit.c" not in project.ensue("list").stdout
    assert (project / ".ensue/history.1").read_bytes() == history and project.read("build/said") == "7"


def test_force_replaces_the_entry(project):
    project.declare('sh("date +%N > {o}", o=out("build/o"))')
    project.build()
    assert project.build("--force").ran == ["build/o"]
    other = project.clone("other")
    other.build()
    assert other.read("build/o") == project.read("build/o")


def test_a_log_comes_back_with_the_result(project):
    project.declare('sh("echo careful >&2; touch {o}", o=out("build/o"))')
    assert "careful" in project.build().stderr
    other = project.clone("other")
    other.build()
    assert other.ensue("log", "build/o").stdout == "careful\n"


def test_accept_adopts_existing_outputs_but_still_follows_edits(project):
    project.write("in", "1")
    project.write("build/o", "from elsewhere")
    project.declare('sh("cp {i} {o}", i=Path("in"), o=out("build/o"))')
    project.ensue("accept", "build/o")
    assert project.build().rested and "accepted" in project.ensue("why", "build/o").stdout
    project.write("in", "2")
    assert project.build().ran == ["build/o"]


def test_verify_says_where_outputs_differ(project):
    project.declare("""sh("(echo same; date +x%N) > {o}; echo side > {o}.side", o=out("build/o"))""")
    project.build()
    before = project.read("build/o")
    assert "line 2" in project.ensue("verify", status=1).stdout
    assert project.read("build/o") == before and project.build().rested and project.rescued() == []


def test_clean_orphans(project):
    project.declare('sh("echo a > {o}", o=out("build/a"))\nsh("echo b > {o}", o=out("old/b"))')
    project.build()
    project.declare('sh("echo a > {o}", o=out("build/a"))')
    project.build()
    assert (project / "old/b").exists()
    project.ensue("clean", "--orphans")
    assert not (project / "old").exists() and (project / "build/a").exists()


def test_the_starter_runs(project):
    project.ensue("init")
    assert len(project.build().ran) == 2
    assert len(json.loads(project.ensue("get", "longest", "count=1").stdout)) == 1
    assert "already" in project.error("init")


def test_a_terminal_gets_progress_and_no_colour_when_asked(project):
    import pty
    import subprocess

    project.declare('sh("sleep 0.3; touch {o}", o=out("build/o"))')

    def shown(**variables):
        master, slave = pty.openpty()
        env = {**project.env, "TERM": "xterm", "NO_COLOR": "", **variables}
        subprocess.run(["ensue", "run", "--force"], cwd=project.root, env=env, stderr=slave, check=True)
        return os.read(master, 1 << 16)

    assert b"0/1" in (text := shown()) and b"\x1b[32m" in text
    assert b"\x1b[32m" not in shown(NO_COLOR="1")
