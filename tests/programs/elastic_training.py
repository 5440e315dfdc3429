"""Elastic training that checks itself against one process: `elastic_training.py KIND FOLDER [EVENT ...]`.

An event is `ACTION:WHERE:RANK:STEP`, and happens once. Training ends after `STEPS` steps, once the world has the
size in the file `until`, if there is one.
"""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import rankgroup as rg

KIND, FOLDER, EVENTS = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
STEPS, SAMPLES, BATCH = 24, 43, 10  # an epoch's last batch has fewer samples than there are ranks
WIDTH, EVERY = int(os.environ.get("WIDTH", 7)), int(os.environ.get("EVERY", 2)) or None
DATA = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def say(kind, **fields):
    os.write(1, f"{kind} {json.dumps(fields | {'pid': os.getpid(), 'time': time.monotonic()})}\n".encode())


def reach(where, rank, step):
    for number, event in enumerate(EVENTS):
        action, *occasion = event.split(":")
        if occasion[:2] == [where, str(rank)] and step >= int(occasion[2]) and not (FOLDER / str(number)).exists():
            if number and not (FOLDER / str(number - 1)).exists():
                return
            (FOLDER / str(number)).touch()
            say("event", event=event)
            if action == "raise":
                raise ValueError("a bug in the program")
            if action == "quit":
                sys.exit(0)
            if action == "sleep":
                time.sleep(4.7)
                return
            os._exit(3) if action == "exit" else os.kill(os.getpid(), getattr(signal, f"SIG{action.upper()}"))


def init_process_group(*arguments, original=dist.init_process_group, **options):
    reach("init", rg.rank(), 0)
    original(*arguments, **options)


dist.init_process_group = init_process_group


def build():
    torch.manual_seed(0)
    width = 8 if KIND == "fsdp-tp" else WIDTH
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2)).double()


def optimizer_for(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def loss_of(model, indices):
    return (model(DATA[indices]) - DATA[indices, :2].square()).square().mean()


def parallel(model):
    size = dist.get_world_size()
    if KIND == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
    if KIND.startswith("fsdp"):
        mesh = dist.init_device_mesh("cpu", (size,))
        if KIND == "fsdp-hybrid":
            mesh = dist.init_device_mesh("cpu", (2 - size % 2, size // (2 - size % 2)), mesh_dim_names=("copy", "cut"))
        if KIND == "fsdp-tp":
            both = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
            parallelize_module(model, both["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            mesh = both["dp"]
        for module in model[0], model:
            fully_shard(module, mesh=mesh)
    return model


class Hooks:
    """It is kept, so that events can happen in the middle of a commit and of loading one."""

    def __init__(self, state):
        self.state, self.has_trained = state, False

    def state_dict(self):
        reach("commit" if self.has_trained else "keep", rg.rank(), self.state.step)
        return {}

    def load_state_dict(self, _):
        pass


def is_done(step, size, total):
    until = FOLDER / "until"
    return total(step >= STEPS and (not until.exists() or until.read_text() == str(size))) == size


def held():
    gc.collect()
    process = psutil.Process()
    return {"memory": process.memory_full_info().uss, "threads": process.num_threads(), "fds": process.num_fds()}


@rg.elastic(every=EVERY)
def train(state):
    rank, size = dist.get_rank(), dist.get_world_size()
    assert (rank, size) == (rg.rank(), rg.world_size())
    reach("top", rank, state.step)
    model, seen, hooks = parallel(build()), torch.zeros(SAMPLES, dtype=torch.int64), Hooks(state)
    optimizer, scheduler = optimizer_for(model)
    state.keep(model=model, optimizer=optimizer, scheduler=scheduler, seen=seen, hooks=hooks)
    batches = rg.BatchSampler(SAMPLES, BATCH, epochs=10**6, start=state.step, seed=5)
    for indices in DataLoader(range(SAMPLES), batch_sampler=batches, num_workers=int(os.environ.get("WORKERS", 0))):
        if is_done(state.step, size, rg.all_reduce):
            break
        reach("step", rank, state.step)
        optimizer.zero_grad()
        weight = batches.weight(state.step)
        seen += rg.all_reduce(torch.bincount(indices, minlength=SAMPLES) * bool(weight))
        if KIND == "fsdp-tp":  # each pair shares its samples
            pair = [rank - rank % 2, rank - rank % 2 + 1]
            indices = rg.all_gather(indices if weight else indices[:0], dim=0, group=pair)
            weight = rg.all_reduce(weight, "mean", group=pair)
            indices = indices if weight else torch.tensor([0])
        (loss_of(model, indices) * weight).backward()
        if KIND == "plain":
            rg.all_reduce_([each.grad for each in model.parameters()], "mean")
        optimizer.step()
        scheduler.step()
        if not hooks.has_trained:
            say("trains", rank=rank, size=size, step=state.step, **(held() if "HELD" in os.environ else {}))
        hooks.has_trained = True
        time.sleep(0.02 * (FOLDER / "until").exists())
        state.commit()
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    reach("end", rank, state.step)
    return weights, seen, state.step


def train_on_horovod():
    import horovod.torch as hvd

    hvd.init()
    model = build()
    inner, scheduler = optimizer_for(model)
    optimizer = hvd.DistributedOptimizer(inner, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # a newcomer does not hang here
    seen = torch.zeros(SAMPLES, dtype=torch.int64)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0, seen=seen, sizes=[hvd.size()])
    state.register_reset_callbacks([lambda: state.sizes.append(hvd.size())])

    @hvd.elastic.run
    def train(state):
        assert state.sizes[-1] == hvd.size()
        say("trains", rank=hvd.rank(), size=hvd.size(), step=state.step, **(held() if "HELD" in os.environ else {}))
        batches = rg.BatchSampler(SAMPLES, BATCH, epochs=10**6, start=state.step, seed=5)
        for indices in map(torch.tensor, batches):
            if is_done(state.step, hvd.size(), lambda x: hvd.allreduce(torch.tensor(int(x)), op=hvd.Sum)):
                break
            reach("step", hvd.rank(), state.step)
            optimizer.zero_grad()
            weight = batches.weight(state.step)
            state.seen += hvd.allreduce(torch.bincount(indices, minlength=SAMPLES) * bool(weight), op=hvd.Sum)
            (loss_of(model, indices) * weight).backward()
            optimizer.step()
            scheduler.step()
            state.step += 1
            time.sleep(0.02 * (FOLDER / "until").exists())
            state.check_host_updates() if state.step % 3 else state.commit()
        return [*model.parameters()], state.seen, state.step

    return train(state)


def train_alone(steps):
    model, seen, per_epoch = build(), torch.zeros(SAMPLES, dtype=torch.int64), -(-SAMPLES // BATCH)
    optimizer, scheduler = optimizer_for(model)
    if KIND == "horovod":  # its first `sync` creates the optimizer's state by a step with zero gradients
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    for step in range(steps):
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(5 + step // per_epoch))
        indices = order.split(BATCH)[step % per_epoch]
        seen[indices] += 1
        optimizer.zero_grad()
        loss_of(model, indices).backward()
        optimizer.step()
        scheduler.step()
    return [*model.parameters()], seen, steps


if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and "REPLACEMENTS_FAIL" in os.environ:
    say("event", event="a replacement fails")
    os._exit(5)
result = train_on_horovod() if KIND == "horovod" else train()
torch.testing.assert_close(result, train_alone(result[2]), rtol=1e-7, atol=1e-7)
assert result[1].max() - result[1].min() <= 1
say("matches", rank=rg.rank(), size=rg.all_reduce(1))
