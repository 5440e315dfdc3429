"""Ranks 0 and 1 train a model with FSDP2, and hand its weights to ranks 2 and 3, which serve it tensor-parallel.

    torchrun --nproc-per-node 4 examples/hand_over_weights.py

Each side passes its own state dict. Neither knows how the other is sharded, and no rank assembles a sharded matrix.
On torch 2.6, FSDP2 needs GPUs.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankgroup as rg

WIDTH, HIDDEN, BATCH, STEPS = 7, 12, 8, 3
TRAINERS, SERVERS = rg.Group([0, 1]), rg.Group([2, 3])


def whole_model(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH)).to(rg.device())


def batch(step: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(rg.device())


def train(mesh: DeviceMesh) -> None:
    model = whole_model()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        x = batch(step).chunk(TRAINERS.size)[TRAINERS.rank]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        rg.redistribute(model.state_dict(), TRAINERS, SERVERS)


@torch.no_grad()
def serve(mesh: DeviceMesh) -> list[torch.Tensor]:
    model = parallelize_module(whole_model(seed=1), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    question, answers = batch(STEPS), []
    for step in range(STEPS):
        rg.redistribute(None, TRAINERS, SERVERS, out=model.state_dict())
        answers.append(model(question).clone())
        if SERVERS.rank == 0:
            print(f"after step {step}: error {nn.functional.mse_loss(answers[-1], question):.4f}")
    return answers


def main() -> list[torch.Tensor]:
    rg.init()
    rg.as_process_group()  # under mpirun and horovodrun, this gives torch.distributed a world
    mesh = init_device_mesh(rg.device().type, (2, 2), mesh_dim_names=("role", "shard"))["shard"]
    if SERVERS.is_member:
        return serve(mesh)
    train(mesh)
    return []


if __name__ == "__main__":
    main()
