"""A real SLURM of one node on loopback, with all its files in one folder. Its daemons need root."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

from scratch import eventually

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/jobs
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE DefMemPerCPU=100
PartitionName=short Nodes=ALL MaxTime=30
PartitionName=closed Nodes=ALL State=DOWN
"""


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


class Slurm:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="slurm")  # The path of a socket must be short.
        self.folder = folder = Path(self._folder.name)
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = []
        for name in ("state", "spool"):
            (folder / name).mkdir()
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=free_ports(2), folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")  # Two stand-ins.
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

    def start(self):
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start("munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        eventually((self.folder / "munge.socket").exists)
        self._start("slurmctld", "-D", "-i")
        self._start("slurmd", "-D")
        eventually(lambda: "idle" in self.call("sinfo", "--noheader", "--partition=main", "--format=%T"))
        return self

    def _start(self, program, *flags):
        with open(self.folder / f"{program}.log", "w") as log:
            self._daemons.append(subprocess.Popen([program, *flags], env=os.environ | self.env, stdout=log, stderr=log))

    def call(self, *words):
        return subprocess.run(words, env=os.environ | self.env, capture_output=True, text=True).stdout

    def jobs(self):
        """Return the ids of the jobs that have not ended."""
        return self.call("squeue", "--noheader", "--format=%i").split()

    def close(self):
        if jobs := self.jobs():
            self.call("scancel", "--signal=KILL", "--full", *jobs)
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()
        self._folder.cleanup()
