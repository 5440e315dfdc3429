"""What the processes of an elastic job and its leader, the supervisor that holds the store, tell each other.

An elastic run is a sequence of ordinary jobs, called worlds, each with a store of its own. A *member* is a process: it
keeps its number, while its rank changes with the world. A *node* is a supervisor, numbered as its first member.
"""

import json
import os
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from .store import Store, enqueue, peek, take_all

MODE, STARTED = "elastic/mode", "elastic/started"
"""Keys: "on" if the members may change, and whether the program has reached its elastic function."""

FIRST_SIZE = "elastic/first size"
"""Newcomers are numbered from here."""

DROPPED = "elastic/dropped"
"""The latest members that the job has gone on without. Their supervisors end them."""

WANTED = "wanted"
"""In a world's store: newcomers are waiting."""

MEMBER = "_RANKGROUP_MEMBER"

_INBOX = "elastic/inbox"


class Member(NamedTuple):
    """What a supervisor tells each of its processes, as JSON in the variable `MEMBER`."""

    supervisor: int  # its pid
    host: str  # of the job's store
    port: int
    number: int
    local_rank: int
    expected: tuple[int, int] | None = None  # a newcomer's rank and size, for the code that runs before it is let in

    @staticmethod
    def own() -> "Member | None":
        """A child of a member has only inherited the variable."""
        member = Member(*json.loads(text)) if (text := os.environ.get(MEMBER)) else None
        return member if member and member.supervisor == os.getppid() else None


class Arrival(msgspec.Struct, tag=True):
    """A member is outside any world, and waits for an `Order`."""

    member: int
    call: int  # how many elastic functions it has called
    # A lost rank may cause an error. A newcomer may cause that or a fault. Nothing explains what is fatal.
    reason: Literal["start", "done", "regroup", "error", "fault", "fatal"]
    timeout: float
    error: str = ""
    step: int = 0
    committed: int | None = None  # the step of the commit that it holds
    has_trained: bool = False  # whether the program has made a commit in the world that it comes from


class Alarm(msgspec.Struct, tag=True):
    """A call has timed out, waiting for these ranks."""

    world: int
    missing: list[int]


class Due(msgspec.Struct, tag=True):
    """A supervisor is going to start a newcomer."""

    member: int
    node: int
    origin: str  # as in "a replacement"


class Application(msgspec.Struct, tag=True):
    """From `rankgroup run --join`: first without a proof, which draws a challenge."""

    nonce: str
    host: str
    count: int
    proof: str = ""


Message: TypeAlias = Arrival | Alarm | Due | Application


class Order(msgspec.Struct):
    kind: Literal["world", "finished", "failed", "left out"]
    text: str = ""
    world: int = 0
    port: int = 0  # of the world's store
    rank: int = 0
    size: int = 0
    changes: list[str] = []  # the latest ones


def send(store: Store, message: Message) -> None:
    enqueue(store, _INBOX, msgspec.json.encode(message).decode())


def receive(store: Store) -> list[Message]:
    return [msgspec.json.decode(line, type=Message) for line in take_all(store, _INBOX)]


def give_order(store: Store, member: int, order: Order) -> None:
    store.set(f"elastic/order/{member}", msgspec.json.encode(order).decode())


def take_order(store: Store, member: int) -> Order | None:
    if (text := peek(store, f"elastic/order/{member}")) is None:
        return None
    store.delete_key(f"elastic/order/{member}")
    return msgspec.json.decode(text, type=Order)


def new_members(store: Store, count: int) -> range:
    """Numbers that no process of the job has had."""
    (first_size,) = store.multi_get([FIRST_SIZE])  # it waits for the leader
    end = int(first_size) + store.add("elastic/newcomers", count)
    return range(end - count, end)


def committed_key(member: int) -> str:
    """It is set once the member has made a commit."""
    return f"elastic/committed/{member}"


def left_key(member: int) -> str:
    """It is set if the member exits in the middle of the function."""
    return f"elastic/left/{member}"


def over_key(rank: int) -> str:
    """In a world's store: it is set when the world ends."""
    return f"over/{rank}"
