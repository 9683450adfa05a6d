"""After any edit, a run leaves what a clean run would."""

import contextlib
import os
import shutil
import sqlite3

import pytest
from scratch import eventually


def test_a_variable_read_at_import_counts_for_those_who_see_it(project):
    project.write("config.py", "import os\nMODE = os.environ.get('MODE', 'plain')\n")
    project.declare("""
        import config

        @task
        def sees():
            return config.MODE

        @task
        def blind():
            return 1

        sees(), blind()
    """)
    project.build()
    assert project.build(MODE="fancy").ran == ["sees"]
    assert project.value("sees", MODE="fancy") == "fancy"


@pytest.mark.parametrize("how", ["dict(os.environ)", "os.environ.copy()", "{k: v for k, v in os.environ.items()}"])
def test_in_a_copy_of_the_environment_those_count_that_the_code_names(project, how):
    project.declare(f"""
        @task
        def copy():
            found = {how}
            return [found.get("SHOWN"), found.get("OTHER")]

        copy()
    """)
    assert project.value("copy", SHOWN="a", OTHER="a") == ["a", "a"]
    assert project.build(SHOWN="a", OTHER="a", UNRELATED="b").rested
    assert project.value("copy", SHOWN="b") == ["b", None]


@pytest.mark.parametrize("change", ["edit", "create", "delete", "add to folder"])
def test_an_undeclared_file_saved_after_it_was_read_stores_nothing(project, gate, change):
    project.write("notes/a", "old\n")
    project.declare(f"""
        sh("(ls notes; cat notes/a b || true) > {{o}} 2> /dev/null; {gate.wait}", o=out("build/o"))
    """)
    process = gate.hold()
    if change == "delete":
        (project / "notes/a").unlink()
    else:
        project.write({"edit": "notes/a", "create": "b", "add to folder": "notes/c"}[change], "new\n")
    gate.finish(process)
    assert project.read("build/o") == "a\nold\n"
    assert project.clone("other").build().ran == ["build/o"]
    project.build()
    assert project.read("build/o") != "a\nold\n"


def test_an_input_that_changes_and_changes_back_while_the_task_runs_stores_nothing(project, gate):
    project.write("in", "one")
    project.declare(f"""
        sh("{gate.wait}; cat {{i}} > {{o}}; touch {gate.folder}/read; "
           "until [ -e {gate.folder}/end ]; do sleep 0.01; done", i=Path("in"), o=out("build/o"))
    """)
    process = gate.hold()
    project.write("in", "two")
    gate.open()
    eventually((gate.folder / "read").exists)
    project.write("in", "one")
    (gate.folder / "end").touch()
    gate.finish(process)
    project.build()
    assert project.read("build/o") == "one"


def test_a_source_behind_a_link_or_in_a_moved_folder_is_followed(project):
    for version in "12":
        project.write(f"../data{version}/deep/a", version)
    (project / "data").symlink_to("../data1")
    project.declare('sh("cat data/deep/a > {o}", o=out("build/o"))')
    project.build()
    project.write("../data1/deep/a", "3")
    project.build()
    assert project.read("build/o") == "3"
    (project / "../data1").rename(project / "../data0")
    (project / "../data2").rename(project / "../data1")
    project.build()
    assert project.read("build/o") == "2"


def test_a_declared_link_counts_by_where_it_leads(project):
    for version in "12":
        project.write(f"v{version}/tool.py", "import helper")
        project.write(f"v{version}/helper.py", f"print({version})")
    project.declare('sh("python {tool} > {o}", tool=Path("tool.py"), o=out("build/o"))')
    for version in "12":
        (project / "tool.py").unlink(missing_ok=True)
        (project / "tool.py").symlink_to(f"v{version}/tool.py")
        project.build()
        assert project.read("build/o") == version + "\n"


def test_a_declared_link_to_a_folder_counts_by_where_it_leads(project):
    for version in "12":
        project.write(f"v{version}/data", "same")
    project.declare('sh("basename $(realpath {d}) > {o}", d=Path("latest"), o=out("build/o"))')
    for version in "12":
        (project / "latest").unlink(missing_ok=True)
        (project / "latest").symlink_to(f"v{version}")
        project.build()
        assert project.read("build/o") == f"v{version}\n"


def test_functions_that_share_a_bare_decorator_differ(project):
    project.declare("""
        def timed(function):
            def wrapper():
                return function()
            return wrapper

        @task
        @timed
        def one():
            return 1

        @task
        @timed
        def two():
            return 2

        one(), two()
    """)
    assert sorted(project.value("*").values()) == [1, 2]


def test_two_calls_with_one_key_share_one_draw(project):
    project.declare("""
        @task
        def same(label):
            return 0

        @task
        def draw(n):
            return os.urandom(8).hex()

        @task
        def both(draws):
            return draws

        both([draw(same("a")), draw(same("b")), draw(0), draw(0)])
    """)
    first = project.value("both")
    assert len(set(first[:2])) == len(set(first[2:])) == 1
    assert project.clone("other").value("both") == first


def test_a_missing_file_that_was_opened_for_update_counts(project):
    project.declare("""
        @task
        def peek():
            try:
                with open("state", "r+") as file:
                    return file.read()
            except FileNotFoundError:
                return "none"

        peek()
    """)
    assert project.value("peek") == "none"
    project.write("state", "some")
    assert project.value("peek") == "some"


def test_a_hard_link_that_found_nothing_counts(project):
    project.declare('sh("if cp -l extra {o} 2> /dev/null; then :; else echo none > {o}; fi", o=out("build/o"))')
    project.build()
    project.write("extra", "some")
    project.build()
    assert project.read("build/o") == "some"


def test_a_listing_that_saw_an_orphan_does_not_outlive_it(project):
    text = """
        pages = [sh("touch {o}", o=out(f"build/pages/{name}")) for name in NAMES]
        sh("ls build/pages > {o}", pages=pages, o=out("build/index"))
    """
    for names in ("ab", "a"):
        project.declare(text.replace("NAMES", repr(names)))
        project.build()
    project.ensue("clean", "--orphans")
    project.build()
    assert project.read("build/index") == "a\n"


def test_a_folder_that_held_an_orphan_does_not_mislead_another_checkout(project):
    text = """
        pages = [sh("touch {d}/{name}", name=name, d=out_dir("build/site")).options(name=name) for name in NAMES]
        sh("ls {d} > {o}", d=Path("build/site"), o=out("build/index"))
    """
    for names in ("ab", "a"):
        project.declare(text.replace("NAMES", repr(names)))
        project.build()
    (other := project.clone("other")).build()
    assert other.read("build/index") == "a\n"


def test_a_result_that_went_on_from_a_foreign_file_is_not_kept(project):
    project.write("build/site/log", "left over\n")
    project.declare('sh("echo made >> {d}/log", d=out_dir("build/site"))')
    project.build()
    (other := project.clone("other")).build()
    assert other.read("build/site/log") == "made\n"
    assert project.read("build/site/log") == "left over\nmade\n"


def test_a_file_that_is_read_and_then_replaced_in_an_output_folder_counts(project):
    project.write("build/site/count", "41")
    project.declare('sh("n=$(cat {d}/count || echo 0); echo $((n + 1)) > {d}/count", d=out_dir("build/site"))')
    project.build()
    (other := project.clone("other")).build()
    assert other.read("build/site/count") == "1\n"


@pytest.mark.parametrize("place", ["build/extra", "build/site/extra"])
@pytest.mark.parametrize("words", ["same", "other"])
def test_an_undeclared_output_can_pass_from_one_task_to_another(project, place, words):
    text = """
        first = sh("echo 1 > {o}; FIRST", o=out("build/1"), d=out_dir("build/site"))
        sh("echo 2 > {o}; SECOND", o=out("build/2"), d=out_dir("build/site")).options(after=[first])
    """
    project.declare(text.replace("FIRST", ":").replace("SECOND", f"echo same > {place}"))
    project.build()
    project.declare(text.replace("FIRST", f"echo {words} > {place}").replace("SECOND", ":"))
    project.build()
    assert project.read(place) == words + "\n"
    assert project.build().rested


def test_what_counts_is_content_the_executable_bit_absence_listings_and_links(project):
    project.write("file", "1")
    project.write("tool", "")
    project.write("sized", "1")
    project.write("folder/a", "")
    (project / "link").symlink_to("file")
    project.declare("""
        for name, text in dict(
            read="cat file", bit="test -x tool && echo yes", stat="stat -c %s sized", absent="test -e new && echo yes",
            listed="ls folder", link="readlink link", kind="test -d folder && echo yes",
        ).items():
            sh(f"({text} || true) > {{o}}", o=out(f"build/{name}")).options(name=name)
    """)
    project.build()
    for name, change in dict(
        read=lambda: project.write("file", "2"),
        bit=lambda: (project / "tool").chmod(0o755),
        stat=lambda: project.write("sized", "22"),
        absent=lambda: project.write("new", ""),
        listed=lambda: project.write("folder/b", ""),
        link=lambda: ((project / "link").unlink(), (project / "link").symlink_to("tool")),
    ).items():
        change()
        assert project.build().ran == [name]


def test_a_hit_never_leaves_another_runs_bytes_outside_the_project(project):
    sent = project.root.parent / "sent"
    project.declare(f"sh('cp source {sent}; cp source {{o}}', o=out('copy'))")
    for text in ("a", "b", "a"):
        project.write("source", text)
        assert project.build().ran == ["copy"] and sent.read_text() == text
    (project / "copy").unlink()
    assert project.build().restored == ["copy"]


@pytest.mark.parametrize(
    "write", ["cp source PLACE", "cp source PLACE; cat PLACE", "ln -s source PLACE", "mkdir PLACE"]
)
def test_what_a_task_wrote_outside_the_project_is_made_again_once_it_is_gone(project, write):
    sent = project.root.parent / "sent"
    project.write("source", "a")
    project.declare(f"sh('{write.replace('PLACE', str(sent))}; cp source {{o}}', o=out('copy'))")
    for _ in range(2):
        assert project.build().ran == ["copy"] and project.build().rested
        (os.rmdir if write.startswith("mkdir") else os.unlink)(sent)


def test_the_folders_above_a_tools_cache_in_a_fresh_home_are_no_part_of_a_result(project):
    project.declare("sh('test -d ~/.cache/pip || mkdir -p ~/.cache/pip; touch {o}', o=out('build/o'))")
    first, second = (project.write(f"../{name}/.profile", "").parent.resolve() for name in ("home", "other home"))
    project.build(HOME=str(first), XDG_CACHE_HOME="")
    assert project.clone("other").build(HOME=str(second), XDG_CACHE_HOME="").restored == ["build/o"]


def test_another_checkout_gets_its_own_file_beside_the_project(project):
    project.declare("sh('echo hello > ../sent; touch {o}', o=out('build/o'))")
    project.build()
    other = project.clone("far/away")
    assert other.build().ran == ["build/o"] and other.read("../sent") == "hello\n"


def test_a_file_outside_the_project_counts(project):
    library = project.write("../elsewhere/library", "1")
    project.declare(f'sh("cat {library} > {{o}}", o=out("build/o"))')
    project.build()
    library.write_text("2")
    assert "outside the project" in project.build().why("build/o")
    assert project.read("build/o") == "2"


def test_an_edit_that_keeps_size_and_time_or_sets_the_clock_back_is_seen(project):
    source = project.write("in", "0")
    project.declare('sh("cp {i} {o}", i=Path("in"), o=out("build/o"))')
    for text, moment in [("1", 10**9), ("2", 10**9), ("3", 0)]:
        source.write_text(text)
        os.utime(source, (moment, moment))
        project.ensue("run")
        assert project.read("build/o") == text


def test_the_order_of_path_counts_and_its_spelling_does_not(project):
    first, second = (project.write(f"../{n}/bin/greet", f"#!/bin/sh\necho {n}", executable=True).parent for n in "12")
    project.declare('sh("greet > {o}; true", o=out("build/o"))')
    rest = project.env["PATH"]
    project.build(PATH=f"{first}:{second}:{rest}")
    assert project.build(PATH=f"/nowhere:{first}/:{first}:{rest}").rested
    project.build(PATH=f"{second}:{first}:{rest}")
    assert project.read("build/o") == "2\n"


def test_a_module_that_comes_to_shadow_another_counts_and_a_bystander_does_not(project):
    project.write("tools/main.py", "import colorsys\nprint(hasattr(colorsys, 'mine'))")
    project.declare('sh("python tools/main.py > {o}", o=out("build/o"))')
    project.build()
    project.write("tools/bystander.py", "")
    assert project.build().rested
    project.write("tools/colorsys.py", "mine = 1")
    project.build()
    assert project.read("build/o") == "True\n"


def test_old_bytecode_never_runs(project):
    project.declare("""sh("python -c 'import helper' > {o}", o=out("build/o"))""")
    helper = project.write("helper.py", "print(1)")
    project.script("import helper")
    before = helper.stat()
    helper.write_text("print(2)")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.build()
    assert project.read("build/o") == "2\n"


def test_a_command_sees_all_variables_and_counts_those_that_it_names(project):
    project.declare('sh("echo $NAMED $(printenv HIDDEN) $(printenv PYTHONHASHSEED) > {o}", o=out("build/o"))')
    project.build(NAMED="a", HIDDEN="secret")
    assert project.read("build/o").split() == ["a", "secret", "0"]
    assert project.build(NAMED="a", HIDDEN="secret", UNRELATED="x", TERM="dumb", https_proxy="").rested
    assert project.build(NAMED="a", HIDDEN="other").why("build/o") == "variable HIDDEN changed"
    assert project.build(NAMED="b", UNRELATED="plain-to-see").ran == ["build/o"]
    kept = [path for top in (project / ".ensue", project.cache) for path in top.rglob("*") if path.is_file()]
    assert not [path for path in kept if b"plain-to-see" in path.read_bytes()]


def test_an_output_that_holds_the_projects_path_is_reused_only_there(project):
    project.declare('sh("pwd > {o}", o=out("build/where")), sh("echo > {o}", o=out("build/plain"))')
    project.build()
    build = (other := project.clone("other")).build()
    assert (build.ran, build.restored) == (["build/where"], ["build/plain"])
    assert other.read("build/where") == f"{other.root}\n"
    shutil.rmtree(project / "build")
    assert project.build().ran == []


def test_the_plan_follows_what_the_build_file_read(project):
    project.write("names", "a")
    project.declare("""
        for name in [*Path("names").read_text(), *os.environ.get("MORE", "")]:
            sh("touch {o}", o=out(f"build/{name}"))
    """)
    project.build()
    project.write("names", "b")
    assert list(project.build().tasks) == ["build/b"]
    assert project.build(MORE="c").ran == ["build/c"]


def test_an_effect_that_edits_a_source_is_seen_by_what_follows(project):
    project.write("in", "rough")
    project.declare("""
        tidy = sh("sed -i s/rough/tidy/ in").options(name="tidy")
        sh("cat in > {o}", o=out("build/o")).options(after=[tidy])
    """)
    for _ in range(2):
        project.build()
        assert project.read("build/o") == "tidy"
        project.write("in", "rough")


def test_a_helper_saved_while_an_earlier_task_runs_poisons_nothing(project, gate):
    project.write("helper.py", "def answer():\n    return 1\n")
    project.declare(f"""
        @task
        def late(after):
            import helper
            return helper.answer()

        late(sh("{gate.wait}; touch {{o}}", o=out("build/o")))
    """)
    process = gate.hold()
    project.write("helper.py", "def answer():\n    return 2\n")
    gate.finish(process)
    assert project.value("late") == 2
    project.write("helper.py", "def answer():\n    return 1\n")
    assert project.value("late") == 1


def test_generated_code_counts_as_it_is_after_its_maker_ran(project):
    project.declare("""
        @task
        def use(code):
            import generated
            return generated.N

        use(sh("echo N = $(cat n) > {o}", o=out("generated.py")))
    """)
    for number in (1, 2, 1, 3):
        project.write("n", str(number))
        assert project.value("use") == number
        assert project.build().rested


def test_what_a_generated_module_imports_counts(project):
    project.write("helper.py", "N = 1")
    project.declare("""
        import helper

        @task
        def use(code):
            import generated
            return generated.N

        use(sh("echo from helper import N > {o}", o=out("generated.py")))
    """)
    assert project.value("use") == 1
    project.write("helper.py", "N = 2")
    assert project.value("use") == 2


def test_a_read_through_a_descriptor_or_proc_counts(project):
    project.declare("""
        sh("cat /dev/stdin < a > {o}", o=out("build/a"))
        sh("cat /proc/self/cwd/a > {o}", o=out("build/b"))
        sh("cd sub && cat ../a > ../{o}", o=out("build/c"))
    """)
    (project / "sub").mkdir()
    for text in "12":
        project.write("a", text)
        project.build()
        assert [project.read(f"build/{name}") for name in "abc"] == [text] * 3


def test_a_database_opened_for_writing_but_only_read_is_an_input(project):
    project.declare("""
        import sqlite3

        @task
        def count():
            return sqlite3.connect("db").execute("select count(*) from t").fetchone()[0]

        count()
    """)
    with contextlib.closing(sqlite3.connect(project / "db", isolation_level=None)) as db:
        db.execute("pragma journal_mode=wal")
        db.execute("create table t (x)")
        for rows in (0, 1, 2):  # the rows are only in the log, which this connection keeps open
            assert project.value("count") == rows
            db.execute("insert into t values (1)")
