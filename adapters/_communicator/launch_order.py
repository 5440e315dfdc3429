"""Finding two ranks that have launched calls of different groups in opposite orders, which can deadlock NCCL.

The CPU does not wait for a launch, so in such a deadlock every member has made every call, and the counts show nothing.
"""

import json
from collections import deque
from collections.abc import Iterable
from itertools import pairwise

from .._membership.store import Store, peek
from .call import Call

_CALLS_KEPT = 2048  # more than a GPU queues before it blocks the CPU


class LaunchOrder:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque(maxlen=_CALLS_KEPT)
        self._posted: Call | None = None  # the latest call at that time

    def compare(self, store: Store, rank: int, peers: Iterable[int]) -> tuple[Call, str] | None:
        """Post this rank's order, and read the peers'. Returns the call that may be stuck, and why."""
        calls = [*self.calls.copy()]
        if calls[-1] is not self._posted:
            store.set(f"launches/{rank}", json.dumps([(call.sequence, call.number, str(call.site)) for call in calls]))
            self._posted = calls[-1]
        for peer in peers:
            posted = json.loads(peek(store, f"launches/{peer}") or "[]")
            theirs = {(sequence, number): (place, site) for place, (sequence, number, site) in enumerate(posted)}
            shared = [(call, *theirs[key]) for call in calls if (key := (call.sequence, call.number)) in theirs]
            for (first, later, first_site), (second, earlier, second_site) in pairwise(shared):
                if earlier < later:
                    return first, (
                        f"rank {peer} has launched two calls in the opposite order, which can deadlock NCCL:\n"
                        f"  rank {rank}: {first.title}, at {first.site}; then {second.title}, at {second.site}\n"
                        f"  rank {peer}: {second.title}, at {second_site}; then {first.title}, at {first_site}\n"
                        "Have all ranks make their calls in the same order, on different groups too."
                    )
        return None
