"""Telling members how their calls differ."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from .._errors import MismatchError, name_ranks, show_group
from .call import REFUSED, Call

CallDescription = tuple[str, list[int], dict[str, str], str, dict[str, str]]
"""A member's collective, ranks, fields, call site, and leaves by their places."""

_WIDTH = 200
_PLACES_SHOWN = 3


def disagreement(ranks: Sequence[int], descriptions: Sequence[Sequence[Any]]) -> tuple[str, list[str], list[str]]:
    """The problem, what each member has passed, and further sentences."""
    names, orders, fields, sites, leaves = zip(*descriptions, strict=True)
    differing = [key for key in dict.fromkeys(key for each in fields for key in each) if _differ(fields, key)]
    if any(REFUSED in each for each in fields):
        refused = sorted(rank for rank, each in zip(ranks, fields, strict=True) if REFUSED in each)
        problem = f"what {name_ranks(refused)} passed was refused"
    elif len(set(names)) > 1:
        problem = "the members disagree on the collective"
    else:
        order = ["the order of ranks"] if any(each != orders[0] for each in orders) else []
        problem = f"the members disagree on {' and '.join(order + differing)}"

    columns = {key: shorten([each.get(key, "") for each in fields]) for key in differing if key != REFUSED}
    details = _differing_leaves(ranks, leaves) if len(set(names)) == 1 and "value" in differing else []
    if details and any(len(each["value"]) > _WIDTH for each in fields):
        columns["value"] = [f"<{len(each)} leaves>" for each in leaves]
    if differing == ["line"] and len(set(names)) == 1 and all(each == orders[0] for each in orders):
        problem = 'the members call it from different lines, so one may have skipped a call (checks="strict")'
    lines = []
    for index, (name, order, passed, site) in enumerate(zip(names, orders, fields, sites, strict=True)):
        if REFUSED in passed:
            lines.append(f"{name} raised {passed[REFUSED]}, at {site}")
        else:
            shown = {key: columns[key][index] if key in columns else shorten([text])[0] for key, text in passed.items()}
            arguments = [f"{key}={text}" for key, text in shown.items() if key != "line"] + [
                f"group={show_group(order)}"
            ]
            inner = f" ({passed['line']})" if "line" in differing and passed.get("line", site) != site else ""
            lines.append(f"{name}({', '.join(arguments)}), at {site}{inner}")
    return problem, lines, details


def mismatch(call: Call, problem: str, passed: Sequence[str], details: Sequence[str] = ()) -> MismatchError:
    """`passed` says what each member did, in group order. A member whose entry is empty is not listed."""
    explained = explain(call.group.ranks, problem, passed, details)
    return MismatchError(f"{call.title}: {explained}\nMake the calls agree. The group is still usable.")


def explain(ranks: Sequence[int], problem: str, passed: Sequence[str], details: Sequence[str]) -> str:
    listing = [f"  {name_ranks(who)}: {line}" for line, who in _alike(ranks, passed) if line]
    return "\n".join([f"{problem}.", *listing, *details])


def shorten(texts: Sequence[str]) -> list[str]:
    """Cut long texts down to the stretch where they first differ."""
    present = [text for text in texts if text]
    if max(map(len, present), default=0) <= _WIDTH:
        return list(texts)
    differences = (index for index, letters in enumerate(zip_longest(*present)) if len(set(letters)) > 1)
    start = max(next(differences, 0) - _WIDTH // 2, 0)
    end = start + _WIDTH
    return [("..." if start else "") + text[start:end] + ("..." if len(text) > end else "") for text in texts]


def _differing_leaves(ranks: Sequence[int], leaves: Sequence[Mapping[str, str]]) -> list[str]:
    """A sentence for each of the first few places at which the members' values differ."""
    if not all(leaves) or any("value" in each for each in leaves):  # a lone leaf speaks for itself
        return []
    places = [place for place in dict.fromkeys(chain.from_iterable(leaves)) if _differ(leaves, place)]
    sentences = []
    for place in places[:_PLACES_SHOWN]:
        found = _alike(ranks, [each.get(place, "missing") for each in leaves])
        sentences.append(f"{place} is {', and '.join(f'{what} on {name_ranks(who)}' for what, who in found)}.")
    more = len(places) - len(sentences)
    return [*sentences, f"They differ in {more} more of their leaves."] if more else sentences


def _alike(ranks: Sequence[int], texts: Sequence[str]) -> Iterable[tuple[str, list[int]]]:
    by_text: dict[str, list[int]] = {}
    for rank, text in sorted(zip(ranks, texts, strict=True)):
        by_text.setdefault(text, []).append(rank)
    return by_text.items()


def _differ(fields: Iterable[Mapping[str, str]], key: str) -> bool:
    return len({each.get(key) for each in fields}) > 1
