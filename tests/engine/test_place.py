"""A result that holds the project's path is reused only there, also where the path is compressed."""

import shutil

import pytest

TASKS = """
    import gzip

    @task
    def packed(where, size):
        return {"text": gzip.compress(os.path.realpath(where).encode() * 9 + os.urandom(size))}

    @task
    def table(where, to):
        import pyarrow.parquet

        rows = pyarrow.table({"a": ["!", os.path.realpath(where) * 9, "z"]})
        pyarrow.parquet.write_table(rows, to, compression="gzip")

    for name, where in {"tied": "data", "free": "/usr"}.items():
        sh("realpath {p} {p} | gzip > {to}", p=where, to=out(f"build/{name}.gz")).options(name=f"{name} small")
        large = "(head -c 3000000 /dev/urandom; realpath {p} {p}) | gzip > {to}/a"
        sh(large, p=where, to=out_dir(f"build/{name}")).options(name=f"{name} large")
        packed(where, 0).options(name=f"{name} value")
        packed(where, 5000).options(name=f"{name} large value")
        table(where, out(f"build/{name}.parquet")).options(name=f"{name} table")
    sh("(echo LZIP; head -c 1 /dev/zero) > {to}", to=out("build/closed")).options(name="tied for want of a search")
"""


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.slow
def test_only_the_results_with_a_compressed_path_are_made_again_elsewhere(project, is_shared):
    if is_shared:
        project.env.update(ENSUE_REMOTE=str(project.root.parent / "team"), ENSUE_PUSH="1")
    project.declare(TASKS)
    names = project.build().ran
    other = project.clone("other", share_cache=not is_shared)
    there = other.build()
    assert there.restored == [name for name in names if name.startswith("free")]
    assert str(project.root) in there.why("tied small")
    assert other.build().rested and project.build().rested


@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs GCC")
def test_the_path_in_compressed_debug_information_is_found(project):
    project.write("a.c", "".join(f"int a_name_that_compresses_well_{n};\n" for n in range(200)))
    project.declare("""
        compile = "gcc -gdwarf-4 -gz -c a.c -o {o}"
        sh(compile, o=out("build/tied.o"))
        sh(compile + " -ffile-prefix-map=$PWD=.", o=out("build/free.o"))
    """)
    project.build()
    assert bytes(project.root) not in (project / "build/tied.o").read_bytes()
    assert project.clone("other").build().restored == ["build/free.o"]


@pytest.mark.parametrize("variables", [{}, {"API_TOKEN": "a-token-that-no-task-reads"}], ids=["plain", "with a secret"])
def test_a_task_that_returns_many_tasks_is_restored_elsewhere(project, variables):
    project.declare("""
        @task
        def square(n):
            return n * n

        @task
        def study():
            return [square(n) for n in range(40)]

        study()
    """)
    assert "study" in project.build(**variables).ran
    there = project.clone("other").build(**variables)
    assert there.ran == [] and "study" in there.restored
