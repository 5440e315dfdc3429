"""torch.distributed's own objects, a world that the program started, and use without `init`."""

import contextlib
import gc
import io
import json
import os
import re
import socket
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import rankgroup as rg

from ..internals import harness, sync
from ..oracle import BULK, assert_same, assert_usable, rankgroup_trace

afresh = pytest.mark.ranks(4, launchers=["torchrun"], restart=True)
before_init = pytest.mark.ranks(4, launchers=["torchrun"], init=None)


@contextlib.contextmanager
def programs_world(**options):
    dist.init_process_group("gloo", **{"rank": harness.number, "world_size": harness.size, **options})
    yield
    sync()
    dist.destroy_process_group()


_PORTS = iter(range(20000, 30000))


def free_port():
    """Below those that the kernel hands out, or another rank's listener could get it first."""
    for port in _PORTS if harness.number == 0 else ():
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            return sync(port)[0]
    return sync()[0]


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun-torch"], restart=True)
@pytest.mark.parametrize("ranks", [None, [3, 1]], ids=str)
def test_ddp_trains_on_the_world_and_on_native(ranks):
    if ranks is None or rg.rank() in ranks:
        layer = torch.nn.Linear(1, 1, bias=False)
        model = DistributedDataParallel(layer, process_group=ranks and rg.Group(ranks).native)
        model(torch.tensor([[float(rg.rank())]])).backward()
        assert layer.weight.grad.item() == (2 if ranks else 1.5)


@afresh
def test_the_programs_own_groups_still_work_and_are_accepted():
    if rg.rank() < 2:
        assert_usable([0, 1])  # some ranks now hold more of our groups than others
    if rg.rank() in (1, 2):
        local = dist.new_group([1, 2], use_local_synchronization=True)
        assert rg.all_gather(rg.rank(), group=local) == [1, 2]
        dist.destroy_process_group(local)
    theirs = dist.new_group([3, 0])
    assert rg.all_gather(rg.rank(), group=theirs) == ([0, 3] if rg.rank() in (0, 3) else None)
    assert rg.all_reduce(1, group=dist.GroupMember.NON_GROUP_MEMBER) == 1
    assert rg.all_reduce(1, group=dist.group.WORLD) == 4
    if rg.rank() in (0, 3):
        rg.Group(theirs).free()
        dist.barrier(group=theirs)
        dist.destroy_process_group(theirs)
        with pytest.raises(rg.InvalidGroupError, match="destroyed"):
            rg.barrier(group=theirs)
        reference = weakref.ref(theirs)
        del theirs
        gc.collect()
        assert reference() is None


@afresh
def test_a_dtensor_is_refused():
    tensor = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0, 1, 2, 3]), [Replicate()])
    with pytest.raises(TypeError, match="to_local"):
        rg.all_reduce(tensor)
    assert_usable()


@before_init
def test_a_world_that_we_started_stops_with_us():
    rg.init()
    assert (dist.get_rank(), dist.get_world_size()) == (rg.rank(), 4)
    rg.shutdown()
    assert not dist.is_initialized()


@pytest.mark.ranks(4, launchers=["torchrun", "mpirun"], init=None)
def test_a_running_world_is_borrowed_whatever_the_launcher(tmp_path):
    with programs_world(init_method=f"file://{tmp_path}/store"):
        world = dist.group.WORLD
        rg.init()
        assert rg.backend() == "torch"
        assert rg.Group.world().native is world
        assert_usable([rg.rank() % 2 + 2, rg.rank() % 2])
        rg.shutdown()
        dist.barrier()


@pytest.mark.ranks(4, launchers=["mpirun"], init=None)
def test_a_communicator_of_another_world_is_refused(tmp_path):
    from mpi4py import MPI

    with programs_world(init_method=f"file://{tmp_path}/{harness.number // 2}", rank=harness.number % 2, world_size=2):
        assert_usable()
        with pytest.raises(rg.InvalidGroupError, match="pass a list of ranks"):
            rg.barrier(group=MPI.COMM_WORLD)


@before_init
@pytest.mark.parametrize("kind", ["file", "tcp"])
@mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="False")
def test_libraries_need_no_init(kind, tmp_path):
    method = f"file://{tmp_path}/store" if kind == "file" else f"tcp://127.0.0.1:{free_port()}"
    threads = threading.active_count()
    for turn in range(2):  # the second world numbers the ranks the other way round, on the same port
        rank = 3 - harness.number if turn and kind == "file" else harness.number
        with programs_world(init_method=method + str(turn) * (kind == "file"), rank=rank):
            hook, world = sys.excepthook, weakref.ref(dist.group.WORLD)
            if rank % 2:  # the others never touch the library
                assert (rg.rank(), rg.world_size(), rg.backend(), rg.is_initialized()) == (rank, 4, "torch", False)
                assert_same(rg.all_reduce(torch.ones(BULK), group=[3, 1]), torch.ones(BULK) * 2)
                rg.Group([1, 3]).free()
                assert rg.all_gather(rank, group=[3, 1], async_op=True).wait() == [3, 1]
            assert sys.excepthook is hook
        gc.collect()
        assert world() is None
        sync()
    assert threading.active_count() <= threads
    with pytest.raises(rg.NotInitializedError):
        rg.rank()


def keys_in(file):
    """Every key that was ever written to a FileStore, whose records are a length and that many bytes."""
    data, fields = io.BytesIO(file.read_bytes() if file.exists() else b""), []
    while length := data.read(4):
        fields.append(data.read(int.from_bytes(length, sys.byteorder)))
    return {key.decode()[1:] for key in fields[::2] if key.startswith(b"/")}


@before_init
def test_without_init_a_timeout_names_the_absent_and_leaves_nothing_for_the_next_world(tmp_path):
    def world():
        # As after a torchrun restart, our keys of the first world are still there in the second.
        store = dist.FileStore(str(tmp_path / "store"), -1)
        if harness.number == 0:
            for key in keys_in(tmp_path / "store"):
                if "rankgroup" not in key:
                    store.delete_key(key)
        sync()
        return programs_world(store=store)

    with world():
        if rg.rank() < 2:
            with pytest.raises(rg.PeerTimeoutError, match="rank 2 is not in any rankgroup call") as caught:
                rg.barrier(group=[0, 1, 2], timeout=0.3)
            assert caught.value.missing == (2,)
    sync()
    with world():
        late = rg.barrier(group=[0, 1, 2], async_op=True) if rg.rank() in (1, 2) else None
        sync()
        assert (late.wait() if late else rg.barrier(group=[0, 1, 2])) is None


@before_init
def test_init_names_a_rank_that_does_not_come():
    if harness.number != 2:
        with pytest.raises(rg.PeerTimeoutError, match="init timed out") as caught:
            rg.init(timeout=1)
        assert 2 in caught.value.missing
    sync()
    rg.init()
    assert_usable()


@pytest.mark.soak
@pytest.mark.ranks(4, launchers=["mpirun-torch"], init=None)
def test_under_mpirun_torch_can_meet_at_master_addr():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for _ in range(2):
        rg.init()
        assert_usable()
        rg.shutdown()
    del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]


def flight_records():
    """The group name of each entry in PyTorch's own recorder."""
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    return [entry["process_group"][0] for entry in entries]


@before_init
def test_replicas_get_their_own_names_in_pytorchs_flight_recorder(tmp_path):
    # Two worlds of two ranks, each numbered from 0.
    replica, rank = divmod(harness.number, 2)
    ports = [free_port(), free_port()]
    alone = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": ports[replica], "TORCHELASTIC_USE_AGENT_STORE": False}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in alone.items()}):
        rg.init(job_ranks=[2 * replica, 2 * replica + 1])
    world, solo = rg.Group.world(), rg.Group([rank])
    dist.all_reduce(torch.ones(1))
    assert rg.all_reduce(1) == 2
    dist.all_reduce(torch.ones(1), group=solo.native)
    if torch.__version__ >= "2.10":  # older recorders may leave Gloo out
        has_ours = not hasattr(dist.distributed_c10d, "FlightRecorderHook")  # which sees only a ProcessGroup's calls
        expected = [world.name, *[world.name] * has_ours, solo.name]
        assert flight_records()[-len(expected) :] == expected
    assert (dist.group.WORLD.group_name, solo.native.group_name) == (world.name, solo.name)
    names = sync(world.name)
    assert names[0] == names[1] != names[2] == names[3]
    assert len(set(sync(solo.name))) == 4

    if replica == 1:
        with pytest.raises(rg.MismatchError):
            rg.all_reduce(1, ["sum", "max"][rank])
    rg.dump_trace(tmp_path)
    sync()
    output = rankgroup_trace(tmp_path)
    assert re.search(r"(?s)from ranks 0, 1\..*from ranks 2, 3\..*call #2 on \[2, 3\].*rank 3: .*op=max", output)


@afresh
@pytest.mark.filterwarnings("ignore:DTensor random operators")  # torch 2.6 says so of every CPU mesh
def test_torchs_own_tools_accept_the_renamed_default_group():
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
    whole = distribute_tensor(torch.arange(4.0), mesh, [Shard(0), Shard(0)]).full_tensor()
    flat = distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [0, 1, 2, 3]), [Shard(0)]).full_tensor()
    assert whole.tolist() == flat.tolist() == [0, 1, 2, 3]
