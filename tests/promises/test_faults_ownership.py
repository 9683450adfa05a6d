"""Who owns a file, and that nothing is destroyed which cannot be brought back."""

import os
import shutil
import stat
import subprocess

import pytest


def everything(project):
    """Return the bytes of every file in the project, its history and the cache."""
    return [path.read_bytes() for path in project.root.parent.rglob("*") if path.is_file()]


def test_a_by_product_is_restored_until_someone_edits_it(project):
    project.write("name", "a")
    project.declare('sh("mkdir -p side; echo made > side/$(cat name); touch {o}", o=out("build/o"))')
    project.build()
    (project / "side/a").unlink()
    assert project.build().restored == ["build/o"]
    project.write("side/a", "edited")
    assert project.build().ran == ["build/o"]
    assert (project.read("side/a"), project.rescued()) == ("made\n", ["edited"])
    assert project.build().rested


def test_a_failed_task_owns_what_it_left(project):
    project.write("fail", "")
    project.declare('sh("test -e side || echo half > side; test ! -e fail; touch {o}", o=out("build/o"))')
    project.build(status=1)
    (project / "fail").unlink()
    project.build()
    assert (project.read("side"), project.rescued()) == ("half\n", [])
    assert project.build().rested


def test_an_edit_of_what_a_failed_task_left_is_rescued(project):
    project.declare('sh("echo half > side; echo half > {o}; false", o=out("build/o"))')
    project.build(status=1)
    project.write("side", "mine")
    project.write("build/o", "mine too")
    project.build(status=1)
    assert project.rescued() == ["mine", "mine too"]


@pytest.mark.parametrize(
    "text",
    [
        "echo made > {d}/a",
        "echo made > $TMPDIR/t; mv $TMPDIR/t {d}/a",
        "echo made > {d}/t; mv {d}/t {d}/a",
        "rm -rf {d}; mkdir {d}; echo made > {d}/a",
        "mkdir new; echo made > new/a; mv {d} old; mv new {d}; rm -r old",
        "cd {d}; find . -type f -delete; echo made > a",
    ],
)
def test_a_file_in_an_output_folder_is_rescued_however_it_is_replaced(project, text):
    project.write("build/site/a", "mine")
    project.declare(f'sh({text!r}, d=out_dir("build/site"))')
    project.build()
    assert (project.read("build/site/a"), project.rescued()) == ("made\n", ["mine"])
    if " old" in text:  # To move a file away is to read it, so that counts as an edit.
        project.build()
    assert project.build().rested


def test_effects_own_nothing_and_nobody_owns_git(project):
    project.write(".git/HEAD", "")
    project.declare("""
        sh("echo $RANDOM > deployed").options(name="deploy")
        sh("echo > .git/note; touch {o}", o=out("build/o"))
    """)
    project.build("deploy", "build/o")
    project.ensue("clean")
    assert (project / "deployed").exists() and (project / ".git/note").exists()


def test_a_task_that_edits_a_source_is_never_cached_and_why_says_so(project):
    project.write("shared.log", "mine\n")
    project.declare('sh("wc -l shared.log > {o}; echo ran >> shared.log", o=out("build/o"))')
    project.build()
    assert project.build().ran == ["build/o"]
    said = project.ensue("why", "build/o").stdout
    assert "shared.log" in said and "declare, ignore or delete" in said
    project.ensue("clean")
    assert project.read("shared.log") == "mine\nran\nran\n"


@pytest.mark.parametrize("target", ["done", "build/done"])
def test_a_source_that_a_task_moved_is_never_deleted(project, target):
    project.write("inbox/letter", "the only copy")
    project.declare(f"""
        sh("mkdir -p {target}; find inbox -type f -exec mv -t {target} {{}} +; touch {{o}}", o=out("build/o"))
    """)
    for _ in range(3):
        project.build()
    assert b"the only copy" in everything(project)


def test_a_backup_that_a_formatter_made_is_never_deleted(project):
    project.write("text", "the first draft")
    project.declare('sh("sed -i.bak s/first/second/ text; touch {o}", o=out("build/o"))')
    project.build()
    project.build()
    assert b"the first draft" in everything(project)


def test_what_the_cache_lacks_goes_to_the_trash(project):
    project.write("in", "long work")
    project.declare('sh("grep work {i} > {o}; echo side of $(cat {o}) > side", i=Path("in"), o=out("build/o"))')
    project.build()
    shutil.rmtree(project.cache)
    project.write("in", "broken")
    assert project.build(status=1).stderr.count(".ensue/trash") == 1
    project.write("in", "new work")
    project.build()
    assert {b"long work\n", b"side of long work\n"} <= set(everything(project))
    assert "trash" in project.ensue("cache", "info").stdout
    project.ensue("clean", "--trash")
    assert b"long work\n" not in everything(project)


def test_a_damaged_blob_does_not_count_as_held(project):
    project.write("n", "3000")
    project.declare('sh("seq $(cat n) > {o}", o=out("build/o"))')
    project.build()
    made = (project / "build/o").read_bytes()
    (blob,) = [path for path in project.cache.rglob("*") if path.is_file() and path.read_bytes() == made]
    blob.write_bytes(b"")  # what a power cut leaves
    project.write("n", "broken")
    project.build(status=1)
    assert made in everything(project)


def test_whatever_is_in_the_way_is_rescued_and_never_trimmed(project):
    project.write("build/file/inner", "a folder where a file goes")
    project.write("build/folder", "a file where a folder goes")
    project.write("mine", "behind a link")
    (project / "build/link").symlink_to("../mine")
    project.declare("""
        for path in ("build/file", "build/folder/inner", "build/link"):
            sh("echo made > {o}", o=out(path))
    """)
    assert project.build().stderr.count("rescued") >= 3
    project.ensue("clean")
    project.ensue("cache", "trim", ENSUE_CACHE_SIZE="1")
    assert project.rescued() == ["a file where a folder goes", "a folder where a file goes"]
    assert project.read("mine") == "behind a link"


def test_a_restore_rescues_a_file_that_is_where_an_undeclared_output_goes(project):
    project.declare('sh("echo made > side; touch {o}", o=out("build/o"))')
    other = project.clone("other")
    project.build()
    other.write("side", "mine")
    other.build()
    assert other.rescued() == ["mine"]


def test_a_folder_of_outputs_replaced_by_a_link_to_sources_costs_no_source(project):
    project.write("n", "1")
    project.declare('sh("mkdir -p {d}/sub; cat n > {d}/sub/a", d=out_dir("build/site"))')
    project.build()
    shutil.rmtree(project / "build/site/sub")
    project.write("mine/a", "mine")
    (project / "build/site/sub").symlink_to("../../mine")
    project.build()
    assert b"mine" in everything(project)
    assert project.build().rested


def test_clean_spares_edits_and_files_of_yours(project):
    project.declare('sh("echo made | tee {d}/a > {d}/b", d=out_dir("build/site"))')
    project.build()
    project.write("build/site/a", "edited")
    project.write("build/site/mine", "mine")
    project.ensue("clean")
    assert sorted(os.listdir(project / "build/site")) == ["a", "mine"]


def test_tasks_that_share_a_folder_rerun_alone_and_stay_cacheable(project):
    project.write("build/site/mine", "mine")
    for name in "ab":
        project.write(name, "1")
    project.declare("""
        for name in "ab":
            sh("mkdir -p {d}/sub; cp {i} {d}/sub", i=Path(name), d=out_dir("build/site")).options(name=name)
    """)
    project.build()
    assert project.build().rested
    for name in "ab":
        project.write(name, "2")
        assert project.build().ran == [name]
        assert project.build().rested
    assert project.clone("other").build().restored == ["a", "b"]
    assert project.read("build/site/mine") == "mine"


def test_two_tasks_that_write_one_file_of_a_shared_folder_are_named(project):
    project.declare("""
        for name in ("left", "right"):
            sh("echo {name} > {d}/index", name=name, d=out_dir("build/site")).options(name=name)
    """)
    for _ in range(2):
        said = project.error("run", "-j", "1", status=1)
        assert "'left'" in said and "'right'" in said and "build/site/index" in said


def test_an_overlap_or_a_cycle_is_refused_before_anything_runs(project):
    first = 'sh("touch {o}", o=out("build/first"))\n'
    project.declare(first + 'sh("echo 1 > {o}", o=out("a")), sh("echo 2 > {o}", o=out("./a"))')
    assert "both write a" in project.error("run")
    project.declare(first + '[sh("cp {i} {o}", i=Path(i), o=out(o)) for i, o in ("ab", "ba")]')
    assert "cycle" in project.error("run")
    assert not (project / "build").exists()


@pytest.mark.parametrize("order", [("maker", "reader"), ("reader", "maker")])
@pytest.mark.parametrize("path", ["build/made", "build/site/page"])
def test_reading_what_another_task_makes_fails_whichever_ran_first(project, order, path):
    project.declare(f"""
        maker = sh("echo | tee build/side {{d}}/page > {{o}}", o=out("build/made"), d=out_dir("build/site"))
        maker.options(name="maker")
        sh("cat {path} > {{o}} || true", o=out("build/read")).options(name="reader")
    """)
    for target in order:
        project.spawn("run", target).communicate()
    said = project.error("run", status=1)
    assert "'reader'" in said and "'maker'" in said and path in said and "after" in said


@pytest.mark.parametrize("text", ["chmod -R a+r {d}", "touch {d}/*", "sort -o {d}/mine {d}/mine"])
def test_a_file_in_an_output_folder_that_is_only_touched_stays_yours(project, text):
    project.write("build/site/mine", "mine\n")
    project.declare(f'sh("cat n > {{d}}/page; {text}", d=out_dir("build/site")).options(cache=False)')
    for number in "12":
        project.write("n", number)
        project.build()
        assert project.build().rested
    project.ensue("clean")
    assert project.read("build/site/mine") == "mine\n"


def test_orphans_stay_until_the_whole_graph_is_known(project):
    project.write("names", "ab")
    project.declare("""
        @task
        def fan(names: Path):
            return [sh("touch {o}", o=out(f"build/{name}")) for name in names.read_text()]

        fan(Path("names"))
    """)
    project.build()
    project.write("names", "a")
    assert "unknown" in project.error("clean", "--orphans")
    project.build()
    assert sorted(os.listdir(project / "build")) == ["a", "b"]
    project.ensue("clean", "--orphans")
    assert os.listdir(project / "build") == ["a"]


def test_a_restore_keeps_modes_links_empty_folders_and_equal_files_apart(project):
    project.declare("""
        sh("cd {d}; seq 2000 | tee a b > c; chmod 750 a; chmod 400 b; ln -s a link; ln -s nowhere broken; "
           "mkdir -m 700 empty; touch nothing; ln -s empty to-folder", d=out_dir("build/all"))
    """)

    def described(folder):
        found = {path.name: path.lstat() for path in folder.iterdir()}
        assert all(one.st_nlink == 1 for one in found.values() if stat.S_ISREG(one.st_mode))
        return {name: (one.st_mode, stat.S_ISDIR(one.st_mode) or one.st_size) for name, one in found.items()}

    project.build()
    assert (other := project.clone("other")).build().restored == ["build/all"]
    assert described(other / "build/all") == described(project / "build/all")
    other.write("build/all/c", "edited in place")
    assert (third := project.clone("third")).build().restored == ["build/all"]
    assert third.read("build/all/c") == project.read("build/all/c")


def test_an_output_too_large_for_the_cache_is_tracked_but_not_stored(project):
    project.env["ENSUE_CACHE_SIZE"] = "1M"
    project.declare('sh("seq 400000 > {o}", o=out("build/o"))')
    project.build()
    assert project.build().rested
    assert sum(path.stat().st_size for path in project.cache.rglob("*") if path.is_file()) < 1 << 20
    (project / "build/o").unlink()
    assert project.build().ran == ["build/o"]


def test_a_log_left_beside_a_database_is_removed_before_the_test_runs_again(project):
    project.write("rows", "1")
    project.declare("""
        db = sh("cp rows {o}", o=out("build/db"))
        sh("test ! -e {db}-wal; cp {db} {db}-wal", db=db).options(name="test", always=False)
    """)
    project.build("build/db")
    project.write("rows", "2")
    project.build()
    project.write("rows", "1")
    build = project.build()
    assert (build.restored, build.ran, project.read("build/db-wal")) == (["build/db"], ["test"], "1")


def test_odd_names_and_bytes_pass_through(project):
    names = ["build/a #1 100%.txt", "build/new\nline", "build/caf\udce9", "build/-é*"]
    project.declare(f"""
        for name in {names!a}:
            sh("printf 'caf\\\\351' | tee {{o}} {{o}}.side", o=out(name))
    """)
    assert project.build().ran == sorted(names)
    assert project.build().rested
    shutil.rmtree(project / "build")
    assert project.build().restored == sorted(names)
    assert {(project / (name + end)).read_bytes() for name in names for end in ("", ".side")} == {b"caf\xe9"}
    log = subprocess.run(["ensue", "log", names[2]], cwd=project.root, env=project.env, capture_output=True)
    assert log.stdout == b"caf\xe9"


def test_a_link_to_another_output_is_a_file_of_its_own(project):
    project.write("in", "1")
    project.declare("""
        real = sh("cp in {o}", o=out("build/real"))
        link = sh("ln -s real {o}", real=real, o=out("build/link"))
        sh("cat {link} > {o}", link=link, o=out("build/read"))
    """)
    project.build()
    assert project.build().rested
    project.write("in", "2")
    project.build()
    assert (project.read("build/read"), project.rescued()) == ("2", [])
    (project / "build/link").unlink()
    assert project.build().restored == ["build/link"]


def test_outputs_behind_a_link_to_another_disk_are_owned_like_any(project):
    (project / "../scratch").mkdir()
    (project / "build").symlink_to("../scratch")
    project.declare('sh("cat n > {o}; cat n > {o}.side; cat n >> {d}/a", o=out("build/o"), d=out_dir("build/d"))')
    for text in "121":
        project.write("n", text)
        project.build()
        assert [project.read(f"build/{name}") for name in ("o", "d/a", "o.side")] == [text] * 3
        assert project.build().rested
    assert project.rescued() == []


def test_an_output_may_turn_from_a_file_into_a_folder_and_back(project):
    for text in ['out("build/x")', 'out("build/x/y")', 'out("build/x")'] * 2:
        project.declare(f'sh("echo made > {{o}}", o={text})')
        project.build()
        assert project.build().rested
    assert (project.read("build/x"), project.rescued()) == ("made\n", [])


def test_clean_removes_only_the_folders_that_were_made_for_outputs(project):
    (project / "mine").mkdir()
    project.declare('sh("touch {a} {b}", a=out("mine/deep/a"), b=out("build/deep/b"))')
    project.build()
    project.ensue("clean")
    assert os.listdir(project / "mine") == [] and not (project / "build").exists()


def test_orphans_are_known_behind_a_task_that_always_runs(project):
    project.write("names", "a b")
    project.declare("""
        @task
        def each(names):
            return [sh("touch {o}", o=out(f"build/{name}")) for name in names.split()]
        each(sh("cat names").options(always=True))
    """)
    project.build()
    project.write("names", "a")
    project.build()
    project.ensue("clean", "--orphans")
    assert os.listdir(project / "build") == ["a"]


@pytest.mark.parametrize("name", ["tool.lock", "genome.index"])
def test_a_file_that_another_task_creates_meanwhile_leaves_nothing_due(project, name):
    project.write("ensue.toml", 'jobs = 2\nignore = ["*.sign"]\n')
    project.declare(
        """
        wait = "until test -e {sign}; do sleep 0.01; done"
        sh(f"cat tool.lock || :; touch looked.sign; {wait}; cat tool.lock > {{o}}", sign="made.sign", o=out("reader"))
        sh(f"{wait}; echo pinned > tool.lock; touch made.sign {{o}}", sign="looked.sign", o=out("maker"))
    """.replace("tool.lock", name)
    )
    assert f"'reader' starts again: 'maker' created {name} meanwhile" in project.build().stderr
    assert project.read("reader") == "pinned\n"
    assert project.build().rested
