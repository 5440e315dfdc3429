"""Which part of the matrix `make test` runs. `make soak` runs the rest.

These rules leave only repetitions to the soak: a test still runs under at least one launcher.
"""

from rankgroup._runtime.settings import Settings

USES_SHARED_MEMORY = Settings().shared_memory

# With shared memory off, one launcher for each backend runs every conformance module. With it on, the backend only
# connects the ranks, so torchrun alone does. The others run these, on 4 ranks.
_STARTING = {"groups", "lifecycle", "messages"}
_MODULES = (
    {
        "mpirun": _STARTING | {"leaving"},
        **dict.fromkeys(["mpirun-torch", "mpirun-horovod", "horovodrun-gloo", "horovodrun-mpi"], _STARTING),
    }
    if USES_SHARED_MEMORY
    else {"horovodrun-gloo": _STARTING | {"deadlines", "in_place", "mismatches", "moves", "reductions"}}
)

# Slow tests, and the launchers under which they run.
_LAUNCHERS = {
    "test_a_slice_of_the_soak": {"torchrun", "mpirun", "horovodrun-mpi"},
    "test_horovods_optimizer_trains_on_native_beside_our_calls": {"horovodrun-mpi"},
    "test_just_over_a_chunk_of_the_real_size": {"mpirun"},
    "test_torchmetrics": {"mpirun"},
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
    if item.originalname in _LAUNCHERS:
        return launcher.name in _LAUNCHERS[item.originalname]
    if launcher.name not in _MODULES or item.path.parent.name != "conformance":
        return True
    fits = where.size == 4 and (launcher.is_natural or not where.is_static)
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
