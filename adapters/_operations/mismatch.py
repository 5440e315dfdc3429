"""Telling members how their calls differ."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from .._communicator.call import Call
from .._communicator.signature import REFUSED
from .._errors.classes import MismatchError
from .._errors.wording import name_ranks, show_group

CallDescription = tuple[str, list[int], dict[str, str], str]
"""A member's collective, ranks, fields and call site."""

_WIDTH = 200


def disagreement(call: Call, descriptions: Sequence[Sequence[Any]]) -> MismatchError:
    names, orders, fields, sites = zip(*descriptions, strict=True)
    differing = [key for key in dict.fromkeys(key for each in fields for key in each) if _differ(fields, key)]
    if any(REFUSED in each for each in fields):
        refused = sorted(rank for rank, each in zip(call.group.ranks, fields, strict=True) if REFUSED in each)
        problem = f"what {name_ranks(refused)} passed was refused"
    elif len(set(names)) > 1:
        problem = "the members disagree on the collective"
    else:
        order = ["the order of ranks"] if any(each != orders[0] for each in orders) else []
        problem = f"the members disagree on {' and '.join(order + differing)}"

    columns = {key: shorten([each.get(key, "") for each in fields]) for key in differing if key != REFUSED}
    lines = []
    for index, (name, order, passed, site) in enumerate(zip(names, orders, fields, sites, strict=True)):
        if REFUSED in passed:
            lines.append(f"{name} raised {passed[REFUSED]}, at {site}")
        else:
            shown = {key: columns[key][index] if key in columns else shorten([text])[0] for key, text in passed.items()}
            arguments = [f"{key}={text}" for key, text in shown.items()] + [f"group={show_group(order)}"]
            lines.append(f"{name}({', '.join(arguments)}), at {site}")
    return mismatch(call, problem, lines)


def mismatch(call: Call, problem: str, passed: Sequence[str]) -> MismatchError:
    """`passed` says what each member did, in group order. A member whose entry is empty is not listed."""
    alike: dict[str, list[int]] = {}
    for rank, line in sorted(zip(call.group.ranks, passed, strict=True)):
        alike.setdefault(line, []).append(rank)
    listing = "".join(f"\n  {name_ranks(ranks)}: {line}" for line, ranks in alike.items() if line)
    return MismatchError(f"{call.title}: {problem}.{listing}\nMake the calls agree. The group is still usable.")


def shorten(texts: Sequence[str]) -> list[str]:
    """Cut long texts down to the stretch where they first differ."""
    present = [text for text in texts if text]
    if max(map(len, present), default=0) <= _WIDTH:
        return list(texts)
    differences = (index for index, letters in enumerate(zip_longest(*present)) if len(set(letters)) > 1)
    start = max(next(differences, 0) - _WIDTH // 2, 0)
    end = start + _WIDTH
    return [("..." if start else "") + text[start:end] + ("..." if len(text) > end else "") for text in texts]


def _differ(fields: Iterable[Mapping[str, str]], key: str) -> bool:
    return len({each.get(key) for each in fields}) > 1
