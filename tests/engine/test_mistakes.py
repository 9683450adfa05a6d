"""Each mistake is named with its place and the way out, and without Ensue's own frames."""

import pytest

F = "@task\ndef f(x):\n    return x\n"


@pytest.mark.parametrize(
    "text, words",
    [
        ("sh('true'", ["ensuefile.py:4", "SyntaxError"]),
        ("import nowhere", ["ensuefile.py:4", "nowhere"]),
        ("sh('cat {x} > {o}', x=Path('inptu.txt'), o=out('o'))", ["ensuefile.py:4", "Did you mean input.txt"]),
        ("sh('cat {x}', x=Path('https://example.org/a'))", ["ensuefile.py:4", "URL"]),
        ("sh('true').options(cpu=2)", ["ensuefile.py:4", "Did you mean cpus"]),
        ("sh('true').options(memory='lots')", ["2G"]),
        ("sh('x', a=out('build/a'))\nsh('y', a=out('build/a/b'))", ["ensuefile.py:4", "ensuefile.py:5", "inside"]),
        ("sh('x', a=out('.git/config'))", ["no task may own"]),
        ("sh('x', a=Path('input.txt'), b=out('input.txt'))", ["cycle"]),
        ("sh('x').options(name='n')\nsh('y').options(name='n')", ["already used"]),
        (F + "f(open('input.txt'))", ["ensuefile.py:7", "cannot be stored"]),
        (F + "f(1, 2)", ["ensuefile.py:7", "does not fit"]),
        (F + "if f(1):\n    pass", ["ensuefile.py:7", "has not run yet"]),
        (F + "x = []\nx.append(x)\nf(x)", ["nested over"]),
    ],
)
def test_in_the_build_file(project, text, words):
    project.write("input.txt", "")
    project.declare(text)
    message = project.error("run")
    assert all(word in message for word in words), message


def test_in_a_task(project):
    project.declare("@task\ndef f():\n    return {}['k']\n@task\ndef g():\n    return open(__file__)\nf(), g()")
    message = project.error("run", "-k", status=1)
    assert "ensuefile.py:6: KeyError: 'k'" in message and "cannot be stored" in message


def test_in_the_call(project):
    assert "ensue init" in project.error("run")
    project.declare(F + "f(param('fast', False)).options(name='report')")
    assert "Did you mean run" in project.error("rnu")
    assert "Did you mean report" in project.error("run", "reprot")
    assert "Did you mean fast" in project.error("run", "fats=1")
    assert "true or false" in project.error("run", "fast=maybe")
    assert project.value("report", "fast=TRUE") is True


def test_files_as_editors_save_them(project):
    (project / "ensuefile.py").write_bytes(b"\xef\xbb\xbffrom ensue import *\r\nsh('echo {n}', n=param('n', 1))\r\n")
    (project / "ensue.toml").write_bytes(b"\xef\xbb\xbfcache-size = '1 GB'\r\n[params]\r\nn = 2\r\n")
    assert project.value("echo") == "2"
    project.write("ensue.toml", "ignor = []")
    assert "Did you mean ignore" in project.error("run")


def test_in_a_scripts_task(project):
    said = project.script("""\
        import ensue

        @ensue.task
        def bad():
            return 1 / 0

        try:
            ensue.run(bad())
        except ensue.TaskFailed as failure:
            print(failure)
    """)
    assert "script.py:5: ZeroDivisionError" in said
