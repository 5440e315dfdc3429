"""What training and evaluation code does all day, beside how it is usually written."""

from collections.abc import Iterator

import ignite.distributed as idist
import torch

import rankgroup as rg

from . import bare
from .measuring import KIB, Row, race


def rows() -> Iterator[Row]:
    theirs = bare.calls()

    nest = [torch.zeros(KIB // 4) for _ in range(200)]
    rivals = {"a loop of bare calls": lambda: [theirs.all_reduce_(each) for each in nest]}
    if rg.backend() == "horovod":
        import horovod.torch as hvd

        rivals["`hvd.grouped_allreduce_`"] = lambda: hvd.grouped_allreduce_(nest, op=hvd.Sum, name="nest")
    yield from race("`all_reduce_`, 200 tensors of 1 KiB", lambda: rg.all_reduce_(nest), rivals)

    record = {"rank": rg.rank(), "loss": 0.25, "split": "validation"}
    rivals = {"the backend's object gather": lambda: theirs.all_gather_object(record)}
    yield from race("`all_gather`, a small dict", lambda: rg.all_gather(record), rivals)

    if rg.backend() != "mpi":  # which Ignite lacks
        metrics = {f"metric {n}": n / 7 for n in range(20)}
        rivals = {"Ignite, on each": lambda: {key: idist.all_reduce(each) for key, each in metrics.items()}}
        yield from race("`all_reduce`, 20 float metrics", lambda: rg.all_reduce(metrics), rivals)


def subgroup() -> Iterator[Row]:
    """Last in its job: Ignite makes a group at each call, and leaves it."""
    if rg.backend() == "torch":
        x = torch.zeros(1)
        rivals = {"Ignite": lambda: idist.all_reduce(x, group=[0, 1])}
        yield from race("`all_reduce(x, group=[0, 1])`", lambda: rg.all_reduce(x, group=[0, 1]), rivals)
