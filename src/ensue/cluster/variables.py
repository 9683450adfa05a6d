"""Which of a task's variables come from its worker, and which secrets may travel there."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ensue import variables
from ensue.engine.secrets import in_dotenv_files, printed_forms
from ensue.execute.job import Job
from ensue.spec import Options

# A task's tools are the worker's, and so are the variables that name places on that machine or lead out of it.
_WORKERS = frozenset(
    """PATH PYTHONPATH PYTHONHOME MANPATH LD_LIBRARY_PATH DYLD_LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH
    LIBRARY_PATH PKG_CONFIG_PATH VIRTUAL_ENV CONDA_EXE CONDA_PREFIX JAVA_HOME GOROOT CUDA_HOME SDKROOT PYENV_VERSION
    RUSTUP_HOME RUSTUP_TOOLCHAIN CARGO_HOME HOME USER LOGNAME SHELL HOST HOSTNAME TMP TEMP DISPLAY XDG_CACHE_HOME
    XDG_CONFIG_HOME XDG_RUNTIME_DIR HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE SSH_AUTH_SOCK KRB5CCNAME DOCKER_HOST
    GOOGLE_APPLICATION_CREDENTIALS PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT PIP_CONFIG_FILE PIP_PROXY
    UV_INDEX_URL UV_DEFAULT_INDEX PYTHONDONTWRITEBYTECODE CUDA_VISIBLE_DEVICES""".split()
)
_OF_BATCH_JOBS = ("SLURM_", "SLURMD_", "PBS_", "LSB_")


def is_workers(name: str) -> bool:
    return name in _WORKERS or name.startswith(_OF_BATCH_JOBS)


def _replaced(own: Mapping[str, str], other: Mapping[str, str], is_others: Callable[[str], bool]) -> dict[str, str]:
    """Return variables of which some are as they are in `other`, set or not."""
    kept = {name: value for name, value in own.items() if not is_others(name)}
    return kept | {name: value for name, value in other.items() if is_others(name)}


def on_cluster(callers: Mapping[str, str], first_workers: Mapping[str, str]) -> dict[str, str]:
    """Return the variables from which keys are made. The first worker speaks for all."""
    return _replaced(callers, first_workers, is_workers)


def for_worker(job: Job, options: Options, common: Mapping[str, str], own: Mapping[str, str], gpus: list[str]) -> Job:
    """Give a job the variables of one worker. `common` is the answer of `on_cluster`, and `own` are that worker's."""
    # Any other variable may be in a key, and so must be the same on every worker.
    theirs = _replaced(common, own, lambda name: is_workers(name) and variables.says_where_or_who(name))
    env = _replaced(job.env, theirs, lambda name: is_workers(name) and name not in options.set_variables)
    env.setdefault("PATH", os.defpath)
    if options.gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    withheld = withheld_secrets(job)
    secrets = [secret for secret in job.secrets if secret not in withheld]
    secrets += [secret for name, value in own.items() for secret in variables.secrets_in(name, value)]
    return job._replace(env=env, caller=theirs if job.caller else {}, secrets=secrets)


def withheld_secrets(job: Job) -> list[str]:
    """Return the secrets that a worker is not told even to mask: Ensue's own, and those in a `.env` file."""
    private = [secret for name in variables.PRIVATE for secret in variables.secrets_in(name, os.environ.get(name, ""))]
    private += [secret for secrets in in_dotenv_files().values() for secret in secrets]
    given = [*job.env.values(), *filter(None, job.variables)]
    return printed_forms(secret for secret in private if not any(secret in value for value in given))
