"""mpi4py's own objects."""

import gc
import weakref

import pytest

import rankgroup as rg


@pytest.mark.ranks(4, launchers=["mpirun", "mpirun-torch", "mpirun-horovod"], restart=True)
def test_a_communicator_is_a_group_on_any_backend():
    from mpi4py import MPI  # only on the ranks: importing it starts MPI

    member = rg.rank() > 0
    comm = MPI.COMM_WORLD.Split(0 if member else MPI.UNDEFINED, key=-rg.rank())
    assert rg.all_gather(rg.rank(), group=comm) == ([3, 2, 1] if member else None)
    assert rg.broadcast(rg.rank(), src=1, group=comm) == (1 if member else 0)
    assert rg.all_reduce(5, group=MPI.COMM_NULL) == rg.all_reduce(5, group=MPI.COMM_SELF) == 5
    if member:
        rg.Group(comm).free()
        assert comm.allreduce(1) == 3
        comm.Free()
        with pytest.raises(rg.InvalidGroupError, match="destroyed"):
            rg.barrier(group=comm)
    reference = weakref.ref(comm)
    del comm
    gc.collect()
    assert reference() is None


@pytest.mark.ranks(4, launchers=["mpirun"])
def test_an_intercommunicator_is_refused():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(rg.rank() % 2)
    both = half.Create_intercomm(0, MPI.COMM_WORLD, 1 - rg.rank() % 2)
    with pytest.raises(rg.InvalidGroupError, match="Merge"):
        rg.barrier(group=both)


@pytest.mark.ranks(4, launchers=["mpirun"])
def test_the_programs_messages_and_ours_never_meet():
    from mpi4py import MPI

    world = rg.Group.world().native
    assert world is MPI.COMM_WORLD
    anything = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    assert rg.all_reduce(1) == 4
    world.send("theirs", (rg.rank() + 1) % 4)
    assert anything.wait() == "theirs"
