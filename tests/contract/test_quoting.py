"""A value stays one piece of text wherever the command puts it. Real bash is the judge."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensue.errors import EnsueError
from ensue.execute import shell, shell_syntax

HOSTILE = '"$(echo ran)" `echo ran` \\\\ \\" $HOME }) * !x'
VALUES = ["plain", "5", "END", "done", "", "a  b", "it's; echo ran", "a\n\tb\nEND\nc", HOSTILE]
TEXTS = [
    "printf %s {v}",
    'printf %s "{v}"',
    "printf %s '{v}'",
    "printf %s $'{v}'",
    'printf %s "$unset{v}"',
    "printf %s $unset{v}",
    "printf %s {v}>&1",
    "printf %s {v}</dev/null",
    "true |# it's fine\ncat; printf %s {v}",
    "(true)# it's fine\nprintf %s {v}",
    ": $(true)#'\n'; printf %s {v}",
    ": ${unset:- #'}'}; printf %s {v}",
    ": $((1<<n))\nprintf %s {v}",
    "(( (1)<<n ))\nprintf %s {v}",
    'printf %s "$(case a in a) printf %s {v};; esac)"',
    'x="$(case a in (a) :;; esac)"; printf %s "{v}"',
    'printf %s "`printf %s {v}`"',
    'x=`printf %s "{v}"`; printf %s "$x"',
    'printf %s "${unset:-{v}}"',
    'printf %s "${unset:-"{v}"}"',
    'printf %s "${unset}{v}"',
    "x=a; printf %s \"${x/a/'{v}'}\"",
    "printf %s \\{v}",
    "cat <<'THE END'\n{v}\nTHE END",
    "cat <<END!\n{v}\nEND!",
    "cat <<END\n$unset{v}\nEND",
    "cat <<END\n${unset:-{v}}\nEND",
    "cat <<-END\n\t{v}\n\tEND",
    "cat <<-\\END\n\t{v}\n\tEND",
    ": <<A; cat <<'END'\nit's\nA\n{v}\nEND",
    ": <<-E'N'D\n\tit's\n\tEND\nprintf %s {v}",
    "f() { printf %s {v}; }; export -f f; bash -c f",
]


def bash(text, **arguments):
    env = {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
    script = shell.script(shell.parse(text, frozenset(arguments)), lambda hole: arguments[hole.name], env)
    done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr) == (0, b""), script
    return os.fsdecode(done.stdout)


@pytest.mark.parametrize("text", TEXTS)
def test_a_value_arrives_as_it_is(text):
    for value in [*VALUES, shell.Secret(HOSTILE)]:
        assert bash(text, v=[value]).removesuffix("\n") == value


@pytest.mark.parametrize(
    "text, words, expected",
    [
        ("echo {1..{v}}", ["3"], "1 2 3"),
        ("echo {a,{v}}.c", ["b c"], "a.c b c.c"),
        ("echo {{v}}", ["1..3"], "{1..3}"),
        ("echo {{v}}", ["a,b"], "{a,b}"),
        ('echo $(({v} + 1)) "$(({v}<<1))"', ["4"], "5 8"),
        ('x=abcdef; echo "${x:0:{v}}"', ["2"], "ab"),
        ("name=1; echo ${{v}}", ["name"], "1"),
        ("for {v} in 1; do echo $i; done", ["i"], "1"),
        ("echo a 2>&{v}", ["1"], "a"),
        ("printf '<%s>' -I{v}.c", ["a b", "c"], "<-Ia b><c.c>"),
        ("printf '<%s>' \"{v}\" '{v}'", ["a b", "c"], "<a b c><a b c>"),
        ("printf '<%s>' a {v} \"{v}\" {v}#", [], "<a><><#>"),
        ("{v} x=1 printenv x", [], "1"),
        ("echo 2{v}>&1", [], "2"),
        ("printf %s \"\\{v}\" '\\{v}'", ["n"], "\\n\\n"),
        ("cat <<'END'\n$x \\$ `a` {v}\\\nEND", ["$y"], "$x \\$ `a` $y\\"),
        ("echo $# $LINENO {v} | head -1", ["a\nb"], "0 1 a"),
    ],
)
def test_a_value_works_as_part_of_the_syntax_around_it(text, words, expected):
    assert bash(text, v=words).removesuffix("\n") == expected


@pytest.mark.parametrize("text", ["echo $(({v}))", "n={v}; [[ $n -eq 1 ]]", "a=(1); echo ${a[{v}]}", "let {v}"])
def test_a_value_that_arithmetic_would_run_is_refused(text):
    with pytest.raises(EnsueError, match="the argument v holds a command"):
        bash(text, v=["a[$(echo ran >&2)]"])


# Each of these turns a command that prints the value into another that does.
WRAPPERS = [
    "( @\n)",
    "{ @\n}",
    "if true; then @\nfi",
    "case a in a) @\n;; esac",
    "f() { @\n}; f",
    'x="$( @\necho .)"; printf %s "${x%.}"',
    "cat <( @\n)",
    "# it's \"a` {v} $(\n@",
    "true;# don't\n@",
    "true &&# don't\n@",
    ": '#' \"it's\" \\' a#b $# ${#x} $'\\'' \\ #\\'\n@",
    ': $((2#1 << 1)) <<< "\'"\n@',
    ": <<'X'\nit's $( \"\nX\n@",
    ": <<X\nit's \"{v}\nX\n@",
]
PRINTERS = [text for text in TEXTS if "<<" not in text and "$(" not in text and "`" not in text]
PRINTERS += [f"head -c -1 <<{word}\n{{v}}\nEND\n" for word in ("END", "'END'", "-END", '-"END"')]
PIECES = [*"'\"$`\\ \t\n*{}#;()<>&|=,.!~-5é\udcff", "END", "$(", "${", "..", "\x01", "\x7f"]
WORDS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(PRINTERS), st.lists(st.sampled_from(WRAPPERS), max_size=3), WORDS)
def test_any_value_arrives_in_any_nest_of_constructs(text, wrappers, value):
    for wrapper in wrappers:
        text = wrapper.replace("@", text)
    assert bash(text, v=[value]) == value


@pytest.mark.parametrize("context", ["bare", "single", "double", "ansi", "default", "document"])
def test_nothing_runs_even_where_the_scanner_is_wrong(context, tmp_path):
    assert context in shell_syntax.Context.__args__
    value = "'; touch ran; '\"; touch ran; \"$(touch ran)`touch ran`\nEND\ntouch ran\n"
    for text in TEXTS:
        before, _, after = text.partition("{v}")
        template = shell.Template([before, shell.Hole("v", False, context), after], None, False, False)
        script = shell.script(template, lambda hole: [value], {})
        subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert not (tmp_path / "ran").exists()
