"""The way in for torch.distributed's calls. Groups stay torch's own, and their calls are taken in the dispatcher.

`groups.py` creates and destroys groups. `kernels.py` gives each call its route: `carried.py`, on which rankgroup moves
the data, or `observed.py`, on which the group's stock backend does.
"""
