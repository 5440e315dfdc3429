"""`ProcessSet`: a set of ranks that becomes usable once it is registered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..._api import current
from ..._arguments import as_integer
from ..._communicator.ranks import read_group
from ..._errors import InvalidGroupError


class ProcessSet:
    """Some ranks, from a list or an mpi4py communicator. Pass it to `init` or `add_process_set` before using it.

    It iterates over its ranks, so rankgroup's own functions accept it as a group.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if is_mpi_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        numbers = [*map(as_integer, ranks_or_comm)] if isinstance(ranks_or_comm, Iterable) else [None]
        if None in numbers:
            raise ValueError(f"ProcessSet takes a list of ranks or an mpi4py communicator, got {ranks_or_comm!r}")
        self.ranks = sorted(number for number in numbers if number is not None)

    def size(self) -> int | None:
        """The number of ranks, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's position among the sorted ranks, or None if the set is not registered."""
        return None if self.process_set_id is None else self._position()

    def included(self) -> bool | None:
        """Whether this process is a member, or None if the ranks are not known yet."""
        return None if self.ranks is None else current.job().rank in self.ranks

    def _position(self) -> int:
        rank = current.job().rank
        if self.ranks is None or rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in the process set {self.ranks}; check included() first")
        return self.ranks.index(rank)

    def __iter__(self) -> Iterator[int]:
        ranks = self.ranks if self.mpi_comm is None else read_group(self.mpi_comm, None)
        if not ranks:
            raise InvalidGroupError("the ranks of this ProcessSet are not known; has hvd.init() been called?")
        return iter(ranks)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"


def is_mpi_communicator(candidate: object) -> bool:
    return hasattr(candidate, "Get_group")


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
