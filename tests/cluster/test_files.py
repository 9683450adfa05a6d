"""What travels to a worker, and what comes back."""

import os

from scratch import eventually


def test_tasks_run_elsewhere_and_their_results_are_cached_as_ever(remote):
    remote.write("in.txt", "abc")
    remote.write("lib/__init__.py", "")
    remote.write("lib/sizes.py", "def of(path):\n    return len(path.read_text())\n")
    remote.write("parts/a.txt", "")
    remote.write("parts/b.txt", "")
    remote.declare("""
        PARTS = len(glob("parts/*.txt"))

        @task
        def measure(text):
            from lib import sizes
            return [sizes.of(text), PARTS, os.stat(".").st_ino, "x" * 10_000]

        @task
        def double(number):
            return 2 * number

        @task
        def total(found):
            return [double(found[0]), found[1], found[2], len(found[3])]

        total(measure(sh("cat {src} {src} > {dst}", src=Path("in.txt"), dst=out("build/twice"))))
    """)
    size, parts, folder, length = remote.value("total")
    assert (size, parts, length) == (12, 2, 10_000) and folder != remote.root.stat().st_ino
    assert remote.build().rested

    (remote / "build/twice").unlink()
    remote.replace("lib/sizes.py", "len(", "1 + len(")
    again = remote.build()
    assert again.restored == ["build/twice"] and "measure" in again.ran and remote.read("build/twice") == "abcabc"


def test_a_task_gets_the_files_that_it_asks_for_as_it_runs_and_no_others(remote, cluster, tmp_path):
    remote.write("read.txt", "one")
    remote.write("flag", "")
    remote.write("listed/deep/a.txt", "listed, and never asked for")
    remote.write("real/linked.txt", "linked")
    remote.write("local.cfg", "ignored")
    remote.write("unrelated.key", "never asked for")
    (remote / "link").symlink_to(remote / "real")
    (tmp_path / "beside.txt").write_text("beside")
    remote.declare(f"""
        sh('''echo >> {tmp_path}/tries; ls > /dev/null
              (cat read.txt link/linked.txt ../beside.txt local.cfg; test -e flag && echo flagged
               find listed -type f) > {{dst}}''', dst=out("build/seen")).options(ignore=["*.cfg"])
    """)
    remote.build()
    assert remote.read("build/seen") == "onelinkedbesideignoredflagged\nlisted/deep/a.txt\n"
    assert (tmp_path / "tries").read_text() == "\n" and not cluster.holders(b"never asked for")
    remote.write("local.cfg", "")
    assert remote.build().rested

    remote.write("listed/deep/b.txt", "")
    assert "listed/deep" in remote.build().why("build/seen") and "b.txt" in remote.read("build/seen")


def test_files_that_are_found_one_by_one_cost_no_further_try(remote, tmp_path):
    for number in range(60):
        remote.write(f"chain/{number}.txt", str(number + 1))
    remote.declare(f"""
        sh("echo >> {tmp_path}/tries; n=0; while test -e chain/$n.txt; do read n < chain/$n.txt || true; done; echo $n > {{dst}}",
           dst=out("build/end"))
    """)  # noqa: E501
    remote.build()
    assert remote.read("build/end") == "60\n" and (tmp_path / "tries").read_text() == "\n"


def test_all_that_a_task_makes_comes_back_and_is_its_own(remote):
    remote.write("site/index", "by hand")
    remote.write("site/other", "not the task's")
    (remote / "logs").mkdir()
    remote.declare("""
        sh('''echo page > {site}/index; mkdir -p {site}/empty build/notes; ln -s index {site}/link
              echo same | tee {site}/a > build/notes/undeclared; chmod 750 {site}/a
              touch logs/site; head -c 20000000 /dev/zero > {site}/large''', site=out_dir("site"))
    """)

    def is_whole():
        assert remote.read("site/link") == "page\n" and os.readlink(remote / "site/link") == "index"
        assert remote.read("site/a") == remote.read("build/notes/undeclared") == "same\n"
        assert (remote / "site/a").stat().st_mode & 0o777 == 0o750 and (remote / "site/empty").is_dir()
        assert os.listdir(remote / "logs") == ["site"]
        return (remote / "site/large").stat().st_size == 20_000_000

    assert remote.build().ran == ["site"] and is_whole() and remote.rescued() == ["by hand"]
    remote.ensue("clean", ENSUE_CLUSTER="")
    assert os.listdir(remote / "site") == ["other"] and not (remote / "build/notes").exists()
    assert remote.build().restored == ["site"] and is_whole()


def test_nothing_comes_back_that_a_task_may_not_own(remote, tmp_path):
    remote.write("source.txt", "mine")
    (remote / "shared").mkdir()
    (remote / "shared/door").symlink_to(tmp_path)
    remote.declare(f"""
        sh("mkdir -p .git/hooks; touch .git/hooks/pre-commit {{dst}}", dst=out("build/git"))
        sh("touch {{dst}}/mine {{dst}}/door/through", dst=out_dir("shared"))
        sh("echo stray > ../escaped; touch {{dst}}", dst=out("build/above"))
        sh("touch {{dst}}", dst=out("{tmp_path}/absolute")).options(name="absolute")

        @task
        def where():
            return Path("source.txt").resolve()

        where()
    """)
    run = remote.build("-k", status=1)
    assert run.failed == ["absolute", "build/git", "where"]
    assert "lies in a Git repository" in run.why("build/git") and "shared_disk" in run.why("absolute")
    assert remote.read("source.txt") == "mine" and not (remote / ".git").exists()
    assert not {"escaped", "absolute", "through"} & set(os.listdir(tmp_path)) and (remote / "shared/mine").exists()
    assert [path.read_text() for path in (remote / ".ensue/trash").rglob("escaped")] == ["stray\n"]
    assert "wrote ../escaped, outside the project" in run.stderr


def test_a_build_folder_may_be_a_link_to_another_disk(remote, tmp_path):
    (tmp_path / "disk").mkdir()
    (remote / "build").symlink_to(tmp_path / "disk")
    remote.declare("""
        first = sh("echo one | tee {dst} > build/first.note", dst=out("build/first"))
        sh("cat {src} build/first.note > {dst}", src=first, dst=out("build/second"))
    """)
    remote.build()
    assert (tmp_path / "disk/second").read_text() == "one\none\n" and remote.build().rested


def test_a_worker_keeps_what_it_was_sent_but_no_secret(remote, cluster):
    remote.write("data.txt", "sent once")
    remote.declare("""
        sh("cat {src} > {dst}; echo {key} | tee -a {dst}", src=Path("data.txt"), key=env("KEY", secret=True),
           dst=out("build/a")).options(cpus=2)
    """)
    run = remote.build(KEY="hunter2")
    assert remote.read("build/a") == "sent oncehunter2\n" and "***" in run.stderr and "hunter2" not in run.stderr
    eventually(lambda: not cluster.holders(b"hunter2") and len(cluster.holders(b"sent once")) == 1)
    (blob,) = cluster.holders(b"sent once")
    inode = blob.stat().st_ino
    assert remote.build("--force", KEY="hunter2").ran == ["build/a"] and blob.stat().st_ino == inode


def test_an_effect_runs_once_on_a_worker_and_tasks_that_cannot_travel_run_here(remote, cluster, tmp_path):
    remote.write("deep/hidden.txt", "there")
    remote.write("unrelated.key", "no task reads this")
    remote.declare(f"""
        from ensue import state

        sh("(pwd; cat deep/hidden.txt) > {{dst}}", dst=out("build/untraced")).options(trace=False)
        sh("mkdir -p {{kept}}; pwd > {{dst}}", kept=state("kept"), dst=out("build/stateful"))
        sh("(echo try; cat deep/hidden.txt; pwd) >> {tmp_path}/deployed").options(name="deploy")
    """)
    remote.build("deploy", "build/*")
    assert remote.read("build/untraced") == f"{remote.root}\nthere"
    assert remote.read("build/stateful") == f"{remote.root}\n"
    assert (tmp_path / "deployed").read_text().startswith(f"try\nthere{cluster.folder}")
    assert not cluster.holders(b"no task reads this")


def test_work_that_goes_on_from_its_outputs_is_sent_them(remote):
    remote.write("in/a", "a")
    remote.declare("""
        @task(retries=1)
        def train(folder):
            if not (folder / "checkpoint").exists():
                (folder / "checkpoint").write_text("half")
                raise RuntimeError("preempted")
            (folder / "checkpoint").write_text((folder / "checkpoint").read_text() + " and half")

        @task
        def copy(source, target, changes: Changes):
            for path in changes.added:
                (target / path.name).write_text(str(changes.incremental))

        train(out_dir("build/model", resume=True))
        copy(Path("in"), out_dir("build/copy"))
    """)
    assert "preempted; try 2 of 2" in remote.build().stderr and remote.read("build/model/checkpoint") == "half and half"
    remote.write("in/b", "b")
    assert remote.build().ran == ["copy"]
    assert (remote.read("build/copy/a"), remote.read("build/copy/b")) == ("False", "True")


def test_verify_and_calls_from_python_use_the_cluster_too(remote):
    remote.declare('sh("echo $$ > {dst}", dst=out("build/folder"))')
    remote.build()
    assert "build/folder differs" in remote.ensue("verify", status=1).stdout
    printed = remote.script("""
        import os, ensue

        @ensue.task
        def folder():
            return os.stat(".").st_ino

        print(ensue.run(folder()) != os.stat(".").st_ino)
    """)
    assert printed == "True\n"


def test_on_a_shared_disk_tasks_run_in_place(remote):
    remote.write("ensue.toml", "shared_disk = true")
    remote.write("hidden.txt", "one")
    remote.declare("""
        @task
        def large():
            return "x" * 10_000

        @task
        def place(text, dst):
            dst.write_text(f"{os.getcwd()} {len(text)} {open('hidden.txt').read()}")

        place(large(), out("build/place"))
    """)
    remote.build()
    assert remote.read("build/place") == f"{remote.root} 10000 one" and remote.build().rested
    remote.write("hidden.txt", "two")
    assert remote.build().ran == ["place"] and remote.read("build/place").endswith("two")
