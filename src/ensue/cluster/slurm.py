"""`--cluster slurm`: a Dask scheduler in this process, and workers that come and go as SLURM jobs.

Its coroutines run on the connection's thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

import dask
import distributed

from ensue import paths
from ensue.cluster import sbatch, scaling
from ensue.cluster.connection import Connection, Worker
from ensue.cluster.resources import ClusterCapacity, in_words, offer_of
from ensue.cluster.slurm_settings import SlurmSettings
from ensue.errors import EnsueError, Mistake, missing_extra
from ensue.spec import Resources

LOGS = f"{paths.STATE}/slurm"
_LOOK = 0.25  # Seconds, like the next three.
_IDLE = 10.0  # A job that has had nothing to do for so long is cancelled.
_FIRST_POLL, _SLOWEST_POLL = 2.0, 30.0  # SLURM's controller serves everyone, and is asked less and less often.
_MOST_FAILURES = 3  # Jobs in a row that give no worker. One bad node must not end the run.
_USUAL_REASONS = ("None", "Priority", "Resources", "BeginTime")


def _import_libraries() -> None:
    """Importing dask-jobqueue takes over Ctrl-C, and works only on the main thread."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        import cryptography  # noqa: F401
        import dask_jobqueue  # noqa: F401
    except ModuleNotFoundError:
        raise missing_extra("cluster", "Running tasks on SLURM") from None
    finally:
        signal.signal(signal.SIGINT, handler)


class BatchJob:
    def __init__(self, job_id: str, name: str, size: Resources) -> None:
        self.id, self.name, self.size = job_id, name, size
        self.worker: Worker | None = None
        self.last_needed = time.monotonic()
        self.is_timed = False  # SLURM has said how long it may run.
        self.half_time = float("inf")  # From then on it takes no new task, which might be cut short.


class Slurm:
    """Keeps as many jobs in the queue as the waiting tasks need. Make it on the main thread."""

    def __init__(
        self,
        settings: SlurmSettings,
        is_shared: bool,
        connection: Connection,
        capacity: ClusterCapacity,
        say: Callable[[str], None],
    ) -> None:
        if not shutil.which("sbatch"):
            raise Mistake("--cluster slurm needs SLURM's sbatch on PATH; run this on a login node")
        _import_libraries()
        self._settings, self._connection, self._capacity, self._say = settings, connection, capacity, say
        self._usual = Resources(settings.cores, settings.memory, settings.gpus)
        # A job fails at once if it cannot open its log, so there is none unless the nodes see the project.
        self._logs = os.path.abspath(LOGS) if is_shared else ""
        self._jobs: dict[str, BatchJob] = {}
        self._count = self._failures = 0
        self._said: set[str] = set()
        self._poll_at, self._poll_every = 0.0, _FIRST_POLL
        self._scheduler: Any = None
        self._scaler: asyncio.Task[None] | None = None
        self._is_closing = False

    async def start(self) -> None:
        """Start the scheduler, with a key that lasts for this run, and connect to it."""
        security = distributed.Security.temporary()  # type: ignore[no-untyped-call]
        # The key goes in the jobs' variables, so it is in no file, script or command line.
        self._env = {
            "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
            "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": security.tls_ca_file,
            "DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT": security.tls_worker_cert,
            "DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY": security.tls_worker_key,
            "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        host = self._settings.host or socket.gethostname()
        # Dask's web pages ask for no key, so it serves none.
        dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.profile.enabled": False})
        try:
            self._scheduler = await distributed.Scheduler(
                host=host,
                port=0,
                protocol="tls://",
                security=security,
                dashboard=False,
                dashboard_address="127.0.0.1:0",
            )
        except Exception as error:
            raise Mistake(
                f"cannot listen for SLURM's nodes at {host} ({error.__cause__ or error}); set host in [slurm] to a "
                "name or address of this machine"
            ) from None
        if self._logs:
            os.makedirs(self._logs, exist_ok=True)
        await self._connection.connect(self._scheduler.address, security)
        self._scaler = asyncio.create_task(self._keep_scaling())

    async def _keep_scaling(self) -> None:
        try:
            while not self._is_closing:
                await self._follow_workers()
                await self._poll()
                if not self._connection.order:
                    await self._scale()
                await asyncio.sleep(_LOOK)
        except Exception as error:  # Running tasks go on, and those that wait for a job fail with these words.
            self._capacity.shortage = str(error)

    async def _follow_workers(self) -> None:
        for job in list(self._jobs.values()):
            worker = job.worker or self._connection.worker_named(job.name)
            if worker is None:
                continue
            if worker.is_gone:
                await self._cancel([job], keeps_logs=True)
            elif worker.refusal:
                await self._fail(job, f"its worker {worker.refusal}")
            elif job.worker is None and worker in self._connection.workers:
                if (
                    offer_of(worker).gpus < job.size.gpus
                    or offer_of(worker).memory < job.size.memory - scaling.OVERHEAD
                ):
                    await self._fail(job, f"its worker has only {in_words(offer_of(worker), job.size)}")
                else:
                    job.worker, self._failures = worker, 0
            elif time.monotonic() > job.half_time:
                worker.is_draining = True

    async def _poll(self) -> None:
        """Ask SLURM about the jobs that have no worker yet, or whose time limit is not known."""
        unsure = [job for job in self._jobs.values() if job.worker is None or not job.is_timed]
        if not unsure or time.monotonic() < self._poll_at:
            return
        self._poll_at = time.monotonic() + self._poll_every
        self._poll_every = min(1.5 * self._poll_every, _SLOWEST_POLL)
        try:
            statuses = await sbatch.statuses()
        except EnsueError:  # A busy controller may answer next time.
            return
        for job in unsure:
            status = statuses.get(job.id)
            if status is None and job.worker is None:
                await self._fail(job, self._last_words(job))
            elif status and not status.is_pending:
                job.is_timed = True
                if status.seconds_allowed:
                    job.half_time = time.monotonic() - status.seconds_used + status.seconds_allowed / 2
            elif status and status.reason not in (*_USUAL_REASONS, *self._said):
                self._said.add(status.reason)
                self._say(f"SLURM holds the job {job.id} back: {status.reason}")

    def _log_of(self, job: BatchJob) -> str:
        return f"{self._logs}/{job.id}.log"

    def _last_words(self, job: BatchJob) -> str:
        if not self._logs:
            return "it ended; add --output to options in [slurm] to see why"
        try:
            with open(self._log_of(job), errors="replace") as log:
                last = [line.strip() for line in log if line.strip()][-1:]
        except OSError:
            return "it left no log; if the nodes do not see this project, set shared_disk = false"
        return f"its log {LOGS}/{job.id}.log ends: {''.join(last)}"

    async def _fail(self, job: BatchJob, why: str) -> None:
        await self._cancel([job], keeps_logs=True)
        self._failures += 1
        if self._failures == _MOST_FAILURES:
            raise EnsueError(f"{self._failures} SLURM jobs in a row gave no worker. The last was {job.id}: {why}")

    async def _scale(self) -> None:
        jobs = {job.id: job for job in self._jobs.values() if not (job.worker and job.worker.is_draining)}
        waiting, taken = self._capacity.snapshot()
        free = {}
        for job in sorted(jobs.values(), key=lambda one: one.worker is None):
            size = offer_of(job.worker) if job.worker else job.size
            free[job.id] = scaling.less(size, taken[job.worker]) if job.worker in taken else size
        # Even deciding a task needs a worker, which knows the tools.
        wanted = scaling.demand(waiting or ([] if self._jobs else [Resources()]), free, self._usual)
        for job in self._jobs.values():
            if job.id in wanted.needed or job.worker in taken:
                job.last_needed = time.monotonic()
        await self._cancel(self._spare_jobs(wanted, bool(waiting)))
        for size in wanted.new[: self._settings.max_jobs - len(self._jobs)]:
            if not self._is_closing:
                await self._submit(size)

    def _spare_jobs(self, wanted: scaling.Demand, has_backlog: bool) -> list[BatchJob]:
        """Return the jobs to cancel. Their workers take no task from here on."""
        lacks_room = len(wanted.new) > self._settings.max_jobs - len(self._jobs)
        usable = [job for job in self._jobs.values() if not (job.worker and job.worker.is_draining)]
        # One job stays for deciding tasks: the smallest of those that have started, if any has.
        last = min(usable, key=lambda job: (job.worker is None, job.size.gpus, job.size.cpus), default=None)
        spare = []
        for job in self._jobs.values():
            is_idle = time.monotonic() - job.last_needed > _IDLE and job is not last
            is_in_the_way = lacks_room and has_backlog and job.id not in wanted.needed
            if is_idle or is_in_the_way or job not in usable:
                if job.worker is None or self._capacity.retire(job.worker):
                    spare.append(job)
        return spare

    async def _submit(self, size: Resources) -> None:
        self._count += 1
        name = f"slurm-{self._count}"
        script = sbatch.script_for(self._settings, size, self._scheduler.address, name)
        log = f"{self._logs.replace('%', '%%')}/%j.log" if self._logs else os.devnull
        try:
            job_id = await sbatch.submit(script, size, self._settings, log, self._env)
        except EnsueError as error:
            why = f"SLURM refuses a job of {size.cpus} cpus and {in_words(size, size)} ({error})"
            if size == self._usual and not self._jobs:
                raise EnsueError(f"{why}; see [slurm] in the settings") from None
            if size == self._usual or any(job.size == size for job in self._jobs.values()):
                # Jobs like it were taken, so this is a limit on their number.
                self._settings = self._settings._replace(max_jobs=len(self._jobs))
                self._say(f"{why}; going on with {len(self._jobs)} jobs")
            else:
                self._capacity.refuse(lambda wanted: scaling.size_for(wanted, self._usual) == size, why)
            return
        self._jobs[job_id] = BatchJob(job_id, name, size)
        self._poll_at, self._poll_every = time.monotonic() + _FIRST_POLL, _FIRST_POLL

    async def _cancel(self, jobs: list[BatchJob], keeps_logs: bool = False) -> None:
        if not jobs:
            return
        await asyncio.gather(*(self._connection.dismiss(job.worker) for job in jobs if job.worker))
        try:
            await sbatch.cancel([job.id for job in jobs])
        except EnsueError as error:
            self._say(f"cannot cancel the SLURM jobs {' '.join(job.id for job in jobs)} ({error})")
        for job in jobs:
            del self._jobs[job.id]
            if self._logs and not keeps_logs:
                with contextlib.suppress(OSError):
                    os.unlink(self._log_of(job))

    async def close(self) -> None:
        """A submission that is under way is waited for, so that its job is cancelled too."""
        self._is_closing = True
        if self._scaler:
            await self._scaler
        await self._cancel(list(self._jobs.values()))

    async def stop_scheduler(self) -> None:
        """A worker that cannot sign off from its scheduler keeps trying, and holds its node for half a minute."""
        while self._scheduler and self._scheduler.workers:
            await asyncio.sleep(_LOOK / 10)
        if self._scheduler:
            await self._scheduler.close()
