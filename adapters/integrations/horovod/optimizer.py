"""`DistributedOptimizer`, and making the ranks' optimizers alike."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from ..._call_site import warn_user
from ...torch.private import is_grad_scaler
from . import session
from .collectives import broadcast_object
from .compression import Compression
from .gradient_reducer import GradientReducer
from .operations import BroadcastObject
from .reduction import Average, Reduction
from .session import ProcessSet, global_process_set

Groups: TypeAlias = int | Sequence[Sequence[torch.Tensor]] | None

steps = SimpleNamespace(count=0)
"""How many all optimizers have taken, for telling how many an elastic job has lost."""

_wrappers: "WeakSet[_Distributed]" = WeakSet()


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same class and state, whose gradients are averaged over the ranks while backward runs.

    Args:
        named_parameters: Usually `model.named_parameters()`. Gradients match by these names, or else by position.
        backward_passes_per_step: Gradients add up locally over this many passes, and are reduced after the last.
        gradient_predivide_factor: Gradients are divided by it before the average, and multiplied after it.
        num_groups: The older name for a number of `groups`.
        groups: Lists of parameters whose gradients are reduced together, or how many such lists to form.
        sparse_as_dense: Whether to send sparse gradients as dense tensors.
    """
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("DistributedOptimizer: gradient_predivide_factor needs op=hvd.Average")
    reduction = Reduction.read(op, None, 1 / gradient_predivide_factor, gradient_predivide_factor)
    if num_groups:
        warnings.warn("DistributedOptimizer: num_groups is deprecated; pass groups", DeprecationWarning, stacklevel=2)
    names = _read_names(optimizer, named_parameters)
    lists = _read_groups(num_groups if groups is None else groups, optimizer)
    reducer = GradientReducer(process_set, reduction, compression, sparse_as_dense, 1)

    # Not through its constructor, which would lose the state, and may need arguments that only the program knows.
    wrapper: _Distributed = object.__new__(type(type(optimizer).__name__, (_Distributed, type(optimizer)), {}))
    vars(wrapper).update(vars(optimizer))
    vars(wrapper).pop("step", None)  # a learning-rate scheduler's, which would step the original
    wrapper.process_set, wrapper._reducer, wrapper._names = process_set, reducer, names
    wrapper._groups = lists
    wrapper.set_backward_passes_per_step(backward_passes_per_step)
    wrapper._begin_world()
    _wrappers.add(wrapper)
    return wrapper


class _Distributed(Optimizer):
    process_set: ProcessSet
    backward_passes_per_step: int
    _reducer: GradientReducer
    _names: dict[torch.Tensor, str]
    _groups: Sequence[Sequence[torch.Tensor]]
    _has_peers: bool
    _is_synchronized = False
    _skips_synchronize = False
    _is_synchronized_by_scaler = False

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """A GradScaler must see the reduced gradients, or some ranks would skip a step that the others take."""
        if is_grad_scaler(sys._getframe(1)) and not (self._reducer.is_finished or self._skips_synchronize):
            self._finish_reductions()
            self._is_synchronized_by_scaler = True
        inherited = self._inherited_param_groups()
        groups: list[dict[str, Any]] = inherited.__get__(self) if inherited else vars(self)["param_groups"]
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if inherited := self._inherited_param_groups():
            inherited.__set__(self, groups)
        else:
            vars(self)["param_groups"] = groups

    def _inherited_param_groups(self) -> property | None:
        """An optimizer that wraps another, such as Lookahead, has a property of its own."""
        return getattr(super(_Distributed, type(self)), "param_groups", None)

    def synchronize(self) -> None:
        """Finish the reductions, with zeros for the parameters that backward has not reached. `step` calls it."""
        if not (self._is_synchronized_by_scaler and self._reducer.is_finished):
            self._finish_reductions()
            self._is_synchronized, self._is_synchronized_by_scaler = True, False

    def _finish_reductions(self) -> None:
        self._track_trainable()
        self._reducer.finish()

    def _begin_world(self) -> None:
        self._has_peers = session.require().job.size > 1 and bool(self.process_set.included())
        self._begin_step()
        self._track_trainable(self._groups)

    def _begin_step(self) -> None:
        self._is_synchronized = self._is_synchronized_by_scaler = self._reducer.is_finished = False

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a `step` that follows the program's own `synchronize`."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def closure_then_synchronize() -> Any:
            loss = closure() if closure else None
            self.synchronize()
            return loss

        if self._is_synchronized and not (self._skips_synchronize or closure):
            warn_user(
                "step() reduces the gradients a second time, since synchronize() has been called. "
                "Call it inside `with optimizer.skip_synchronize():`."
            )
        try:
            if closure:
                return super().step(closure if self._skips_synchronize else closure_then_synchronize)
            if not self._skips_synchronize:
                self.synchronize()
            return super().step()
        finally:
            self._begin_step()
            steps.count += 1

    # The wrapped class's `step` runs the step hooks. Without this mark, torch would make ours run them too.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if self._reducer.has_begun:
            raise AssertionError("zero_grad() was called between backward() and step(). Call it after step().")
        self._begin_step()  # a GradScaler may have skipped `step`
        self._track_trainable()
        super().zero_grad(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._reducer.reset()
        self._begin_step()
        super().load_state_dict(*arguments, **options)

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes <= 0:
            raise ValueError(f"backward_passes_per_step must be 1 or more, got {passes}")
        self.backward_passes_per_step = self._reducer.passes_per_step = passes

    def _track_trainable(self, lists: Sequence[Sequence[torch.Tensor]] = ()) -> None:
        """This also finds the parameters that were added or unfrozen since the last time."""
        untracked = {
            parameter: self._names.get(parameter) or f"parameter {position} of group {number}"
            for number, group in enumerate(self.param_groups if self._has_peers else ())
            for position, parameter in enumerate(group["params"])
            if parameter.requires_grad and not self._reducer.is_tracking(parameter)
        }
        for together in [*lists, *([parameter] for parameter in untracked)]:
            if names := {parameter: untracked.pop(parameter) for parameter in together if parameter in untracked}:
                self._reducer.track(names)


def restart_all() -> None:
    """In an elastic job's next world. What the last one has left unfinished is dropped."""
    for wrapper in [*_wrappers]:
        with contextlib.suppress(RuntimeError, TimeoutError):
            wrapper._reducer.reset()
        for parameter in _parameters(wrapper):
            parameter.grad = None
        wrapper._begin_world()


def replicated_by(optimizer: Optimizer) -> tuple[dict[str, torch.Tensor], ProcessSet] | None:
    """If it is a `DistributedOptimizer` in the middle of a step: its parameters by name, and who else holds them."""
    if not (isinstance(optimizer, _Distributed) and optimizer._has_peers and optimizer._reducer.is_finished):
        return None
    numbered = enumerate(_parameters(optimizer))
    return {optimizer._names.get(each) or f"parameter {n}": each for n, each in numbered}, optimizer.process_set


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: torch.nn.Module | None = None) -> None:
    """Overwrite the optimizer's state and options with the root's. `model` tells which gradients are sparse."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("hvd.broadcast_optimizer_state cannot broadcast the state of LBFGS")
    if broadcast_object(not optimizer.state, root_rank, "whether the optimizer is new"):
        _step_with_zeros(optimizer, model)
    own = optimizer.state_dict()
    roots = BroadcastObject.submit("optimizer state", global_process_set, own, root_rank, pickles=False).wait()
    if roots is not own:
        load_state(optimizer, roots)


def load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A scheduler that was made for the optimizer before it was wrapped still writes to its groups, so they stay."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups = groups


def _step_with_zeros(optimizer: Optimizer, model: torch.nn.Module | None) -> None:
    """Horovod creates the state this way. The step counts in Adam, and decays weights, so training depends on it."""
    modules = model.modules() if model is not None and isinstance(optimizer, torch.optim.SGD) else ()
    sparse = {parameter for each in modules if getattr(each, "sparse", False) for parameter in each.parameters(False)}
    trainable = [parameter for parameter in _parameters(optimizer) if parameter.requires_grad]
    gradients = [parameter.grad for parameter in trainable]
    try:
        for parameter in trainable:
            is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = torch.zeros_like(parameter).to_sparse(1) if is_sparse else torch.zeros_like(parameter)
        with optimizer.skip_synchronize() if isinstance(optimizer, _Distributed) else contextlib.nullcontext():
            optimizer.step()
    finally:
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _read_names(optimizer: Optimizer, named: Iterable[tuple[str, torch.Tensor]] | None) -> dict[torch.Tensor, str]:
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must hold (name, parameter) tuples, as model.named_parameters() does")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters must use each name once, but repeats {', '.join(repeated)}")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := sum(parameter not in names for parameter in _parameters(optimizer)):
        raise ValueError(f"named_parameters lacks {unnamed} of the optimizer's parameters")
    return names


def _read_groups(groups: Groups, optimizer: Optimizer) -> Sequence[Sequence[torch.Tensor]]:
    if isinstance(groups, int) and groups > 0:
        trainable = [parameter for parameter in _parameters(optimizer) if parameter.requires_grad]
        return [trainable[len(trainable) * i // groups : len(trainable) * (i + 1) // groups] for i in range(groups)]
    if not groups:
        return []
    if not isinstance(groups, list) or not all(isinstance(each, list | tuple) for each in groups):
        raise ValueError("groups must be a number from 0 up, or a list of lists of parameters")
    members = [parameter for each in groups for parameter in each]
    if not all(isinstance(each, torch.Tensor) for each in members) or len({*members}) < len(members):
        raise ValueError("the lists in groups must hold parameters, and each of them only once")
    return groups
