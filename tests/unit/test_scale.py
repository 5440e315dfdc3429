"""What a call costs one rank of a large group, counted on ranks that are threads."""

import torch

import rankgroup as rg

from .. import in_process

UNITS = ["messages", "bytes"]


def small_calls(count):
    size = rg.world_size()
    with count("float32"):
        assert rg.all_reduce(torch.ones(2)).tolist() == [size] * 2
    with count("what the backend cannot reduce"):
        value = {"half": torch.tensor(rg.rank(), dtype=torch.bfloat16), "number": rg.rank() / 2}
        assert rg.all_reduce(value, "max") == {"half": size - 1, "number": (size - 1) / 2}
    with count("broadcast and barrier"):
        assert rg.broadcast({"from": rg.rank()}, src=5) == {"from": 5}
        rg.barrier()


def test_no_rank_pays_in_proportion_to_the_size_of_the_group():
    def busiest(size):
        by_rank = in_process.run(size, small_calls)
        names = by_rank[0].keys() - {"init"}
        return {(name, unit): max(costs[name][unit] for costs in by_rank) for name in names for unit in UNITS}

    small, large = busiest(20), busiest(60)
    assert all(0 < large[key] < 2 * small[key] for key in small), (small, large)
    assert large["float32", "messages"] == 2
