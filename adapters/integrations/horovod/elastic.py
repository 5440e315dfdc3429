"""`hvd.elastic`, on the worlds of `rg.elastic`. The model and the optimizer outlive a world, as they do in Horovod."""

import copy
import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from ..._transport.interface import CPU
from ..._values.nest import Nest
from .._elastic.runner import Regroup, Runner, UnfitError
from .._elastic.world import World
from . import lifecycle, optimizer
from .collectives import broadcast_object, broadcast_parameters

T = TypeVar("T")


class State:
    """What outlives a change of members. A subclass defines `save`, `restore` and `sync`."""

    _runner: Runner | None = None
    _world: World | None = None
    _saved_at: int | None = None  # the count of optimizer steps, at its last commit

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._bcast_object = bcast_object or broadcast_object
        self._rank = get_rank or lifecycle.rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They are called after each change of members, before the state is synchronized."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Save the state, and let newcomers in."""
        is_wanted = self._confirm()  # first, so that a step which has seen undefined data is not saved
        self._save()
        if is_wanted:
            raise Regroup

    def check_host_updates(self) -> None:
        """Let newcomers in, without saving."""
        if self._confirm():
            raise Regroup

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Give all ranks the state of rank 0, which has been there longest."""
        raise NotImplementedError

    def reset(self) -> None:
        pass

    @property
    def _progress(self) -> tuple[int, int | None]:
        return (0, None) if self._saved_at is None else (optimizer.steps.count - self._saved_at, 0)

    def _confirm(self) -> bool:
        if not (self._runner and self._world):
            return False
        _, is_wanted = self._world.confirm()
        self._runner.note_commit(self._world)
        return is_wanted

    def _save(self) -> None:
        self.save()
        self._saved_at = optimizer.steps.count


class ObjectState(State):
    """Its keyword arguments become attributes."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **values: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = [*values]
        vars(self).update(values)
        self._saved_state: dict[str, Any] = {}
        ObjectState.save(self)

    def save(self) -> None:
        self._saved_state = {name: _on_host(getattr(self, name)) for name in self._names}

    def restore(self) -> None:
        for name, saved in self._saved_state.items():
            if isinstance(present := getattr(self, name), torch.optim.Optimizer):
                optimizer.load_state(present, copy.deepcopy(saved))  # it goes on to write to what it has loaded
            elif _has_state(present):
                present.load_state_dict(copy.deepcopy(saved))
            else:
                setattr(self, name, copy.deepcopy(saved))

    def sync(self) -> None:
        if (names := self._bcast_object(self._names)) != self._names:
            raise UnfitError(f"the state has {', '.join(self._names)} here, and {', '.join(names)} on rank 0")
        others = {}
        for name, value in ((name, getattr(self, name)) for name in names):
            if isinstance(value, torch.nn.Module):
                broadcast_parameters(value.state_dict(), root_rank=0)
            elif isinstance(value, torch.optim.Optimizer):
                optimizer.broadcast_optimizer_state(value, root_rank=0)
            else:
                others[name] = value.state_dict() if _has_state(value) else value
        for name, value in self._bcast_object(others).items():
            if _has_state(present := getattr(self, name)):
                present.load_state_dict(value)
            else:
                setattr(self, name, value)


class TorchState(ObjectState):
    """Models, optimizers, samplers and whatever else has a `state_dict` are saved and restored in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        super().__init__(None, None, **values, model=model, optimizer=optimizer)


class ElasticSampler(Sampler[int]):
    """Shares out the samples of an epoch that `record_batch` has not counted yet. Put it in the `TorchState`."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Call it at the end of an epoch, and not at its start, or a restart would repeat samples."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        order = [*range(len(self.dataset))]
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)  # Horovod's order, for the same results
        self.remaining_indices = order[self.processed_num :]
        self.rank, self.num_replicas = lifecycle.rank(), lifecycle.size()
        self.num_samples = math.ceil(len(self.remaining_indices) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        """The first samples are repeated, so that all ranks get equally many."""
        remaining = self.remaining_indices
        return (remaining[n % len(remaining)] for n in range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate a training function whose first argument is a `State`. It is called again when the members change."""

    @functools.wraps(func)
    def elastic(state: State, *arguments: Any, **options: Any) -> T:
        if (runner := Runner.find()) is None:
            state.sync()
            return func(state, *arguments, **options)
        size, needs_reset, needs_restore = lifecycle.size(), False, False

        def attempt(world: World) -> T:
            nonlocal needs_reset, needs_restore
            lifecycle.move_to(world.job)
            optimizer.restart_all()
            if needs_restore:
                state.restore()
            if needs_reset or world.job.size != size:
                state.on_reset()
            state._runner, state._world, needs_reset, needs_restore = runner, world, True, state._saved_at is not None
            try:
                state.sync()
                world.confirm()
                state._save()  # a newcomer has not saved this state yet
                needs_restore = True
                return func(state, *arguments, **options)
            except Regroup:
                state._save()  # the next world may fail while it synchronizes
                raise
            finally:
                state._world = None

        state._saved_at = None
        return runner.run(attempt, state, with_torch=dist.is_initialized())

    return elastic


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _on_host(value: Any) -> Any:
    if not _has_state(value):
        return copy.deepcopy(value)
    nest = Nest(value.state_dict())
    return nest.rebuild(
        leaf.detach().to(CPU, copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)
        for leaf in nest.leaves
    )
