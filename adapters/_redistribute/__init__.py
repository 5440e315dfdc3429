"""Moving tensors from one layout to another. `redistribution` is the call, and goes through these steps.

pieces     what this rank holds, with its leaves named by `places` and its DTensors read by `dtensors`
metadata   what the ranks tell each other about that
plan       for each tensor, a `tiling` of the source and one of the destination: the same on all ranks
schedule   what this rank sends and receives in each round
transfer   running the rounds
"""
