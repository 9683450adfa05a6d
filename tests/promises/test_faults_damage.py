"""A full disk, a cache that cannot be written, and damage to the cache or the history."""

import os
import random
import resource
import shutil
import subprocess

import pytest
from scratch import Project

PIPELINE = """
    @task
    def numbers(file: Path):
        return file.read_text().split()

    @task
    def total(words):
        return sum(map(int, words))

    total(numbers(sh("seq $(cat n) > {o}; cat {o} > {o}.side; echo said", o=out("build/o"))))
"""
PLACES = ["cache/v1/blobs", "cache/v1/keys", "project/.ensue"]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def built(project):
    project.write("n", "2000")
    project.declare(PIPELINE)
    project.build()
    return project


@pytest.fixture
def small_disk():
    """Mounts a tmpfs, where that is allowed."""
    mounted = []

    def mount(folder, size):
        folder.mkdir(exist_ok=True)
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], capture_output=True
        ).returncode:
            pytest.skip("mounting is not allowed here")
        mounted.append(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def run_with(project, before, *words, prefix=()):
    done = subprocess.run(
        [*prefix, "ensue", *words], cwd=project.root, env=project.env, capture_output=True, text=True, preexec_fn=before
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def limit_files():
    """The disk is full only for Ensue: a task may lift the limit. Under a lower one Python tears its bytecode."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))


def as_ordinary_user(project, *words):
    """Root keeps its name, and so can reach the interpreter, but loses its right to ignore permissions."""
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
    if prefix and not (shutil.which("setpriv") and subprocess.run([*prefix, "true"]).returncode == 0):
        pytest.skip("root cannot give up its rights here")
    return run_with(project, None, *words, prefix=prefix)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("harm", ["emptied", "cut", "flipped", "gone", "folders"])
def test_damage_costs_only_time(built, place, harm):
    chance = random.Random(0)
    for path in files_in(built.root.parent / place):
        data = bytearray(path.read_bytes() or b"?")
        data[chance.randrange(len(data))] ^= 0xFF
        path.unlink()
        if harm == "folders" and place.startswith("cache"):
            path.mkdir()
        elif harm != "gone":
            path.write_bytes({"emptied": b"", "cut": data[: len(data) // 2]}.get(harm, data))
    shutil.rmtree(built / "build")
    built.replace("ensuefile.py", "sum(", "1 + sum(")
    assert built.value("total") == 2001001
    assert built.read("build/o") == built.read("build/o.side")
    assert built.build().rested


def test_an_entry_that_lacks_one_file_is_a_miss(project):
    project.declare('sh("seq $(cat n) > {a}; seq 2 $(cat n) > {b}", a=out("a"), b=out("b"))')
    for number in ("2000", "3000"):
        project.write("n", number)
        project.build()
    (lost,) = [path for path in files_in(project.cache / "v1/blobs") if path.stat().st_size == 8891]
    lost.unlink()
    project.write("n", "2000")
    assert project.build().ran == ["a"]
    assert project.read("a").endswith("\n2000\n") and project.read("b").endswith("\n2000\n")


def test_without_history_no_bytes_are_deleted_that_the_cache_lacks(built):
    made = built.read("build/o")
    shutil.rmtree(built.cache)
    (built / ".ensue/history.1").write_text("damaged")
    built.write("n", "3")
    assert built.value("total") == 6
    assert made in built.rescued()


def test_without_history_right_outputs_are_taken_back_in_place(built):
    shutil.rmtree(built / ".ensue")
    assert (built.build().ran, built.rescued()) == ([], [])
    built.write("n", "3")
    built.build()
    assert built.build().rested


def test_history_cut_at_any_point_leaves_nothing_stale(built):
    built.write("n", "3")
    built.build()
    history = (built / ".ensue/history.1").read_bytes()
    for part in range(1, 8):
        (built / ".ensue/history.1").write_bytes(history[: len(history) * part // 8])
        built.write("n", "2000" if part % 2 else "3")
        assert built.value("total") == (2001000 if part % 2 else 6)
        assert built.read("build/o") == built.read("build/o.side")


@pytest.mark.parametrize("how", ["tmpfs", "limit"])
def test_outputs_that_do_not_fit_in_the_cache_stay_and_do_not_count_as_held(project, small_disk, how):
    if how == "tmpfs":
        small_disk(project.cache, "256k")
    project.write("n", "400000")
    project.declare('sh("ulimit -f unlimited; seq $(cat n) > {o}", o=out("build/o"))')
    done = run_with(project, limit_files if how == "limit" else None, "run")
    assert done.returncode == 0 and "cannot write to the cache" in done.stderr
    made = project.read("build/o")
    assert made.endswith("\n400000\n") and project.build().rested
    assert files_in(project.cache / "v1/keys") == files_in(project.cache / "v1/tmp") == []
    project.write("n", "broken")
    project.build(status=1)
    assert [path.read_text() for path in files_in(project / ".ensue/trash")] == [made]


@pytest.mark.parametrize("first", [True, False], ids=["first run", "later run"])
def test_a_disk_that_fills_at_any_point_gives_a_message_and_the_next_run_is_right(tmp_path, small_disk, first):
    small_disk(disk := tmp_path / "disk", "4m")
    for pages in (0, 1, 2, 4, 7, 11, 16, 24, 36):
        project = Project(disk / "project", disk / "cache")
        project.write("n", "2000")
        project.declare(PIPELINE)
        if not first:
            project.build()
        project.write("n", "3000")
        room = os.statvfs(disk)
        (disk / "ballast").write_bytes(bytes((room.f_bavail - pages) * room.f_frsize))
        done = run_with(project, None, "get", "total")
        assert done.stdout == "4501500\n" if done.returncode == 0 else "No space left" in done.stderr, done.stderr
        (disk / "ballast").unlink()
        assert project.value("total") == 4501500
        assert project.read("build/o") == project.read("build/o.side")
        assert project.build().rested
        shutil.rmtree(project.root)
        shutil.rmtree(project.cache)


def test_a_restore_that_does_not_fit_leaves_no_half_file(project):
    project.declare('sh("seq $(cat n) > {o}", o=out("build/o"))')
    for number in ("400000", "3"):
        project.write("n", number)
        project.build()
    project.write("n", "400000")
    assert run_with(project, limit_files, "run").returncode == 1
    assert project.read("build/o") == "1\n2\n3\n"
    assert project.build().restored == ["build/o"]


def test_a_read_only_cache_still_gives_and_costs_one_warning(built):
    subprocess.run(["chmod", "-R", "a-w", built.cache], check=True)
    shutil.rmtree(built / "build")
    assert "1 from cache" in as_ordinary_user(built, "run").stderr
    built.write("n", "3000")
    done = as_ordinary_user(built, "get", "total")
    assert (done.stdout, done.stderr.count("cannot write to the cache")) == ("4501500\n", 1)
    assert "3 up to date" in as_ordinary_user(built, "run").stderr
    subprocess.run(["chmod", "-R", "u+w", built.cache], check=True)


def test_a_cache_that_cannot_exist_costs_one_warning(project):
    project.cache.write_text("a file")
    project.write("n", "2000")
    project.declare(PIPELINE)
    assert project.build().stderr.count("cannot write to the cache") == 1
    assert project.value("total") == 2001000


def test_a_read_only_folder_that_a_task_left_is_removed_restored_and_reused(project):
    locks = 'sh("mkdir {d}/sub; cat n > {d}/sub/a; chmod -R a-w {d}", d=out_dir("build/locked"))'
    project.declare(locks)
    for number in "121":
        project.write("n", number)
        done = as_ordinary_user(project, "run")
        assert done.returncode == 0, done.stderr
        assert project.read("build/locked/sub/a") == number
    assert "1 from cache" in done.stderr and (project / "build/locked/sub").stat().st_mode & 0o222 == 0
    project.declare('sh("echo new > {o}", o=out("build/locked/sub/b"))')
    assert as_ordinary_user(project, "run").returncode == 0
    assert as_ordinary_user(project, "clean", "--orphans").returncode == 0
    assert os.listdir(project / "build/locked/sub") == ["b"]


def test_a_file_that_becomes_readable_counts(project):
    project.write("private", "text").chmod(0)
    project.declare('sh("cat private > {o} || true", o=out("build/o"))')
    assert as_ordinary_user(project, "run").returncode == 0
    (project / "private").chmod(0o644)
    as_ordinary_user(project, "run")
    assert project.read("build/o") == "text"


def test_a_folder_that_becomes_readable_counts(project):
    project.write("private/a", "text").parent.chmod(0)
    project.declare('sh("ls private > {o} || true", o=out("build/o"))')
    assert as_ordinary_user(project, "run").returncode == 0
    (project / "private").chmod(0o755)
    as_ordinary_user(project, "run")
    assert project.read("build/o") == "a\n"


def test_a_read_only_project_is_refused_by_name(built):
    subprocess.run(["chmod", "-R", "a-w", built.root], check=True)
    done = as_ordinary_user(built, "run", "--force")
    subprocess.run(["chmod", "-R", "u+w", built.root], check=True)
    assert done.returncode and ".ensue" in done.stderr
