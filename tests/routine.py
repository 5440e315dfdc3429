"""Which part of the matrix `make test` runs. `make soak` runs the rest.

`make test` runs twice: with shared memory, and with `RANKGROUP_SHARED_MEMORY=0` on the backends themselves.
"""

from rankgroup._api.settings import Settings

USES_SHARED_MEMORY = Settings().shared_memory

# The conformance modules that each launcher runs on 4 ranks. With shared memory the backend only connects the ranks, so
# torchrun alone runs them all. Without it, one launcher for each backend runs those that depend on the transport.
_STARTING = {"groups", "lifecycle"}
_TOOLS = {"ignite", "manual", "process_group"}
_BASICS = {"groups", "in_place", "messages", "mismatches", "moves", "reductions"}
_TRANSPORT = _BASICS | {
    *("async", "deadlines", "interrupts", "large_groups", "leaving", "lifetimes", "lost_messages"),
    *("redistribute", "repeated_calls", "sizes", "values"),
}
_MODULES_WITH_SHARED_MEMORY = {
    "mpirun": _STARTING | _TOOLS | {"leaving"},
    "horovodrun-mpi": _STARTING | _TOOLS | {"explanations"},
    **dict.fromkeys(["mpirun-torch", "mpirun-horovod", "horovodrun-gloo"], _STARTING),
}
_MODULES_WITHOUT = {
    "torchrun": _TRANSPORT,
    **dict.fromkeys(["mpirun", "horovodrun-mpi"], _TRANSPORT | {"recovery"}),
    "horovodrun-gloo": _BASICS,
}
_MODULES = _MODULES_WITH_SHARED_MEMORY if USES_SHARED_MEMORY else _MODULES_WITHOUT

# Slow tests, and the launchers under which they run.
_LAUNCHERS = {
    "test_horovods_optimizer_trains_on_native_beside_our_calls": {"horovodrun-mpi"},
    "test_the_modes_are_horovods_own": {"mpirun-horovod"},
    "test_a_slice_of_the_soak": {"torchrun"} if USES_SHARED_MEMORY else {"torchrun", "mpirun", "horovodrun-mpi"},
    "test_just_over_a_chunk_of_the_real_size": {"torchrun"},
    "test_torchmetrics": {"mpirun"},
    "test_with_the_import_changed": {"mpirun", "horovodrun-mpi"},
}

# A device runs everything under torchrun, and these modules under mpirun, where its tensors are staged.
_MODULES_WHEN_STAGED = {"moves", "staging", "streams"}

# On a device, the conformance tests of "sum", "mean" and "max" stand for these too.
_OPS_LIKE_OTHERS = {"min", "prod"}


def on_cpu(item, where):
    launcher = where.launcher
    if item.config.getoption("two_hosts"):
        return True
    if item.originalname == "test_results_across_hosts":
        return launcher.name == "torchrun" or item.callspec.params["hosts"] == "aabc"
    if launcher.name not in _LAUNCHERS.get(item.originalname, [launcher.name]):
        return False
    if launcher.name not in _MODULES or item.path.parent.name != "conformance":
        return True
    fits = where.size == 4 and (launcher.name.startswith("horovodrun") or not where.is_static)
    return fits and _subject(item) in _MODULES[launcher.name]


def on_device(item, where):
    if where.size != 4 or where.is_static:
        return False
    if where.launcher.name == "mpirun":
        return _subject(item) in _MODULES_WHEN_STAGED
    is_repetition = item.path.parent.name == "conformance" and item.callspec.params.get("op") in _OPS_LIKE_OTHERS
    return where.launcher.name == "torchrun" and not is_repetition


def _subject(item):
    return item.path.stem.removeprefix("test_")
