"""Which variables a task gets, and which of them count. docs/inputs.md lists them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache

from ensue.settings import CREDENTIALS

# They say where or who, so they do not count unless the task itself names them.
# PATH and PYTHONPATH count by what is found through them.
WHERE_OR_WHO = frozenset(
    """PATH PYTHONPATH HOME USER LOGNAME SHELL TERM COLORTERM NO_COLOR DISPLAY XDG_CACHE_HOME XDG_RUNTIME_DIR
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE SSH_AUTH_SOCK KRB5CCNAME DOCKER_HOST
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_PROFILE GOOGLE_APPLICATION_CREDENTIALS HF_TOKEN
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT PIP_CONFIG_FILE PIP_PROXY UV_INDEX_URL UV_DEFAULT_INDEX
    WANDB_API_KEY VIRTUAL_ENV CONDA_EXE PYTHONDONTWRITEBYTECODE CUDA_VISIBLE_DEVICES""".split()
)
COUNTED = frozenset(
    """LANG LANGUAGE TZ SOURCE_DATE_EPOCH LD_LIBRARY_PATH DYLD_LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH
    LIBRARY_PATH PKG_CONFIG_PATH PYTHONHOME CONDA_PREFIX JAVA_HOME GOROOT CUDA_HOME SDKROOT XDG_CONFIG_HOME
    PYENV_VERSION RUSTUP_HOME RUSTUP_TOOLCHAIN CARGO_HOME LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC
    LC_TIME""".split()
)
# Ensue or the shell sets these for each task. They never count.
NEVER = frozenset("TMPDIR PWD OLDPWD SHLVL _ CUDA_VISIBLE_DEVICES PYTHONHASHSEED".split())
PRIVATE = frozenset(f"ENSUE_{name.upper()}" for name in (*CREDENTIALS, "remote"))  # they reach no task


def callers() -> dict[str, str]:
    """Return the variables that a task may ask for."""
    hidden = PRIVATE | NEVER - {"CUDA_VISIBLE_DEVICES"}
    return {name: value for name, value in os.environ.items() if name not in hidden}


def base(caller: Mapping[str, str]) -> dict[str, str]:
    found = {name: value for name, value in caller.items() if name in WHERE_OR_WHO or name in COUNTED}
    return {"PATH": os.defpath, **found, "PYTHONHASHSEED": "0"}


def credentials(env: Mapping[str, str]) -> list[str]:
    """Return those of the base set. Every task gets them unasked, and its log may be shared."""
    names = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "WANDB_API_KEY")
    return [text for name in names if len(text := env.get(name, "")) >= 8]  # a shorter one is a placeholder


@lru_cache(maxsize=32)
def search_path(path: str, root: str) -> list[str]:
    return list(dict.fromkeys(os.path.join(root, entry).rstrip("/") for entry in path.split(os.pathsep)))
