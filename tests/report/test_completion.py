"""Completion, by pressing Tab in real shells."""

import shutil
import subprocess

import pexpect
import pytest

SETUP = {
    "bash": (["--norc"], 'eval "$(ensue completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -u -D; eval "$(ensue completion zsh)"'),
    "fish": (["--no-config", "--private"], "ensue completion fish | source"),
}
TYPED = {
    "run --dry-r\ttab\t": "run|--dry-run|table",
    "get fit\\[on\t": "get|fit[one]",
    "why 'it is\t": "why|it is $(a) name",
    "why it\t": "why|it is $(a) name",
    "log rate=1:\t": "log|rate=1:two",
    "run spee\t3": "run|speed=3",
    "cache tr\t--si\t": "cache|trim|--size",
    "gra\t--format d\t": "graph|--format|dot",
    "report -o ensuef\t": "report|-o|ensuefile.py",
}


@pytest.fixture
def planned(project):
    project.declare("""
        @task
        def fit(name): return name
        @task
        def table(speed): return [fit("one"), fit("two")]

        table(param("speed", 1))
        sh("true").options(name="it is $(a) name")
        sh("true").options(name="rate=1:two")
    """)
    project.build()
    project.write("ensuefile.py", "raise SystemExit('completion must not import this')")
    return project


@pytest.mark.parametrize("shell", SETUP)
def test_tab_completes_commands_flags_and_tasks(planned, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    # In place of the command: passes completion on, and prints the arguments of any other call.
    script = '#!/bin/sh\n[ "$1" = completion ] && PATH=${PATH#*:} exec ensue "$@"\nIFS="|"; echo "<<$*>>"\n'
    stand_in = planned.write("../bin/ensue", script, executable=True).parent.resolve()
    env = {**planned.env, "PATH": f"{stand_in}:{planned.env['PATH']}", "HOME": str(stand_in), "TERM": "dumb"}
    flags, setup = SETUP[shell]
    with pexpect.spawn(shell, flags, cwd=planned.root, env=env, encoding="utf-8", timeout=60) as terminal:
        terminal.sendline(f"{setup}; ensue ready")
        terminal.expect("<<ready>>")
        for keys, arguments in TYPED.items():
            terminal.sendline(f"ensue {keys}")
            terminal.expect("<<(.*?)>>")
            assert terminal.match[1] == arguments


def test_candidates_leave_out_hidden_tasks_and_need_no_project(planned, tmp_path):
    def offered(line, cwd):
        call = ["ensue", "completion", "fish", f"--line={line}"]
        return sorted(subprocess.check_output(call, cwd=cwd, env=planned.env, text=True).splitlines())

    names = ["fit[one]", "fit[two]", "it is $(a) name", "rate=1:two", "speed=", "table"]
    assert offered("ensue run -k ", planned.root) == names
    assert offered("ensue run -j ", planned.root) == offered("ensue run ", tmp_path) == []
    assert offered("ensue completion ", tmp_path) == ["bash", "fish", "zsh"]
