"""Function tasks: arguments, isolation, variables, and graphs that grow."""

import pytest


def test_nested_arguments_arrive_whole_and_are_named(project):
    project.write("a.txt", "a")
    project.declare("""
        from dataclasses import dataclass

        @dataclass(frozen=True)
        class Job:
            source: Path
            rate: float
            extra: object

        @task
        def one():
            return 1

        @task
        def use(job, *rest, flag=False, **more):
            return [job.source.read_text(), job.rate, job.extra["n"], list(rest), flag, more]

        use(Job(Path("a.txt"), param("rate", 0.5), {"n": one()}), 2, 3, who=env("WHO", "nobody"))
    """)
    assert project.value("use") == ["a", 0.5, 1, [2, 3], False, {"who": "nobody"}]
    assert project.build("rate=2").why("use") == "argument job.rate changed"
    assert project.value("use", WHO="me")[-1] == {"who": "me"}


def test_an_argument_is_taken_as_it_was_at_the_call(project):
    project.declare("""
        @task
        def show(settings):
            return settings

        settings = {}
        for settings["depth"] in (1, 2):
            show(settings)
    """)
    assert project.value("show*") == {"show[1]": {"depth": 1}, "show[2]": {"depth": 2}}


def test_tasks_share_no_state(project):
    project.write("lines", "first\nsecond\n")
    project.declare("""
        import random
        seen, lines = [], open("lines")
        random.seed(1)

        @task
        def visit(n):
            seen.append(n)
            os.chdir("/")
            return [len(seen), lines.readline(), random.random()]

        visit(1), visit(2)
    """)
    one, two = project.value("visit*", "-j1").values()
    assert one == two and one[:2] == [1, "first\n"]


def test_a_variable_read_at_import_counts_for_those_who_see_it(project):
    project.declare("""
        MODE = os.environ.get("MODE", "slow")

        @task
        def mode():
            return MODE

        @task
        def other():
            return 1

        mode(), other()
    """)
    project.build()
    assert project.build(MODE="fast").ran == ["mode"]


def test_ensues_credentials_reach_no_task(project):
    project.declare("""
        @task
        def peek():
            return [os.environ.get("ENSUE_TOKEN"), "hush" in open("/proc/self/environ").read()]

        peek(), sh("echo x$ENSUE_TOKEN").options(name="say")
    """)
    assert project.value("peek", ENSUE_TOKEN="hush") == [None, False]
    assert project.value("say", ENSUE_TOKEN="hush") == "x"


def test_a_secret_that_is_returned_or_written_is_not_kept(project):
    project.declare("""
        @task
        def header(token):
            return f"Bearer {token}"

        @task
        def size(text):
            return len(text)

        size(header(env("TOKEN", secret=True)))
        sh("echo {t} > {o}", t=env("TOKEN", secret=True), o=out("build/o"))
    """)
    project.build(TOKEN="hush-hush")
    assert project.value("size", TOKEN="hush-hush") == 16
    kept = [path for top in (project.cache, project / ".ensue") for path in top.rglob("*") if path.is_file()]
    assert not [path for path in kept if b"hush-hush" in path.read_bytes()]


def test_a_path_in_a_result_counts_by_content(project):
    project.write("a.txt", "1")
    project.declare("""
        @task
        def choose():
            return {"file": Path("a.txt")}

        @task
        def read(chosen):
            return chosen["file"].read_text()

        read(choose())
    """)
    project.build()
    project.write("a.txt", "2")
    assert project.build().ran == ["read"]


@pytest.mark.parametrize("through", ["value", "file"])
def test_code_reached_through_another_tasks_work_counts(project, through):
    project.write("shapes.py", "class Square:\n    def area(self):\n        return 4\n")
    project.declare(f"""
        import pickle, shapes

        @task
        def make(file):
            file.write_bytes(pickle.dumps(shapes.Square()))
            return shapes.Square() if {through == "value"} else None

        @task
        def area(made):
            return (pickle.loads(made.read_bytes()) if isinstance(made, Path) else made).area()

        area(make(out("build/shape")))
    """)
    assert project.value("area") == 4
    project.replace("shapes.py", "4", "5")
    assert project.value("area") == 5


def test_get_prints_the_projects_own_classes(project):
    project.declare("""
        import dataclasses

        @dataclasses.dataclass
        class Score:
            f1: float

        @task
        def score():
            return Score(0.5)

        score()
    """)
    assert project.value("score") == project.value("score") == {"f1": 0.5}


def test_a_wrapped_function_and_worker_processes(project):
    project.write("n.txt", "3")
    project.declare("""
        import multiprocessing

        def read(_):
            return int(Path("n.txt").read_text())

        @task
        def pooled(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(read, [0])[0]

        @task(wrap="env INSIDE=yes")
        def wrapped():
            return [read(0), os.environ.get("INSIDE")]

        pooled("fork"), pooled("spawn"), wrapped()
    """)
    assert project.value("*") == {"pooled[fork]": 3, "pooled[spawn]": 3, "wrapped": [3, "yes"]}
    assert project.build().rested
    project.write("n.txt", "4")
    assert project.value("*") == {"pooled[fork]": 4, "pooled[spawn]": 4, "wrapped": [4, "yes"]}


GROWING = """
    @task
    def shout(word, to):
        to.write_text(word.upper())

    @task
    def study(sheet):
        return {word: shout(word, out(f"build/{word}")) for word in sheet.read_text().split()}

    study(Path("sheet"))
"""


def test_tasks_that_a_task_adds_can_be_named_restored_and_orphaned(project):
    project.write("sheet", "a b")
    project.declare(GROWING)
    assert project.build().ran == ["shout[a]", "shout[b]", "study"]
    assert project.build().rested and "shout[a]" in project.ensue("list").stdout
    (project / "build/a").unlink()
    assert project.build("build/a").restored == ["shout[a]"]
    project.write("sheet", "b c")
    assert "unknown" in project.error("clean", "--orphans")
    assert project.build().ran == ["shout[c]", "study"]
    project.ensue("clean", "--orphans")
    assert sorted(path.name for path in (project / "build").iterdir()) == ["b", "c"]


def test_a_task_may_return_planned_handles_and_local_functions(project):
    project.declare("""
        @task(default=False)
        def costly(n):
            return n

        left, right = costly(1), costly(param("right", 2))

        @task
        def pick(step):
            @task
            def add(x):
                return x + step

            return add(right)

        pick(10)
    """)
    assert project.build().ran == ["add", "costly[2]", "pick"]
    assert project.value("pick", "right=5") == 15


@pytest.mark.slow
def test_a_long_loop_and_an_endless_one(project):
    project.declare("""
        @task
        def count(n, end):
            return n if n == end else count(n + param_step, end)

        param_step = param("step", 1)
        count(0, param("end", 1200))
    """)
    assert project.value("count") == 1200
    assert "max_rounds" in project.error("run", "end=-1", status=1, ENSUE_MAX_ROUNDS="20")
    assert "cycle" in project.error("run", "step=0")


def test_changes_follow_a_list_of_files_and_start_over_after_a_failure(project):
    for name in "ab":
        project.write(f"src/{name}", name)
    project.declare("""
        @task
        def copy(files, to, changes: Changes):
            print(changes.incremental, *changes.added, "|", *changes.modified, "|", *changes.removed)
            for file in changes.removed:
                (to / file.name).unlink()
            for file in changes.added + changes.modified:
                assert file.read_text() != "bad"
                (to / file.name).write_text(file.read_text())

        copy(glob("src/*"), out_dir("build/to"))
    """)

    def told(**options):
        project.build(**options)
        return project.ensue("log", "copy").stdout.splitlines()[0]

    assert told() == "False src/a src/b | |"
    project.write("src/0", "0")
    (project / "src/b").unlink()
    assert told() == "True src/0 | | src/b"
    project.write("src/a", "bad")
    assert told(status=1) == "True | src/a |"
    project.write("src/a", "good")
    assert told() == "False src/0 src/a | |"
    assert project.clone("other").build().restored == ["copy"] and project.rescued() == []


TRANSFORMS = """
    from ensue import convert, transform

    @transform(".a", ".b")
    def repeat(source, target, times=1):
        target.write_text(source.read_text() * times)

    @transform(".b", ".c")
    def upper(source, target):
        target.write_text(source.read_text().upper())
"""


def test_transforms_take_their_own_parameters(project):
    project.write("x.a", "x")
    project.declare(TRANSFORMS + '    sh("cat {f} > {o}", f=convert("x.a", ".c", times=3), o=out("build/o"))')
    project.build()
    assert project.read("build/o") == "XXX" and project.clone("other").build().ran == []
    project.replace("ensuefile.py", "times=3", "tims=3")
    assert "tims" in project.error("run")


def test_a_tie_between_chains_is_a_mistake(project):
    project.declare(
        TRANSFORMS
        + """
    transform(".a", ".d")(lambda source, target: None)
    transform(".d", ".c")(lambda source, target: None)
    convert("x.a", ".c")
    """
    )
    assert "repeat then upper or" in project.error("run")


def test_a_script_runs_handles_and_names(project):
    project.declare("""
        @task
        def load():
            return 2

        @task
        def double(x):
            return 2 * x

        double(load())
    """)
    said = project.script("""
        import ensue

        @ensue.task
        def write(text, to):
            to.write_text(text)

        @ensue.task
        def broken():
            return ensue.run("double")

        print(ensue.run("double"), ensue.run("double", feed={"load": 5}), ensue.run("double"))
        first, second = ensue.run(write("a", ensue.out("a"))), ensue.run(write("b", ensue.out("b")))
        print(first.read_text(), second.read_text(), ensue.run({"k": write("a", ensue.out("a"))}))
        try:
            ensue.run(broken())
        except ensue.TaskFailed as failure:
            print("return the handles" in str(failure))
    """)
    assert said == "4 10 4\na b {'k': PosixPath('a')}\nTrue\n"


def test_a_warning_does_not_make_comments_count_but_asking_for_the_source_does(project):
    project.declare("""
        import inspect, warnings

        @task
        def careful():
            warnings.warn("look out")
            return len(inspect.stack()) > 0

        def model():
            return 1  # first

        @task
        def quote():
            return inspect.getsource(model)

        careful(), quote()
    """)
    assert "look out" in project.build().stderr
    project.replace("ensuefile.py", "# first", "# second")
    assert project.build().ran == ["quote"]


def test_a_secret_stays_hidden_in_errors_and_further_down(project):
    project.declare("""
        config = sh("echo {t} > {o}", t=env("TOKEN", secret=True), o=out("build/config"))
        copy = sh("cat {c} {extra} | tee {o}", c=config, extra=Path("extra"), o=out("build/copy"))

        @task
        def refuse(file):
            raise ValueError(file.read_text())

        refuse(copy)
    """)
    for extra in "12":
        project.write("extra", extra)
        assert "hush-hush" not in project.build(status=1, TOKEN="hush-hush").stderr
    kept = [path for top in (project.cache, project / ".ensue") for path in top.rglob("*") if path.is_file()]
    assert not [path for path in kept if b"hush-hush" in path.read_bytes()]
