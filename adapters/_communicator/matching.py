"""Matching a pair's sends with its receives by tag.

The backends' own tags would need a blocked thread for each pending call, because Gloo's transfers cannot be polled.
So the receiver sends a request that names the program's tag. The sender answers with a first message, which names that
tag too, and then with whatever data did not fit in it.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Set

from .._locks import Doorbell
from .._transport.link import TAG, Link
from .._waiting import Wait


class Matcher(ABC):
    """Matches one pair's sends and receives. At most one thread sends and one thread receives at any time."""

    @abstractmethod
    def post_send(self, tag: int) -> None:
        """A send with this tag has begun. It does not block."""

    @abstractmethod
    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        """One of `tags` that may be sent now, after blocking for that long at most."""

    @abstractmethod
    def send_first(self, message: bytearray, wait: Wait) -> None: ...

    @abstractmethod
    def post_receive(self, tag: int) -> None:
        """A recv with this tag has begun. It does not block."""

    @abstractmethod
    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        """One of `tags` whose first message has arrived, after blocking for that long at most."""

    @abstractmethod
    def take_first(self, tag: int) -> memoryview:
        """The message that `poll_receives` has just reported. It is valid until the next call for receiving."""


class PeerMatcher(Matcher):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.requested: set[int] = set()  # the tags that the peer has asked for, and has not got
        self._first: memoryview | None = None

    def post_send(self, tag: int) -> None:
        self.link.mark(tag, is_sending=True)

    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        while not (matched := tags & self.requested):
            if (requested := self.link.poll_request(seconds)) is None:
                return None
            self.requested.add(requested)
            seconds = 0
        tag = min(matched)
        self.requested.remove(tag)
        self.link.mark(tag, is_sending=False)
        return tag

    def send_first(self, message: bytearray, wait: Wait) -> None:
        self.link.send_first(message, wait)

    def post_receive(self, tag: int) -> None:
        self.link.send_request(tag)

    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        self._first = self.link.poll_first(seconds)
        if self._first is None:
            return None
        (tag,) = TAG.unpack_from(self._first)
        return tag if tag in tags else None  # None: its recv has given up, because the peer failed

    def take_first(self, tag: int) -> memoryview:
        first, self._first = self._first, None
        assert first is not None
        return first


class SelfMatcher(Matcher):
    """For sends to oneself. Waiting for the recv would hang, so the whole value is buffered in the first message."""

    def __init__(self) -> None:
        self._sent: deque[bytearray] = deque()
        self._doorbell = Doorbell()
        self._arrived: dict[int, deque[bytearray]] = {}

    def post_send(self, tag: int) -> None:
        pass

    def poll_sends(self, tags: Set[int], seconds: float) -> int | None:
        return next(iter(tags))

    def send_first(self, message: bytearray, wait: Wait) -> None:
        self._sent.append(message)
        self._doorbell.ring()

    def post_receive(self, tag: int) -> None:
        pass

    def poll_receives(self, tags: Set[int], seconds: float) -> int | None:
        while not (matched := tags & self._arrived.keys()):
            while not self._sent:
                if not self._doorbell.wait(seconds):
                    return None
            message = self._sent.popleft()
            self._arrived.setdefault(TAG.unpack_from(message)[0], deque()).append(message)
        return min(matched)

    def take_first(self, tag: int) -> memoryview:
        message = self._arrived[tag].popleft()
        if not self._arrived[tag]:
            del self._arrived[tag]
        return memoryview(message)
