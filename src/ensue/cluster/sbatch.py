"""Submits, watches and cancels the SLURM jobs that run Dask's workers. dask-jobqueue writes their scripts."""

from __future__ import annotations

import asyncio
import math
import os
import shlex
import sys
from typing import Any, NamedTuple

from ensue import variables
from ensue.cluster.slurm_settings import SlurmSettings, seconds_in
from ensue.errors import EnsueError
from ensue.spec import Resources

_PATIENCE = 120.0  # Seconds for one of SLURM's commands.


class JobStatus(NamedTuple):
    is_pending: bool
    reason: str  # Why it is pending.
    seconds_used: int
    seconds_allowed: int | None


async def _call(*command: str, script: str = "", env: dict[str, str] | None = None) -> str:
    """Run one of SLURM's commands. It has a session of its own, so that Ctrl-C cannot lose the id of a job."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(os.fsencode(script)), _PATIENCE)
    except TimeoutError:
        process.kill()
        raise EnsueError(f"{command[0]} gave no answer in {_PATIENCE:.0f} s") from None
    if process.returncode:
        raise EnsueError("; ".join(os.fsdecode(errors).strip().splitlines()) or f"{command[0]} failed")
    return os.fsdecode(output)


def script_for(settings: SlurmSettings, size: Resources, scheduler: str, name: str) -> str:
    from dask_jobqueue.slurm import SLURMJob

    # A worker that has no GPUs of its own must not offer those of its node.
    prologue = [*settings.setup, *([] if size.gpus else ["export CUDA_VISIBLE_DEVICES="])]
    job: Any = SLURMJob(  # type: ignore[no-untyped-call]
        scheduler,
        name,
        job_name="ensue",
        queue=(settings.gpu_queue if size.gpus else "") or settings.queue or None,
        account=settings.account or None,
        walltime=settings.walltime or None,
        job_directives_skip=[] if settings.walltime else ["#SBATCH -t"],  # The queue's own default then holds.
        cores=size.cpus,
        memory=str(size.memory),
        job_mem=f"{math.ceil(size.memory / 2**20)}M",
        processes=1,
        nanny=False,
        protocol="tls://",
        python=f"exec {shlex.quote(sys.executable)} -P",
        job_script_prologue=prologue,
        # dask-jobqueue rounds the limit of memory, perhaps to less than a task reserves.
        worker_extra_args=[f"--memory-limit={size.memory}", "--no-dashboard", "--dashboard-address=127.0.0.1:0"],
    )
    return str(job.job_script())


async def submit(script: str, size: Resources, settings: SlurmSettings, log: str, env: dict[str, str]) -> str:
    """Return the job's id. It gets this process's variables, less Ensue's credentials, and then `env`."""
    flags = ["--parsable", "--export=ALL", "--no-requeue", "--chdir=/", f"--output={log}"]
    if size.gpus:
        flags.append(f"--gres=gpu:{size.gpus}")
    inherited = variables.for_tasks(os.environ)
    inherited.pop("CUDA_VISIBLE_DEVICES", None)
    answer = await _call("sbatch", *flags, *settings.options, script=script, env=inherited | env)
    return answer.strip().splitlines()[-1].partition(";")[0]


async def statuses() -> dict[str, JobStatus]:
    """Describe the user's jobs that have not ended. Asking by id would fail for one that SLURM has forgotten."""
    answer = await _call("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i|%T|%M|%l|%r")
    found = {}
    for line in answer.splitlines():
        job, state, used, allowed, reason = line.split("|", 4)
        found[job] = JobStatus(state == "PENDING", reason, seconds_in(used) or 0, seconds_in(allowed))
    return found


async def cancel(jobs: list[str]) -> None:
    await _call("scancel", "--quiet", *jobs)
