"""What changes nothing runs nothing, at any size."""

import os
import shutil
import time

import pytest

COPY = 'sh("cp -r {i} {o}", i=Path("in"), o=out("build/o"))'


def test_sharing_inside_a_value_does_not_count(project):
    project.declare("""
        @task
        def make(shared):
            one = [1, "two"]
            return [one, one if shared else [1, "two"]]

        @task
        def use(value):
            return len(value)

        use(make(param("shared", True)))
    """)
    project.build()
    assert project.build("shared=false").ran == ["make"]


def test_a_restored_input_leaves_its_consumer_alone(project):
    project.declare('sh("cat {i} > {o}", i=sh("echo a > {o}", o=out("build/a")), o=out("build/b"))')
    project.build()
    (project / "build/a").unlink()
    build = project.build()
    assert (build.restored, build.named("up-to-date")) == (["build/a"], ["build/b"])


@pytest.mark.parametrize("text", ["cat {d}/a", "find {d} -name a", "ls -R {d} > /dev/null", "grep -r 1 {d}"])
def test_bytecode_in_an_input_folder_does_not_count(project, text):
    project.write("in/a", "1")
    project.declare(f'sh("{text} > {{o}}", d=Path("in"), o=out("build/o"))')
    project.build()
    project.write("in/__pycache__/a.pyc", "")
    assert project.build().rested


@pytest.mark.parametrize("text", [COPY, 'sh("cat in > {o}", o=out("build/o"))'])
def test_a_source_dated_tomorrow_did_not_change_while_the_task_ran(project, text):
    os.utime(project.write("in", "1"), (tomorrow := time.time() + 86400, tomorrow))
    project.declare(text)
    project.build()
    assert project.build().rested
    assert project.clone("other").build().restored == ["build/o"]


def test_only_the_missing_file_of_a_folder_is_restored(project):
    project.declare('sh("for n in $(seq 60); do seq $n 900 > {d}/$n; done", d=out_dir("build/many"))')
    project.build()
    (project / "build/many/7").unlink()
    before = {path: path.stat().st_ctime_ns for path in (project / "build/many").iterdir()}
    assert project.build().restored == ["build/many"]
    assert project.read("build/many/7").startswith("7\n")
    assert {path: path.stat().st_ctime_ns for path in before} == before


def test_neither_a_tasks_name_nor_the_projects_place_is_in_the_key(project):
    project.write("in", "1")
    project.declare(COPY + '.options(name="old")')
    project.build()
    project.replace("ensuefile.py", "old", "new")
    assert project.build().rested
    assert project.clone("other").build().restored == ["new"]
    project.root = project.root.rename(project.root.with_name("moved"))
    assert project.build().rested


def test_a_task_that_is_renamed_and_changed_takes_over_what_it_made(project):
    project.declare(
        'sh("echo old > {o}; test -e {o}.index || echo old > {o}.index", o=out("build/o")).options(name="old")'
    )
    project.build()
    project.replace("ensuefile.py", "old", "new")
    project.build()
    assert project.read("build/o.index") == "new\n"
    assert project.build().rested


def test_earlier_observations_come_back_from_the_cache(project):
    project.declare('sh("cat $(cat which) > {o}", o=out("build/o"))')
    for name in "ab":
        project.write(name, name)
        project.write("which", name)
        assert project.build().ran == ["build/o"]
    project.write("a", "a")
    project.write("which", "a")
    assert project.build().restored == ["build/o"]
    project.write("b", "no longer read")
    assert project.build().rested


@pytest.mark.parametrize("text", ["find . -type f", "ls -aR", "test -e build/other/a || true", "du -a .", "echo */*"])
def test_listings_leave_out_what_is_not_upstream_so_a_second_run_rests(project, text):
    project.declare(f"""
        look = sh("{text} > {{o}}", o=out("build/look"))
        sh("echo > {{o}}; mkdir -p logs/deep; echo > logs/deep/a", o=out("build/other/a")).options(after=[look])
    """)
    project.build()
    assert project.build().rested
    assert project.build("build/look").rested  # without the certificate


def test_what_is_left_out_does_not_count(project):
    elsewhere = project.root.parent / "elsewhere"
    project.declare(f"""
        sh("cat /proc/uptime > /dev/null; date > $TMPDIR/t; cat $TMPDIR/t >> {elsewhere}; cat {elsewhere} > /dev/null; "
           "mkdir -p wandb .pytest_cache; date +%N | tee wandb/run >> .pytest_cache/log; touch {{o}}", o=out("build/o"))
    """)
    project.build()
    elsewhere.unlink()
    shutil.rmtree(project / "wandb")
    assert project.build().rested


def test_a_scratch_file_in_the_project_leaves_no_trace(project):
    project.write("in", "1")
    project.declare('sh("t=$(mktemp -d -p .); ls > $t/l; cp in $t/a; mv $t/a {o}; rm -r $t", o=out("build/o"))')
    project.build()
    assert project.build().rested
    assert project.clone("other").build().restored == ["build/o"]


def test_a_hard_link_to_an_input_is_no_edit(project):
    project.write("in", "1")
    project.declare('[sh("ln {i} {o}", i=Path("in"), o=out(f"build/{n}")) for n in "ab"]')
    project.build("-j", "1")
    assert project.build().rested


def test_two_tasks_may_make_the_same_undeclared_folder(project):
    project.declare("""
        for name in "ab":
            sh("mkdir -p logs; echo > logs/{name}; echo > {o}", name=name, o=out(f"build/{name}"))
    """)
    project.build("-j", "1")
    assert project.build().rested
    assert project.clone("other").build().ran == []
    project.ensue("clean")
    assert project.build().ran == []
    project.write("logs/mine", "")
    assert project.build().rested


def test_an_idle_run_does_not_import_the_build_file(project):
    project.write("in", "1")
    imports = project.root.parent / "imports"
    project.declare(f"print(file=open({str(imports)!r}, 'a'))\n{COPY}")
    project.build()
    before = imports.read_text()
    project.write("in", "2")
    assert project.build().ran == ["build/o"]
    assert project.build().rested
    assert imports.read_text() == before


def test_a_chain_5000_deep_is_planned_and_explained(project):
    project.declare("""
        last = sh("exit 1", o=out("build/first"))
        for n in range(5000):
            last = sh("cp {i} {o}", i=last, o=out(f"build/{n}"))
    """)
    assert len(project.build("-n").named("may-run")) == 5000
    assert len(project.build("-k", status=1).named("skipped")) == 5000


@pytest.mark.slow
def test_a_loop_deeper_than_pythons_stack_runs_and_replays(project):
    project.declare("""
        @task
        def count(n):
            return count(n + 1) if n < 1100 else n

        count(0).options(name="loop")
    """)
    assert project.value("loop") == 1100
    assert project.build().rested


def test_many_tasks_each_extend_the_graph(project):
    project.declare("""
        @task
        def leaf(n):
            return n

        @task
        def branch(n):
            return leaf(n)

        @task
        def total(numbers):
            return sum(numbers)

        total([branch(n) for n in range(param("n", 100))])
    """)
    assert project.value("total") == 4950
    assert len(project.build("n=101").ran) == 3


def test_deleting_one_file_of_a_large_folder_reads_no_other(project):
    for number in range(1000):
        project.write(f"in/{number}", str(number))
    project.declare('sh("ls {d} | wc -l > {o}", d=Path("in"), o=out("build/o"))')
    project.build()
    project.build()
    (project / "in/7").unlink()
    opened = project.script("""
        import os, sys
        from ensue.cli.start import answer

        sys.addaudithook(lambda event, args: event == "open" and "in/" in str(args[0])[:3] and os.write(1, b"opened"))
        answer(["run"])
    """)
    assert (opened, project.read("build/o")) == ("", "999\n")


def test_renaming_a_task_of_a_shared_folder_runs_nothing(project):
    project.declare("""
        site = sh("echo > {d}/base", d=out_dir("build/site"))
        sh("ls {site} > {o}", site=site, o=out("build/index"))
        sh("cat {site}/base >> {d}/page", site=site, d=out_dir("build/site")).options(name="old")
    """)
    project.build()
    project.replace("ensuefile.py", "old", "new")
    assert project.build().rested
