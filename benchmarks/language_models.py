"""Whole programs of transformers' on the "rankgroup" backend, beside the same on Gloo. It downloads GPT-2's weights."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import rankgroup as rg

from .measuring import Action, Row, race

_TOKENS = 16


def rows() -> Iterator[Row]:
    if rg.backend() == "torch":
        groups = dist.new_group(backend="rankgroup"), dist.group.WORLD
        for name, shards in [("a DDP", False), ("an FSDP2", True)]:
            own, stock = (_training_step(group, shards=shards) for group in groups)
            yield from race(f"{name} step of a small GPT", own, {"the same on Gloo": stock})
        own, stock = map(_generation, groups)
        assert torch.equal(own(), stock())
        yield from race(f"{_TOKENS} tokens from GPT-2, tensor parallel", own, {"the same on Gloo": stock})


def _training_step(group: dist.ProcessGroup, *, shards: bool) -> Action:
    """5 million parameters, and 256 tokens on each rank."""
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=8192, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config), torch.randint(8192, (2, 128))
    for part in (*model.transformer.h, model) if shards else ():
        fully_shard(part, mesh=dist.DeviceMesh.from_group(group, "cpu"))
    wrapped = model if shards else nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        wrapped(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def _generation(group: dist.ProcessGroup) -> Action:
    """As in Megatron: each rank has some of the heads and of the MLP's units, and each block takes two all-reduces."""
    from transformers import GPT2LMHeadModel

    model, rank, size = GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval(), group.rank(), group.size()

    def keep_columns(layer: nn.Module, parts: int) -> None:
        for parameter in (layer.weight, layer.bias):
            parameter.data = torch.cat([each.chunk(size, -1)[rank] for each in parameter.chunk(parts, -1)], -1)
        layer.nf //= size

    def keep_rows(layer: nn.Module) -> None:
        layer.weight.data, layer.bias.data = layer.weight.chunk(size)[rank].clone(), layer.bias / size
        layer.register_forward_hook(lambda _, inputs, output: dist.all_reduce(output, group=group))

    for block in model.transformer.h:
        keep_columns(block.attn.c_attn, 3)
        keep_columns(block.mlp.c_fc, 1)
        keep_rows(block.attn.c_proj)
        keep_rows(block.mlp.c_proj)
        block.attn.split_size //= size
        block.attn.num_heads //= size
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])  # The capital of France is
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS, **options)
