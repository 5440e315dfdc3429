"""Horovod's own objects, its two real modes, and a Horovod that the program started."""

import contextlib
import gc
import os
import weakref
from http.client import HTTPConnection

import pytest
import torch

import rankgroup as rg

from ..internals import sync
from ..oracle import assert_usable

CONTROLLERS = ["horovodrun-gloo", "horovodrun-mpi"]
before_init = pytest.mark.ranks(4, launchers=CONTROLLERS, init=None)


def horovod():
    import horovod.torch as hvd  # only on the ranks, so that collecting tests needs no Horovod

    return hvd


@contextlib.contextmanager
def programs_horovod(process_sets):
    horovod().init(process_sets=process_sets)
    yield
    sync()
    horovod().shutdown()
    os.environ.pop("HOROVOD_DYNAMIC_PROCESS_SETS", None)


def registered():
    return sorted(horovod().mpi_ops._basics._get_process_set_ids_and_ranks().values())


@before_init
@pytest.mark.routine_under("mpirun-horovod")
def test_the_modes_are_horovods_own(placement):
    hvd = horovod()
    rg.init(groups=[[2, 0], [1]])
    assert hvd.gloo_enabled() == (placement.launcher.name == "horovodrun-gloo") != hvd.mpi_enabled()
    assert registered() == [[0, 1, 2, 3], [0, 2], [1]]
    with pytest.raises(ValueError, match="HOROVOD_DYNAMIC_PROCESS_SETS"):
        hvd.add_process_set([0, 1])
    if rg.rank() == 3:
        with pytest.raises(rg.UndeclaredGroupError):
            _ = rg.Group([3]).native
    rg.shutdown()
    assert not hvd.is_initialized()

    rg.init()
    assert registered() == [[0, 1, 2, 3]]
    sync()
    rg.barrier(group=[3, 1])
    sync()
    assert registered() == [[0, 1, 2, 3], [1, 3]]
    assert "HOROVOD_DYNAMIC_PROCESS_SETS" not in os.environ


@pytest.mark.ranks(4, launchers=[*CONTROLLERS, "mpirun"], init=None)
@pytest.mark.routine_under("horovodrun-mpi")
def test_a_running_dynamic_horovod_is_borrowed_and_left_as_found():
    hvd = horovod()
    with programs_horovod("dynamic"):
        theirs = hvd.add_process_set([0, 2])
        with pytest.raises(rg.NotInitializedError):
            rg.rank()
        rg.init()
        assert rg.backend() == "horovod"
        pair = [rg.rank() % 2, rg.rank() % 2 + 2]
        with pytest.warns(UserWarning, match="Pass name=") as caught:
            assert_usable(pair)
        assert caught[0].filename.endswith("oracle.py")
        assert rg.all_gather(rg.rank(), group=theirs) == (None if rg.rank() % 2 else [0, 2])  # no second warning
        rg.Group(theirs).free()
        rg.shutdown()
        assert registered() == [[0, 1, 2, 3], [0, 2]]
        assert hvd.allreduce(torch.ones(1), name="theirs", op=hvd.Sum).item() == 4

        hvd.remove_process_set(theirs)
        rg.init()
        with pytest.raises(rg.InvalidGroupError, match="destroyed"):
            rg.barrier(group=theirs)
        reference = weakref.ref(theirs)
        del theirs
        gc.collect()
        assert reference() is None
        rg.shutdown()


@before_init
def test_a_running_static_horovod_means_static_mode():
    with programs_horovod([horovod().ProcessSet([1, 3])]):
        with pytest.raises(rg.UndeclaredGroupError, match=r"\[0, 1\]"):
            rg.init(groups=[[0, 1]])
        rg.init()
        with pytest.raises(rg.UndeclaredGroupError, match=r"Declared: \[1, 3\].*process_sets='dynamic'"):
            rg.barrier(group=[0, 2])
        if rg.rank() % 2:
            with pytest.warns(UserWarning, match="Pass name="):
                assert_usable([3, 1])
        assert_usable()
        rg.shutdown()


@pytest.mark.ranks(4, launchers=["horovodrun-mpi", "mpirun"], init=None)
def test_ranks_on_several_hosts_agree_on_the_launcher(placement):
    from rankgroup._api import backend_choice

    # What ranks 2 and 3 would see on a second host.
    original, os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] = backend_choice.descends_from_horovodrun, "2"
    if int(os.environ["OMPI_COMM_WORLD_RANK"]) >= 2:
        backend_choice.descends_from_horovodrun = lambda: False
    rg.init()
    backend_choice.descends_from_horovodrun, os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] = original, "4"
    assert rg.backend() == placement.launcher.backend


@pytest.mark.ranks(4, launchers=["horovodrun-gloo"], init=None)
def test_addresses_left_in_the_rendezvous_are_cleared():
    from rankgroup.horovod.backend import clear_rendezvous

    rg.init()
    server = f"{os.environ['HOROVOD_GLOO_RENDEZVOUS_ADDR']}:{os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']}"
    for scope in ("global", f"local_{os.environ['HOROVOD_HOSTNAME']}"):  # as its race leaves them
        with contextlib.closing(HTTPConnection(server)) as connection:
            connection.request("PUT", f"/{scope}/{rg.rank()}", b"stale")
            assert connection.getresponse().status == 200
    sync()
    clear_rendezvous()
    rg.shutdown()
    rg.init()
    assert_usable()


@pytest.mark.ranks(4, launchers=CONTROLLERS, restart=True)
@pytest.mark.routine_under("horovodrun-mpi")
def test_horovods_optimizer_trains_on_native_beside_our_calls():
    import horovod.torch as hvd

    group = rg.Group([[0, 2], [3, 1]][rg.rank() % 2])
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    named = [(f"{group.name}.{name}", each) for name, each in model.named_parameters()]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), named, process_set=group.native)
    for step in range(1, 4):
        optimizer.zero_grad()
        model(torch.tensor([rg.rank() + 1.0])).backward()
        assert rg.all_reduce(1, group=group) == 2  # while Horovod's own is in flight
        optimizer.step()
        assert rg.all_gather(model.weight.item()) == [-2 * step, -3 * step] * 2
