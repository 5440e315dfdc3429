"""A real Slurm of one node, in a network namespace of its own. Needs root."""

import contextlib
import os
import socket
import subprocess

from rankgroup._tools.launchers import LaunchedProcess

from ..internals import polled
from ..matrix import PYTHON, ROOT

_CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def cluster(folder):
    """Yields the words that run a command inside it, and that command's environment."""
    subprocess.run(["sh", ROOT / "scripts" / "install-packages.sh", "slurm"], check=True, timeout=600)
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unlike v2, it touches nothing until it is used
    (folder / "spool").mkdir()
    (key := folder / "munge.key").write_bytes(os.urandom(64))
    key.chmod(0o600)
    namespace, environment = f"rankgroup-{os.getpid()}-slurm", PYTHON.environment(SLURM_CONF=str(folder / "slurm.conf"))
    inside = ["ip", "netns", "exec", namespace]
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]

    def call(*words):
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60).stdout

    with contextlib.ExitStack() as stack:
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        stack.callback(call, "ip", "netns", "delete", namespace)
        call(*inside, "ip", "link", "set", "lo", "up")
        call(*inside, "ip", "address", "add", "10.77.1.1/32", "dev", "lo")  # or getaddrinfo finds no IPv4 here
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        daemons = [stack.enter_context(LaunchedProcess([*inside, *munge], environment))]
        assert polled((folder / "munge.socket").exists)(30), daemons[0].output()
        daemons += [
            stack.enter_context(LaunchedProcess([*inside, name, "-D"], environment)) for name in ("slurmctld", "slurmd")
        ]
        is_idle = polled(lambda: call(*inside, "sinfo", "-h", "-o", "%T") == "idle\n", longest_sleep=0.5)
        assert is_idle(60), [each.output() for each in daemons]
        yield inside, environment
