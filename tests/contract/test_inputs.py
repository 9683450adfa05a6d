"""What counts, where a rule and its exception meet."""

import shutil


def test_a_variable_that_the_text_mentions_counts(project):
    project.declare("""
        sh("echo $USER > {o}", o=out("user")).options(env=["USER"])
        sh("echo $CUDA_VISIBLE_DEVICES > {o}", o=out("device"))
        sh("echo $LINES > {o}", o=out("lines"))
    """)
    for value in "12":
        project.build(USER=value, CUDA_VISIBLE_DEVICES=value, LINES=value)
        assert [project.read(name) for name in ("user", "device", "lines")] == [value + "\n"] * 3


def test_a_copy_of_the_environment_does_not_make_the_terminal_count(project):
    project.declare("""
        @task
        def copies():
            return {**os.environ, "A": "1"}["A"] + dict(os.environ, B="2")["B"]
        @task
        def asks():
            return dict(os.environ) and os.environ["term".upper()]
        copies(), asks()
    """)
    project.build(TERM="one")
    assert project.build(TERM="two").ran == ["asks"]


def test_a_declared_folder_counts_though_its_name_is_ignored_by_default(project):
    project.declare("""
        sh("cat {runs}/* > {logs}/all", runs=Path("mlruns"), logs=out_dir("wandb"))
    """)
    for text in ("one", "two"):
        project.write("mlruns/a", text)
        project.build()
        assert project.read("wandb/all") == text
    shutil.rmtree(project / "wandb")
    assert project.build().restored == ["wandb"] and project.read("wandb/all") == "two"


def test_a_path_through_a_link_to_the_project_finds_its_maker(project):
    (link := project.root.with_name("link")).symlink_to(project.root)
    project.declare(f"""
        sh("cat {{made}}", made=Path("{link}/made"))
        sh("echo here > {{o}}", o=out("made"))
    """)
    assert project.value("cat") == "here"


def test_a_secret_reaches_no_record_through_added_tasks_or_quoted_errors(project):
    project.declare("""
        @task
        def adds(token):
            return sh("echo {token} | tee {o}", token=token, o=out("made"))
        @task
        def fails(key):
            return {}[key]
        adds(env("TOKEN", secret=True)), fails(env("KEY", secret=True))
    """)
    build = project.build("-k", status=1, TOKEN="hunter-one", KEY="hunter-two\nmore")
    kept = [path for top in (project / ".ensue", project.cache) for path in top.rglob("*") if path.is_file()]
    assert "hunter" not in build.stderr and not [path for path in kept if b"hunter" in path.read_bytes()]


def test_mistakes_in_settings_are_named(project):
    project.declare("""
        sh("LC_ALL=C echo {n}", n=param("rounds", 1)).options(ignore=[""])
    """)
    assert project.value("echo") == "1"
    project.write("ensue.toml", "[params]\nround = 2")
    assert "Did you mean rounds?" in project.error("run")
    project.write("ensue.toml", "[tool.ensue]\njobs = 2")
    assert "remove it" in project.error("run")
    project.write("ensue.toml", "")
    project.write("pyproject.toml", "[tool]\nensue = 1")
    assert "must be a table" in project.error("run")


def test_glob_leaves_out_what_tasks_made_after_history_is_lost(project):
    project.write("source.txt", "")
    project.declare("""
        sh("echo 1 > {made}/inside.txt; echo 2 > beside.txt", made=out_dir("made"))
        sh("echo {texts} > {o}", texts=glob("**/*.txt"), o=out("found"))
    """)
    project.build()
    shutil.rmtree(project / ".ensue")
    project.build()
    assert project.read("found") == "source.txt\n"
    assert project.build().rested


def test_a_secret_is_in_no_name_of_an_added_task(project):
    project.declare("""
        @task
        def fetch(url):
            return 1
        @task
        def each(token):
            return [fetch(f"{token}@example/{page}") for page in range(2)]
        each(env("TOKEN", secret=True))
    """)
    assert project.build(TOKEN="hunter-one").ran == ["each", "fetch[…@example/0]", "fetch[…@example/1]"]


def test_ensues_own_token_does_not_count_for_a_function_that_asks_in_vain(project):
    project.declare("""task(lambda: os.environ.get("ENSUE_TOKEN"))()""")
    project.build(ENSUE_TOKEN="made-up-one")
    assert project.build(ENSUE_TOKEN="made-up-two").rested
