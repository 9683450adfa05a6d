"""Outputs that are declared temporary."""

import pytest

CHAIN = """
    raw = sh("seq {n} > {to}", n=param("n", 5000), to=out("build/raw", temporary=True))
    flipped = sh("tac {raw} > {to}", raw=raw, to=out("build/flipped", temporary=True))
    top = sh("head -n {k} {flipped} > {to}", flipped=flipped, k=param("k", 1), to=out("build/top"))
    sh("cat {top} > {to}; echo {word} >> {to}", top=top, word=param("word", "a"), to=out("build/end"))
"""


def present(project):
    return sorted(path.name for path in (project / "build").iterdir())


@pytest.fixture
def chain(project):
    project.declare(CHAIN)
    project.build()
    return project


def test_they_are_neither_kept_nor_missed(chain):
    assert present(chain) == ["end", "top"]
    assert not any(b"4998\n4999\n" in path.read_bytes() for path in chain.cache.rglob("*") if path.is_file())
    assert chain.build().rested and chain.build().rested
    assert chain.build("word=b").ran == ["build/end"]
    other = chain.clone("other")
    assert other.build().ran == [] and other.read("build/end") == "5000\na\n"


def test_a_chain_is_made_again_for_a_task_that_must_execute(chain):
    assert chain.build("k=2").ran == ["build/end", "build/flipped", "build/raw", "build/top"]
    assert chain.read("build/top") == "5000\n4999\n" and present(chain) == ["end", "top"]
    chain.ensue("verify", "k=2")
    assert present(chain) == ["end", "top"]


def test_one_that_is_named_or_edited_stays(chain):
    assert chain.build("build/raw").ran == ["build/raw"] and "raw" in present(chain)
    chain.write("build/raw", "mine\n")
    chain.build()
    assert chain.rescued() == ["mine\n"]


def test_it_stays_until_every_user_has_succeeded(project):
    project.declare("""
        both = sh("echo 1 > {a}; echo 2 > {b}", a=out("build/a", temporary=True), b=out("build/b"))
        for name in ("x", "y"):
            sh("cat {a} input.{name} > {to}", a=both["a"], name=name, to=out(f"build/{name}"))
    """)
    project.write("input.x", "x")
    project.build("-k", status=1)
    assert "a" in present(project)
    project.write("input.y", "y")
    assert project.build().ran == ["build/y"] and "a" not in present(project)
    project.build()
    project.write("input.x", "X")
    project.write("input.y", "Y")
    assert project.build("-j2").ran == ["build/a", "build/x", "build/y"]
    assert (project.read("build/x"), project.read("build/y")) == ("1\nX", "1\nY") and "a" not in present(project)


def test_an_undeclared_read_has_it_made_again(project):
    project.write("last.sh", "echo none\n")
    project.declare("""
        raw = sh("echo raw > {to}", to=out("build/raw", temporary=True))
        copy = sh("cp {raw} {to}", raw=raw, to=out("build/copy"))
        sh("sh last.sh {copy} > {to}", copy=copy, to=out("build/end"))
    """)
    project.build(), project.build()
    project.write("last.sh", "cat build/raw || true\n")
    project.build()
    assert project.read("build/end") == "raw\n" and project.build().rested


def test_a_folder_that_held_one_has_not_changed(project):
    project.declare("""
        raw = sh("echo raw > {to}", to=out("parts/raw", temporary=True))
        text = "cat {parts}/* > {to}; echo {n} >> {to}"
        sh(text, parts=Path("parts"), n=param("n", 1), to=out("build/all")).options(after=raw)
    """)
    project.build()
    assert not (project / "parts/raw").exists() and project.build().rested
    project.build("n=2")
    assert project.read("build/all") == "raw\n2\n"


LOOKING = 'sh("cat {a} > {to}; ls build/tmp > ../seen.{n}", a=last, n=n, to=out(f"build/tmp/{n}", temporary=True))'


@pytest.mark.parametrize("is_added", [False, True], ids=["planned", "added"])
def test_each_goes_while_the_run_goes_on(project, is_added):
    project.declare(f"""
        def chain():
            last = sh("echo x > {{to}}", to=out("build/tmp/0", temporary=True))
            for n in (1, 2, 3):
                last = {LOOKING}.options(trace=False)
            return sh("cp {{a}} {{to}}", a=last, to=out("build/end"))

        {"task(chain)()" if is_added else "chain()"}
    """)
    project.build()
    assert [project.read(f"../seen.{n}").split() for n in (2, 3)] == [["1", "2"], ["2", "3"]]
    assert project.read("build/end") == "x\n" and not any((project / "build/tmp").iterdir())


def test_none_is_made_twice_in_one_run(project):
    project.declare("""
        raw = sh("echo made >> ../count; echo raw > {to}", to=out("parts/raw", temporary=True)).options(trace=False)
        ends = []
        for name in "ab":
            middle = sh("cp {raw} {to}", raw=raw, to=out(f"build/{name}.tmp", temporary=True))
            ends.append(sh("cat {m} > {to}; echo {n} >> {to}", m=middle, n=param("n", 1), to=out(f"build/{name}")))
        sh("cat {parts}/* {ends} > {to}", parts=Path("parts"), ends=ends, to=out("build/all"))
    """)
    for n in (1, 2):
        project.build("-j1", f"n={n}")
        assert project.read("../count") == "made\n" * n and not (project / "parts/raw").exists()


def test_it_stays_for_a_user_that_is_not_in_this_run(project):
    project.declare("""
        raw = sh("echo raw > {to}", to=out("build/raw", temporary=True))
        for name in "xy":
            sh("cp {raw} {to}", raw=raw, to=out(f"build/{name}"))
    """)
    project.build("build/x")
    assert project.build().ran == ["build/y"] and present(project) == ["x", "y"]
