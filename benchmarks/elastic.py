"""What a lost rank and a newcomer cost an elastic job, and what its commits cost while nothing happens."""

import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import rankgroup as rg
from rankgroup._network import listen
from rankgroup._tools.launchers import PYTHON, TORCHRUN
from rankgroup.torch.store import serve
from tests.whole_jobs import run

_RUNS = 3
_FATAL_STEP = 60
_OURS = ["rankgroup", "run", "-n", "4", "--min-ranks", "3", "--replace", "1", "-m", __name__]


def report() -> str:
    restarted = TORCHRUN.command(4, "-m", __name__, "restart")
    restarted.insert(3, "--max-restarts=1")
    commands = {
        "`rg.elastic`, DDP": [*_OURS, "ddp"],
        "`rg.elastic`, FSDP2": [*_OURS, "fsdp"],
        "`hvd.elastic` on rankgroup": [*_OURS, "horovod"],
        "torchrun's restart from a checkpoint": restarted,
        "Horovod's elastic mode": ["horovodrun", "-np", "4", "--min-np", "3", "--host-discovery-script", "HOSTS"],
        "torchft": PYTHON.command(1, "-m", __name__, "lighthouse"),
    }
    lines = ["| 4 ranks | From `kill -9` to the next step | The pause for a newcomer |", "| --- | --- | --- |"]
    for name, command in commands.items():
        pauses = [_pauses(command) for _ in range(_RUNS)]
        lines.append(f"| {name} | {' | '.join(_show(each) for each in zip(*pauses, strict=True))} |")
    costs = run(["rankgroup", "run", "-n", "2", "--min-ranks", "1", "-m", __name__, "costs"], PYTHON.environment(), 600)
    return "\n".join([*lines, "", costs.output])


def _show(seconds: tuple[float | None, ...]) -> str:
    known = [each for each in seconds if each is not None]
    return f"{statistics.median(known):.2f} s [{min(known):.2f} to {max(known):.2f}]" if known else ""


def _pauses(command: list[str]) -> tuple[float, float | None]:
    with tempfile.TemporaryDirectory() as folder:
        if command[-1] == "HOSTS":  # Horovod drops a lost rank's whole host, so each gets another name for loopback
            hosts, names = Path(folder, "hosts"), ("localhost", "127.0.0.1", "127.0.1", "127.1")
            hosts.write_text("#!/bin/sh\n" + "".join(f"echo {name}:1\n" for name in names))
            hosts.chmod(0o700)
            command = [
                *command[:-1],
                str(hosts),
                "--network-interfaces",
                "lo",
                sys.executable,
                "-m",
                __name__,
                "theirs",
            ]
        _, output = run(command, PYTHON.environment(FOLDER=folder), timeout=300)
    events = [(kind, float(moment)) for kind, moment in re.findall(r"(killed|resumed|pause) at (\d+\.\d{4})", output)]
    if "resumed" not in dict(events):
        raise SystemExit(output)
    killed = dict(events)["killed"]
    return min(moment for kind, moment in events if kind == "resumed" and moment > killed) - killed, dict(events).get(
        "pause"
    )


class _Steps:
    """It kills the last rank once, and notes the first step of each later world."""

    def __init__(self) -> None:
        self._marker, self._size, self._ended = Path(os.environ["FOLDER"], "killed"), 0, 0.0

    def note(self, step: int, rank: int, size: int) -> bool:
        """Returns whether the run is over."""
        now = time.monotonic()
        if rank == 0 and size != self._size and self._marker.exists():
            os.write(1, f"resumed at {now:.4f}\n".encode())
            os.write(1, f"pause at {now - self._ended:.4f}\n".encode() if size > self._size > 0 else b"")
        self._size, self._ended = size, now
        if step == _FATAL_STEP and rank == size - 1 and not self._marker.exists():
            self._marker.touch()
            os.write(1, f"killed at {time.monotonic():.4f}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)
        return step > _FATAL_STEP + 20 and (size == 4 or sys.argv[1] in ("theirs", "torchft"))


def _model(width: int = 256) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, width: int = 256) -> None:
    optimizer.zero_grad()
    model(torch.ones(8, width)).square().mean().backward()
    optimizer.step()


def _parallel(kind: str, width: int = 256) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(_model(width)) if kind == "fsdp" else nn.parallel.DistributedDataParallel(_model(width))
    return model, torch.optim.AdamW(model.parameters())


@rg.elastic
def _train(state: object, kind: str, steps: _Steps) -> None:
    model, optimizer = _parallel(kind)
    state.keep(model=model, optimizer=optimizer)
    while True:
        _step(model, optimizer)
        if steps.note(state.step, rg.rank(), rg.world_size()):
            return
        state.commit()


def _train_with_restarts(steps: _Steps) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (model, optimizer), file, start = _parallel("ddp"), Path(os.environ["FOLDER"], "checkpoint"), 0
    if file.exists():
        start, *states = torch.load(file)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    for step in itertools.count(start):
        _step(model, optimizer)
        if steps.note(step, rank, size):
            break
        if step == _FATAL_STEP - 10 and rank == 0:
            torch.save([step + 1, model.state_dict(), optimizer.state_dict()], file)
    dist.destroy_process_group()


def _train_on_horovod(steps: _Steps) -> None:
    import horovod.torch as hvd

    hvd.init()
    model = _model()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model.named_parameters())

    @hvd.elastic.run
    def train(state: object) -> None:
        while True:
            _step(model, optimizer)
            if steps.note(state.step, hvd.rank(), hvd.size()):
                return
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))


def _start_torchft() -> None:
    """Four replicas of one rank, with torchft's default patience for heartbeats."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=3)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    for replica in [
        subprocess.Popen([sys.executable, "-m", __spec__.name, "torchft", address, str(n)]) for n in range(4)
    ]:
        replica.wait()
    lighthouse.shutdown()


def _train_on_torchft(steps: _Steps, lighthouse: str, replica: int) -> None:
    import torchft

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    model, store = _model(), serve(listen("127.0.0.1"))
    inner = torch.optim.AdamW(model.parameters())
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=3,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(replica),
        hostname="127.0.0.1",
    )
    wrapped, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, inner)
    while True:
        before = manager.current_step()
        _step(wrapped, optimizer)
        if manager.current_step() > before and steps.note(before, replica, manager.num_participants()):
            os._exit(0)


@rg.elastic
def _measure_costs(state: object, kind: str, width: int) -> None:
    """The time in `commit` is taken by itself, since it is below the noise of a step."""
    from .measuring import peak_memory

    def train(seconds: float) -> tuple[float, float]:
        started, in_commits = time.perf_counter(), 0.0
        while rg.all_reduce(time.perf_counter() - started, "max") < seconds:
            for _ in range(10):
                _step(model, optimizer, width)
                before = time.perf_counter()
                state.commit()
                in_commits += time.perf_counter() - before
        return time.perf_counter() - started, in_commits

    model, optimizer = _parallel(kind, width)
    state.keep(model=model, optimizer=optimizer)
    _step(model, optimizer, width)
    kept = 3 * sum(getattr(each, "to_local", each.detach)().nbytes for each in model.parameters())
    memory = peak_memory(lambda: [state._save(state._world) for _ in range(4)])
    train(4)
    whole, in_commits = rg.all_reduce(train(20), "mean")
    if rg.rank() == 0:
        print(
            f"{kind}, width {width}: a step with commits takes {whole / (whole - in_commits):.3f} of one without, "
            f"and they hold {memory / kept:.1f} times what a rank keeps"
        )


if __name__ == "__main__":
    if sys.argv[1] == "costs":
        for each in itertools.product(("ddp", "fsdp"), (256, 2048)):
            _measure_costs(*each)
    elif sys.argv[1] == "lighthouse":
        _start_torchft()
    elif sys.argv[1] == "torchft":
        _train_on_torchft(_Steps(), sys.argv[2], int(sys.argv[3]))
    elif sys.argv[1] == "restart":
        _train_with_restarts(_Steps())
    elif sys.argv[1] in ("horovod", "theirs"):
        _train_on_horovod(_Steps())
    else:
        _train(sys.argv[1], _Steps())
