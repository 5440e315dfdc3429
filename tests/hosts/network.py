"""Two hosts on one machine: network namespaces with their own names and addresses, and one link. Needs root."""

import contextlib
import dataclasses
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from rankgroup._tools import launchers

ADDRESSES = {"node-a": "10.77.0.1", "node-b": "10.77.0.2"}

_ON_LOOPBACK = [name for name, value in launchers._DEFAULTS.items() if value == "lo"]

_SCRIPTS = {
    "on": """
host=$1; shift
exec ip netns exec "{prefix}$host" unshare --uts --mount sh -c \\
    'echo "$0" > /proc/sys/kernel/hostname && mount --bind "{folder}/hosts-$0" /etc/hosts && exec "$@"' "$host" "$@"
""",
    # What the launchers take for ssh.
    "ssh": """
while case $1 in -o|-p|-i) shift 2;; -*) shift;; *) [ -z "$host" ] && host=$1 && shift;; esac; do :; done
exec on "$host" bash -c "$*"
""",
    "torchrun-twice": """
agent() {{ host=$1; rank=$2; size=$3; shift 3
    on $host torchrun --nnodes 2 --node-rank $rank --nproc-per-node $size --master-addr 10.77.0.1 --no-python "$@"; }}
on_a=$1; on_b=$2; shift 2
agent node-b 1 $on_b "$@" & second=$!
agent node-a 0 $on_a "$@" && wait $second
""",
}

_HOROVODRUN = "on node-a horovodrun -np 4 -H node-a:{0},node-b:{1} --network-interface eth0 --disable-cache"
_PREFIXES = {
    "torchrun": "torchrun-twice {0} {1}",
    "mpirun": "on node-a mpirun -np 4 -H node-a:{0},node-b:{1} --bind-to none",
    "horovodrun-gloo": f"{_HOROVODRUN} --gloo",
    "horovodrun-mpi": f"{_HOROVODRUN} --mpi",
}


def spread(launcher, sizes=(2, 2)):
    return dataclasses.replace(launcher, prefix=_PREFIXES.get(launcher.name, _PREFIXES["mpirun"]).format(*sizes))


def namespace_of(host):
    return f"rankgroup-{os.getpid()}-{host}"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@contextlib.contextmanager
def two_hosts():
    """While it lasts, every launcher puts two of its four ranks on each."""
    prefix = namespace_of("")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, script in _SCRIPTS.items():
            (folder / name).write_text("#!/bin/sh" + script.format(prefix=prefix, folder=folder))
            (folder / name).chmod(0o755)
        for host in ADDRESSES:
            ip("netns", "add", prefix + host)
            stack.callback(ip, "netns", "delete", prefix + host)
        ip("-n", f"{prefix}node-a", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", f"{prefix}node-b")
        for host, address in ADDRESSES.items():
            ip("-n", prefix + host, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", prefix + host, "link", "set", link, "up")
        # Each knows itself by loopback, as on Debian, and only the first knows the other's name.
        (folder / "hosts-node-a").write_text("127.0.0.1 localhost\n127.0.1.1 node-a\n10.77.0.2 node-b\n")
        (folder / "hosts-node-b").write_text("127.0.0.1 localhost\n127.0.1.1 node-b\n")

        defaults = {name: value for name, value in launchers._DEFAULTS.items() if name not in _ON_LOOPBACK}
        stack.enter_context(mock.patch.multiple(launchers, _DEFAULTS=defaults, ALL=[*map(spread, launchers.ALL[1:])]))
        stack.enter_context(mock.patch.dict(os.environ, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}"))
        for name in _ON_LOOPBACK:
            os.environ.pop(name, None)
        yield
