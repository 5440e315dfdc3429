"""The markers that say what a test is about, and which part of the matrix they select.

`make test` runs the suite three ways: with shared memory, with `RANKGROUP_SHARED_MEMORY=0` on the backends themselves,
and on a fake accelerator. Whatever it leaves out gets the marker `soak`.
"""

from .internals import USES_SHARED_MEMORY

MARKERS = {
    "starting": "it starts jobs or groups, so every launcher runs it",
    "tools": "other libraries use the backend, so one launcher for each runs it",
    "also_under(*launchers)": "these run it too, with shared memory",
    "transport": "it depends on the transport, so one launcher for each backend runs it without shared memory",
    "basic": "like transport, and under Horovod's Gloo controller too",
    "routine_under(*launchers)": "it is slow, so `make test` runs it only under these. A name may end in a mode",
    "shared_memory": "it needs shared memory",
    "two_hosts": "it runs only with --two-hosts",
    "tensors": "it is about tensors, so --device runs it with them on that device",
    "staged": "--device runs it under horovodrun too, where tensors are staged through the host",
    "on_mpi": "--device runs it under mpirun too",
    "only_on(*devices)": "it runs only on these of cpu, fake and cuda",
    "alike_on_device": "on a device, another case stands for it",
    "cuda": "`-m cuda` runs the device tests on a GPU",
    "soak": "a long run, for `make soak`",
}

# The launchers, besides torchrun with shared memory, under which each marker has a conformance test run.
_WITH_SHARED_MEMORY = {
    "starting": {"mpirun", "mpirun-torch", "mpirun-horovod", "horovodrun-gloo", "horovodrun-mpi"},
    "tools": {"mpirun", "horovodrun-mpi"},
}
_WITHOUT = {
    "transport": {"torchrun", "mpirun", "horovodrun-mpi"},
    "basic": {"torchrun", "mpirun", "horovodrun-gloo", "horovodrun-mpi"},
}


def _is_conformance(item):
    """One body for every launcher. With shared memory the backend only connects, so torchrun stands for all."""
    return item.path.parent.name == "conformance"


def can_run(item, where, device):
    """`where` is the test's placement, if it runs on ranks. `device` is None for the run on the CPU."""
    has = item.get_closest_marker
    if has("shared_memory") and not USES_SHARED_MEMORY:
        return False
    if item.config.getoption("two_hosts"):
        if not (has("two_hosts") or (where and where.size == 4)):
            return False
    elif has("two_hosts"):
        return False
    if (only := has("only_on")) and (device or "cpu") not in only.args:
        return False
    if device is None or not _is_conformance(item):
        return device is None or only is not None
    return bool(has("tensors") and where and not has("soak"))


def is_routine(item, where, device):
    """Whether `make test` runs this test on these ranks."""
    has, launcher = item.get_closest_marker, where.launcher.name
    if device:
        if where.size != 4 or where.is_static:
            return False
        if launcher == "torchrun":
            return not has("alike_on_device")
        return bool(has("staged")) if launcher == "horovodrun-mpi" else launcher == "mpirun" and bool(has("on_mpi"))
    if item.config.getoption("two_hosts"):
        return True
    in_mode = f"{launcher} {'static' if where.is_static else 'dynamic'}"
    if (only := has("routine_under")) and not {launcher, in_mode} & {*only.args}:
        return False
    if not _is_conformance(item) or launcher == "python" or (launcher == "torchrun" and USES_SHARED_MEMORY):
        return True
    if where.size != 4 or (where.is_static and not launcher.startswith("horovodrun")):
        return False
    if USES_SHARED_MEMORY and any(launcher in marker.args for marker in item.iter_markers("also_under")):
        return True
    by_marker = _WITH_SHARED_MEMORY if USES_SHARED_MEMORY else _WITHOUT
    return any(has(name) and launcher in launchers for name, launchers in by_marker.items())
