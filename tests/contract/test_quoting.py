"""A value stays one piece of text wherever the command puts it."""

import subprocess

import pytest

from ensue.execute import shell

VALUES = ["plain", "a  b", "it's; echo ran", '"$(echo ran)" `echo ran` \\\\ \\" $HOME }) * !x']
TEXTS = [
    "printf %s {v}",
    'printf %s "{v}"',
    "printf %s '{v}'",
    "printf %s $'{v}'",
    'printf %s "$unset{v}"',
    ": $((1<<n))\nprintf %s {v}",
    "(( (1)<<n ))\nprintf %s {v}",
    'printf %s "$(case a in a) printf %s {v};; esac)"',
    'x="$(case a in (a) :;; esac)"; printf %s "{v}"',
    'printf %s "`printf %s {v}`"',
    'x=`printf %s "{v}"`; printf %s "$x"',
    'printf %s "${unset:-{v}}"',
    'printf %s "${unset:-"{v}"}"',
    'printf %s "${unset}{v}"',
    "printf %s \\{v}",
    "cat <<'THE END'\n{v}\nTHE END",
    "cat <<END!\n{v}\nEND!",
    ": <<-E'N'D\n\tit's\n\tEND\nprintf %s {v}",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_value_arrives_as_it_is(text):
    for value in [*VALUES, shell.Secret(VALUES[-1])]:
        env = {"PATH": "/usr/bin:/bin"}
        script = shell.script(shell.parse(text, frozenset("v")), lambda hole, value=value: [value], env)
        printed = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True, check=True).stdout
        assert printed.removesuffix("\n") == value, script
