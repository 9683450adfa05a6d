"""Which variables a task gets, which of them can count as inputs, and which hold secrets. See docs/inputs.md.

A run with nothing to do imports this module, so it imports next to nothing itself.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

UNSET = "-"

# Ensue's own credentials. They reach no task.
PRIVATE = frozenset({"ENSUE_TOKEN", "ENSUE_READ_TOKEN", "ENSUE_CACHE_SECRET", "ENSUE_REMOTE"})
# Ensue or the shell sets these anew for each task.
SET_FOR_EACH_TASK = frozenset({"TMPDIR", "PWD", "OLDPWD", "SHLVL", "_"})
# The option `cpus` sets these.
THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS BLIS_NUM_THREADS VECLIB_MAXIMUM_THREADS NUMEXPR_NUM_THREADS "
    "NUMBA_NUM_THREADS RAYON_NUM_THREADS POLARS_MAX_THREADS GOMAXPROCS JULIA_NUM_THREADS LOKY_MAX_CPU_COUNT"
).split()
_JOB_COUNTS = ("CARGO_BUILD_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CTEST_PARALLEL_LEVEL", "MAX_JOBS", "OMP_THREAD_LIMIT")
_NEVER = PRIVATE.union(SET_FOR_EACH_TASK, THREAD_COUNTS, _JOB_COUNTS)

# The C library reads these in nearly every program, so they are part of every key.
IN_EVERY_KEY = frozenset(
    """LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME TZ SOURCE_DATE_EPOCH
    LD_LIBRARY_PATH DYLD_LIBRARY_PATH""".split()
)

# These say where or who. PATH and PYTHONPATH also count by what is found through them.
_WHERE_OR_WHO = frozenset(
    """PATH PYTHONPATH MANPATH INFOPATH HOME USER LOGNAME USERNAME HOST HOSTNAME SHELL MAIL EDITOR VISUAL BROWSER
    PAGER MANPAGER GIT_PAGER GIT_EDITOR GIT_ASKPASS LESS LESSOPEN LESSCLOSE LS_COLORS LSCOLORS PS1 PS2 PROMPT_COMMAND
    HISTFILE HISTSIZE HISTCONTROL TERM TERMINFO TERMINFO_DIRS TERMCAP COLORTERM COLORFGBG COLUMNS LINES NO_COLOR
    FORCE_COLOR CLICOLOR CLICOLOR_FORCE GPG_TTY TMUX TMUX_PANE STY WINDOW WINDOWID DISPLAY WAYLAND_DISPLAY XAUTHORITY
    SESSION_MANAGER DESKTOP_SESSION INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID MOTD_SHOWN XDG_CACHE_HOME
    XDG_RUNTIME_DIR XDG_SEAT XDG_VTNR XDG_CURRENT_DESKTOP XDG_MENU_PREFIX TMP TEMP VIRTUAL_ENV VIRTUAL_ENV_PROMPT
    CONDA_EXE CONDA_PYTHON_EXE CONDA_SHLVL CONDA_DEFAULT_ENV CONDA_PROMPT_MODIFIER PYENV_DIR PYENV_HOOK_PATH UV
    UV_RUN_RECURSION_DEPTH PYTHONDONTWRITEBYTECODE PYTHONUNBUFFERED PYTHONPROFILEIMPORTTIME PYTHONSTARTUP
    PYTEST_CURRENT_TEST MPLBACKEND CI CONTINUOUS_INTEGRATION BUILD_ID BUILD_NUMBER BUILD_TAG BUILD_URL JOB_ID JOB_NAME
    JOB_URL EXECUTOR_NUMBER NODE_NAME WORKSPACE GITLAB_CI CIRCLECI BUILDKITE TRAVIS TF_BUILD MAKELEVEL MFLAGS
    MAKE_TERMOUT MAKE_TERMERR HTTP_PROXY HTTPS_PROXY FTP_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy ftp_proxy
    all_proxy no_proxy GOPROXY SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE AWS_CA_BUNDLE
    NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT PIP_CONFIG_FILE
    PIP_PROXY UV_INDEX_URL UV_DEFAULT_INDEX KRB5CCNAME DOCKER_HOST AWS_ACCESS_KEY_ID AWS_PROFILE
    CUDA_VISIBLE_DEVICES""".split()
)
_WHERE_OR_WHO_PREFIXES = tuple(
    """ENSUE_ SSH_ SUDO_ DBUS_ XDG_SESSION_ TERM_ ITERM_ LC_TERMINAL KITTY_ KONSOLE_ GNOME_ VTE_ WEZTERM_ ALACRITTY_
    GHOSTTY_ WT_ WSL_ ZELLIJ VSCODE_ DIRENV_ STARSHIP_ JPY_ JUPYTER_ JUPYTERHUB_ PYDEVD_ CI_ GITHUB_ RUNNER_ ACTIONS_
    GITLAB_ JENKINS_ HUDSON_ CIRCLE_ BUILDKITE_ TRAVIS_ SLURM_ SLURMD_ PBS_ LSB_""".split()
)

_CREDENTIAL_WORDS = frozenset(
    "TOKEN SECRET SECRETS PASSWORD PASSWD PASSPHRASE PASS CREDENTIAL CREDENTIALS APIKEY AUTH PAT".split()
)
_CREDENTIAL_ENDINGS = ("PASSWORD", "TOKEN", "API_KEY", "ACCESS_KEY", "PRIVATE_KEY", "ACCOUNT_KEY", "SIGNING_KEY")
# With one of these endings, a variable says where a credential is or what it is called.
_ABOUT_A_CREDENTIAL = ("_FILE", "_PATH", "_DIR", "_URL", "_SOCK", "_NAME", "_TYPE", "_MODE", "_USER", "_LENGTH")
SHORTEST_SECRET = 8  # Anything shorter would be found by chance in ordinary files, so it is not sought in all.
SHORTEST_PASSWORD = 4  # Anything shorter is a switch or a number.
_SWITCHES = frozenset("true false none null auto unset enabled".split())
_SHORTEST_KEY = 16  # A shorter value of a name such as SORT_KEY is hardly a credential.

# Started in the C locale, Python sets LC_CTYPE to one of these, for itself and for all that it starts (PEP 538).
_COERCION_TARGETS = ("C.UTF-8", "C.utf8", "UTF-8")


def undo_locale_coercion() -> None:
    """Give LC_CTYPE the value with which this process was started, or none. Python itself goes on using UTF-8."""
    if os.environ.get("LC_CTYPE") not in _COERCION_TARGETS:
        return
    try:
        with open("/proc/self/environ", "rb") as file:
            original = file.read().split(b"\0")
    except OSError:  # Only Linux keeps it there.
        return
    for assignment in original:
        name, _, value = assignment.partition(b"=")
        if name == b"LC_CTYPE":
            os.environb[name] = value
            return
    del os.environ["LC_CTYPE"]


def coerced_locale(caller: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that Python has set as it started, if it did, in a process that was given these."""
    value = os.environ.get("LC_CTYPE", "")
    return {"LC_CTYPE": value} if value in _COERCION_TARGETS and value != caller.get("LC_CTYPE") else {}


def for_tasks(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's variables that tasks get."""
    given = {name: value for name, value in environ.items() if name not in PRIVATE and name not in SET_FOR_EACH_TASK}
    for name in ("MAKEFLAGS", "MFLAGS"):
        if flags := _without_jobserver(given.pop(name, "")):
            given[name] = flags
    return given


def _without_jobserver(makeflags: str) -> str:
    """Leave out the address and size of a calling Make's jobserver. They vary, and change no result.

    The executor adds an address for the tasks that are to have one.
    """
    if "--jobserver-" not in makeflags:
        return makeflags
    flags, _, assignments = makeflags.partition(" -- ")
    flags = " ".join(word for word in flags.split(" ") if not word.startswith(("-j", "--jobserver-")))
    assignments = " ".join(word for word in assignments.split(" ") if not word.startswith("--jobserver-"))
    return f"{flags} -- {assignments}" if assignments else flags


def never_counts(name: str) -> bool:
    return name in _NEVER or name.endswith("_NUM_THREADS")


def says_where_or_who(name: str) -> bool:
    """Tell whether a variable counts only if the command or the project's own files name it."""
    return name in _WHERE_OR_WHO or name.startswith(_WHERE_OR_WHO_PREFIXES) or is_named_like_a_credential(name)


def is_named_like_a_credential(name: str) -> bool:
    upper = name.upper()
    return upper.endswith(_CREDENTIAL_ENDINGS) or not _CREDENTIAL_WORDS.isdisjoint(upper.split("_"))


def secrets_in(name: str, value: str, shortest: int = SHORTEST_SECRET) -> list[str]:
    """Return the secrets that a variable holds: its whole value, or the passwords of the URLs in it."""
    found = passwords_in(value)
    is_path = value.startswith(("/", "~/")) and os.path.lexists(os.path.expanduser(value))
    if is_path or name.upper().endswith(_ABOUT_A_CREDENTIAL):
        return found
    if is_named_like_a_credential(name) and len(value) >= shortest:
        return [value, *found]
    if name.upper().endswith("_KEY") and len(value) >= _SHORTEST_KEY:
        return [value, *found]
    return found


def is_short_secret(name: str, value: str) -> bool:
    """A name such as TOKEN_TTL or AUTH_METHOD only has to do with a credential, and its short value is none."""
    if not SHORTEST_PASSWORD <= len(value) < SHORTEST_SECRET or value.lower() in _SWITCHES:
        return False
    is_credential = name.upper().endswith(_CREDENTIAL_ENDINGS) or name.upper().rpartition("_")[2] in _CREDENTIAL_WORDS
    return is_credential and not name.upper().endswith("AUTH") and bool(secrets_in(name, value, SHORTEST_PASSWORD))


def holds_a_credential(name: str) -> bool:
    """Not even its digest may leave this machine. A value that is too short to search for is the easiest to guess."""
    return bool(name and secrets_in(name, os.environ.get(name, ""), shortest=1))


def passwords_in(text: str) -> list[str]:
    """Return the passwords of the URLs in a text."""
    if "@" not in text or "://" not in text:
        return []
    import re

    found = re.findall(r"""://[^/\s:@'"]*:([^/\s'"{}$]+)@""", text)
    # A short one would be found by chance in ordinary files, so it is sought only as it stands in a URL.
    return [password if len(password) >= SHORTEST_SECRET else f":{password}@" for password in found]


def state_of(value: str | None) -> str:
    """Return the digest under which a value is kept. BLAKE2 is built into Python, and so loads quicker than BLAKE3."""
    if value is None:
        return UNSET
    from _blake2 import blake2s

    return blake2s(os.fsencode(value), digest_size=16).hexdigest()


def snapshot(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the state of every variable that can count."""
    return {name: state_of(value) for name, value in environ.items() if not never_counts(name)}


def differing(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    """Return the names that differ between two snapshots."""
    return {name for name, _ in old.items() ^ new.items()}


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def value_of(name: str, environ: Mapping[str, str]) -> str | None:
    """Return a variable; or, for a pattern, the names that match it."""
    if not is_pattern(name):
        return environ.get(name)
    from fnmatch import filter

    return " ".join(sorted(filter(environ, name)))
