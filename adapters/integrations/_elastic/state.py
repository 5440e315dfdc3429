"""`elastic`, and the state that it passes to the program's function."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ... import _network
from ..._api import backend_choice, current
from ..._api.publishing import kept_from_compiler
from ..._api.settings import Settings
from ..._arguments import as_integer
from ..._errors import MismatchError, name_ranks
from . import commits
from .commits import Commit
from .runner import Regroup, Runner
from .world import World, start_torch_world

_SHARE_OF_TIME = 0.02  # for commits. The promise is 3%, and the estimates are rough
_GROWTH = 4  # of the interval from one commit to the next, so that one odd measurement does little harm


@kept_from_compiler
class State:
    """What outlives a change of members. `step` counts the calls of `commit`, and may be set."""

    def __init__(self, runner: Runner | None, every: int | None) -> None:
        self.step = 0
        self._runner, self._every = runner, every
        self._world: World | None = None
        self._kept: dict[str, Any] = {}
        self._confirmed: Commit | None = None
        self._unconfirmed: Commit | None = None  # it is whole if any other rank has confirmed it
        self._resumed: tuple[int, int, set[str]] | None = None  # until `keep` has loaded it: a holder, step and names
        self._has_stepped = False  # in this world
        self._steps, self._interval = 0, 1  # since the last copy, and from one to the next

    def keep(self, **objects: Any) -> None:
        """Have commits hold these tensors, and objects with `state_dict` and `load_state_dict`. All ranks call it.

        If there is a commit, it is loaded into them, and sets `step`.
        """
        for name, each in objects.items():
            if not (
                isinstance(each, torch.Tensor) or (hasattr(each, "state_dict") and hasattr(each, "load_state_dict"))
            ):
                raise TypeError(
                    f"keep: {name} is a {type(each).__name__}; pass a tensor, or an object with state_dict and "
                    "load_state_dict"
                )
        self._kept |= objects
        if self._world and self._resumed:
            root, step, names = self._resumed
            commits.load(self._world, self._confirmed, root, {name: objects[name] for name in objects.keys() & names})
            self.step = step
            if not self._kept.keys() >= names:
                return
        # At the start, objects from outside the function need a commit to go back to. Later, the newcomers need one,
        # and each shard a second holder.
        if self._world and not self._has_stepped:
            self._save(self._world)

    def commit(self) -> None:
        """End a step. Now and then it copies what is kept to host memory, and lets newcomers in. All ranks call it."""
        self.step += 1
        if not (self._runner and (world := self._world)):
            return
        self._steps, self._has_stepped = self._steps + 1, True
        if self._resumed or (self.step % self._every == 0 if self._every else self._steps >= self._interval):
            is_wanted = self._save(world)
            self._runner.note_commit(world)
            if is_wanted:
                raise Regroup

    @property
    def _progress(self) -> tuple[int, int | None]:
        return self.step, self._confirmed.step if self._confirmed else None

    def _attempt(self, function: Callable[["State"], Any], world: World) -> Any:
        try:
            self._begin(world)
            return function(self)
        finally:
            self._world, self._kept = None, {}

    def _begin(self, world: World) -> None:
        """Agree on the latest commit. If one rank has confirmed it, all that were there have it."""
        held = [each for each in (self._confirmed, self._unconfirmed) if each]
        described: list[Any] = [[[*each.id], each.step, [*each.copies], each is self._confirmed] for each in held]
        rows = world.gather("elastic", [_network.host_identity(), described])
        found: list[Any] = [(rank, *each) for rank, (_, commits_held) in enumerate(rows) for each in commits_held]
        latest = max((id for _, id, _, _, is_confirmed in found if is_confirmed), default=None)
        holders = ((rank, step, {*names}) for rank, id, step, names, _ in found if id == latest)
        self._resumed = next(holders, None)
        self._confirmed, self._unconfirmed = next((each for each in held if [*each.id] == latest), None), None
        self.step = self._resumed[1] if self._resumed else 0
        self._world, self._hosts, self._serials = world, [host for host, _ in rows], itertools.count()
        self._has_stepped = False
        self._steps, self._interval, self._cost, self._saved_at = 0, 1, 0.0, time.perf_counter()

    def _save(self, world: World) -> bool:
        """Returns whether newcomers are waiting."""
        started = time.perf_counter()
        seconds_a_step = (started - self._saved_at) / max(self._steps, 1)
        commit = Commit((world.number, next(self._serials)), self.step)
        outline = commit.take(self._kept, world.job.rank)
        commit.share_pieces(world.job.rank, self._hosts)
        self._unconfirmed = commit
        rows, is_wanted = world.confirm([outline, self.step, self._cost, seconds_a_step])
        if odd := [rank for rank, row in enumerate(rows) if row[:2] != rows[0][:2]]:
            self._unconfirmed = None
            raise MismatchError(
                f"commit: the step, or the names and shapes of what is kept, differ between rank 0 and "
                f"{name_ranks(odd)}. Keep the same things on all ranks, and hold what they share out as DTensors."
            )
        self._confirmed, self._unconfirmed, self._resumed = commit, None, None
        # The rank that came last has not waited, so its time is the cost.
        cost, seconds_a_step = min(row[2] for row in rows), max(row[3] for row in rows)
        if self._steps:
            self._interval = max(min(math.ceil(cost / (_SHARE_OF_TIME * seconds_a_step)), _GROWTH * self._interval), 1)
        self._steps, self._saved_at = 0, time.perf_counter()
        self._cost = self._saved_at - started
        return is_wanted


def elastic(function: Callable[..., Any] | None = None, *, every: int | None = None) -> Any:
    """Decorate a training function, so that it goes on when ranks are lost or join.

    A call starts a world of the ranks that are there, for `dist.*` and for rankgroup, and passes a state and its own
    arguments to the function. When the members change, it calls the function again in a new world, where
    `state.keep(...)` loads what `state.commit()` has saved. `every` is the steps between two copies to host memory; by
    default they take under 3% of the time. Unless `rankgroup run` lets the members change, the function runs once.

        @elastic
        def train(state):
            state.keep(model=model, optimizer=optimizer)
            for step in range(state.step, 1000):
                ...
                state.commit()
    """
    steps = None if every is None else as_integer(every)
    if every is not None and (steps is None or steps < 1):
        raise ValueError(f"elastic: every must be a number of steps from 1 up, got {every!r}")
    if function is None:
        return functools.partial(elastic, every=steps)
    if not callable(function):
        raise TypeError(f"elastic takes a function, got {function!r}; for the steps, write elastic(every=...)")

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        def call(state: State) -> Any:
            return function(state, *arguments, **options)

        state = State(runner := Runner.find(), steps)
        if runner:
            return runner.run(functools.partial(state._attempt, call), state, with_torch=True)
        if not current.joined():
            current.start(backend_choice.requested(None, None), Settings(started_by="elastic"), explicit=False)
        if not dist.is_initialized():
            start_torch_world(current.job())
        return call(state)

    return run
