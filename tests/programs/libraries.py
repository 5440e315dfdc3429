"""Train a tiny model with a library that knows nothing of rankgroup: `libraries.py LIBRARY FOLDER`."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

FOLDER = sys.argv[2]


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(torch.randn(16, 4), batch_size=2))
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        assert len(accelerator.gather_for_metrics(batch)) == 4
    return model


def with_lightning(strategy="ddp"):
    import lightning
    from lightning_model import Model

    options = {"logger": False, "enable_progress_bar": False, "default_root_dir": FOLDER}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **options)
    trainer.fit(
        model := Model(report if strategy == "ddp_spawn" else None), DataLoader(torch.randn(16, 4), batch_size=2)
    )
    return model


def with_spawning_lightning():
    with_lightning("ddp_spawn")
    sys.exit()  # this process was no rank


def with_transformers(**others):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (16, 8))]
    options = {"use_cpu": True, "ddp_backend": "gloo", "optim": "sgd", "learning_rate": 0.1, "report_to": "none"}
    options |= others
    arguments = TrainingArguments(FOLDER, max_steps=4, per_device_train_batch_size=2, disable_tqdm=True, **options)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    trainer.evaluate()
    return model


def with_compiling_transformers():
    return with_transformers(torch_compile=True, torch_compile_backend="inductor")


def with_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # its own all-reduce, which bypasses torch's
    deepspeed.init_distributed("gloo")
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    for batch in torch.randn(4, 2, 2, 4):
        engine.backward(engine(batch[dist.get_rank()]).square().mean())
        engine.step()
    return model


def has_started_rankgroup():
    return "rankgroup" in sys.modules and sys.modules["rankgroup"].is_initialized()


def report(model):
    weights = [each.abs().sum().item() for each in model.parameters()]
    facts = {"rank": dist.get_rank(), "has_rankgroup": has_started_rankgroup(), "weights": weights}
    os.write(1, f"report {json.dumps(facts)}\n".encode())


if __name__ == "__main__":
    torch.manual_seed(0)
    report(globals()[f"with_{sys.argv[1]}"]())
    dist.barrier()
    dist.destroy_process_group()
