"""Phrases that error messages share."""

from __future__ import annotations

from collections.abc import Iterable

from .classes import Error


def name_the_call(refusal: Exception, call: str) -> None:
    """Prefix the error's message with the call's name. Other classes may not build it from `args`, so skip them."""
    if type(refusal) in (TypeError, ValueError, OverflowError) or isinstance(refusal, Error):
        refusal.args = (f"{call}: {refusal}",)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 3`."""
    listed = list(ranks)
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {show_group(listed)[1:-1]}"


def show_group(ranks: Iterable[int]) -> str:
    """A rank list for a message. The middle of a long one is left out."""
    words = [str(rank) for rank in ranks]
    if len(words) > 16:
        words[8:-4] = [f"... {len(words) - 12} more ..."]
    return f"[{', '.join(words)}]"


def summarize(error: BaseException) -> str:
    """An exception in one bounded line, for telling other ranks."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {' '.join(text.split())[:1000]}".removesuffix(": ")
