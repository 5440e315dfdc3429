"""`check_replicas`."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from .._collectives import tensors
from .._communicator.ranks import ResolvedGroup
from .._errors import MismatchError, name_ranks, show_group
from .._values.encoding import encode
from .._values.move import GatherValues
from .._values.nest import Nest
from .._waiting import Timeout
from ..torch.dtensor import is_dtensor, local_tensor
from .dispatch import CallBuilder
from .group import GroupLike

Checksums: TypeAlias = dict[str, int]
"""By path."""

_NAME = "check_replicas"
_PATHS_NAMED = 5
_ROW = 1021  # of 8-byte words. It is odd, or flipping every sign of some doubles would leave each sum as it is
_SMALL = 32 * 1024  # bytes, up to which a plain CRC is faster than sums


def check_replicas(value: Any, group: GroupLike = None, *, timeout: Timeout | None = None) -> None:
    """Raise `MismatchError` on every member unless all hold the same bits. Only checksums are sent.

    The error names the first leaves that differ, and the ranks in the minority. A DTensor stands for its local piece.

        check_replicas(model.state_dict())
    """
    check(value, group, timeout)


def check(value: Any, group: GroupLike | ResolvedGroup, timeout: Timeout | None = None, when: str = "") -> None:
    def gather(own: Callable[[], Any]) -> dict[int, Any]:
        with CallBuilder(_NAME, group, timeout, async_op=False) as call:
            if not call.is_member:
                return {}
            gathered = call.run(GatherValues(own(), None, None, allow_pickle=False))
            return dict(zip(call.group.ranks, gathered, strict=True))

    def summarize() -> int:  # within the call, so that the peers are told if the value is refused
        checksums.update(checksums_of(value))
        return combined(checksums)

    checksums: Checksums = {}
    if len({*gather(summarize).values()}) > 1:
        raise disagreement(gather(lambda: checksums), when)


def checksums_of(value: Any) -> Checksums:
    nest = Nest(value)
    parts = nest.map(_condense)  # all are launched before the first is fetched from a GPU
    return dict(zip(nest.places(), (_checksum(*each) for each in parts), strict=True))


def combined(checksums: Checksums) -> int:
    return zlib.crc32(ascii(sorted(checksums.items())).encode())


def disagreement(by_rank: Mapping[int, Checksums], when: str) -> MismatchError:
    paths = dict.fromkeys(path for checksums in by_rank.values() for path in checksums)
    lines = [f"\n  {path}: {text}" for path in paths if (text := _describe(path, by_rank))]
    more = f"\n  and {len(lines) - _PATHS_NAMED} more" if len(lines) > _PATHS_NAMED else ""
    return MismatchError(
        f"{_NAME} on {show_group(by_rank)}{when}: the replicas differ in {len(lines)} of {len(paths)} leaves."
        f"{''.join(lines[:_PATHS_NAMED])}{more}"
    )


def _describe(path: str, by_rank: Mapping[int, Checksums]) -> str:
    alike: dict[int | None, list[int]] = {}
    for rank in sorted(by_rank):
        alike.setdefault(by_rank[rank].get(path), []).append(rank)
    if None in alike:
        return f"it is missing on {name_ranks(alike[None])}"
    most, *others = sorted(alike.values(), key=len, reverse=True)
    if not others:
        return ""
    odd = sorted(rank for ranks in others for rank in ranks)
    if len(most) > len(others[0]):
        return f"{name_ranks(odd)} {'differs' if len(odd) == 1 else 'differ'} from the other {len(most)}"
    return f"no value has a majority among {name_ranks(sorted(by_rank))}"


def _condense(leaf: Any) -> tuple[bytes, list[torch.Tensor]]:
    """A description, and bytes that change if a bit of the leaf does. They stay on its device."""
    if not isinstance(leaf, torch.Tensor):
        if isinstance(leaf, set | frozenset):  # its order differs between processes
            leaf = sorted(map(repr, leaf))
        encoded = encode(float(leaf).hex() if type(leaf) is float else leaf, allow_pickle=True)
        return bytes(encoded.header), [part for each in encoded.tensors for part in _sums(each)]
    plain = tensors.plain(local_tensor(leaf, is_tracked=False) if is_dtensor(leaf) else leaf)
    return f"{plain.dtype}{plain.shape}".encode(), _sums(plain)


def _sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Of its words as a matrix, by rows and by columns. Any two flipped bits differ in one of those, so none cancel."""
    if tensor.numel() == 0:
        return []
    data = tensors.dense(tensor).as_strided([tensor.numel()], [1]).view(torch.uint8)
    if len(data) <= _SMALL:
        return [data]
    data = data.clone() if data.data_ptr() % 8 else data
    end = len(data) - len(data) % (8 * _ROW)
    words = data[:end].view(torch.int64).view(-1, _ROW)
    return [words.sum(1), words.sum(0), data[end:]]


def _checksum(description: bytes, parts: list[torch.Tensor]) -> int:
    checksum = zlib.crc32(description)
    for part in parts:
        checksum = zlib.crc32(np.asarray(part.cpu()).data, checksum)
    return checksum
