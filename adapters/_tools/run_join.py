"""`rankgroup run --join`: both sides show that they have the same secret, without sending it.

The applicant shows it first, so that a stranger gets nothing to guess the secret from.
"""

import hmac
import os
import secrets
import socket
from collections import OrderedDict
from urllib.parse import urlsplit

import msgspec

from .._membership import elastic_protocol as protocol
from .._membership.elastic_protocol import Application, Due
from .._membership.store import Store, peek
from .._waiting import polled
from .run_notes import say
from .run_size import UsageError

SECRET = "RANKGROUP_SECRET"

_SECONDS_TO_ANSWER = 10.0
_MOST_APPLICANTS = 64


class _Reply(msgspec.Struct):
    refusal: str = ""
    challenge: str = ""
    proof: str = ""
    first_member: int = 0
    size: int = 0  # of the job, without the applicant's ranks


def secret() -> bytes:
    return os.fsencode(os.environ.get(SECRET, "").strip())


def read_address(text: str) -> tuple[str, int]:
    try:
        url = urlsplit("//" + "".join(text.split()).rpartition("://")[2])
        if url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise UsageError(f"--join must be HOST:PORT, as the job has printed it, got {text!r}")


class Admissions:
    """The leader's side."""

    def __init__(self) -> None:
        self._challenges: OrderedDict[str, str] = OrderedDict()  # by the applicant's nonce

    def answer(self, store: Store, application: Application, size: int) -> None:
        reply = self._reply(store, application, size)
        if reply.refusal:
            say(f"a request to join from {application.host!r} is refused, since {reply.refusal}")
        store.set(_reply_key(application), msgspec.json.encode(reply).decode())

    def _reply(self, store: Store, application: Application, size: int) -> _Reply:
        if not secret():
            return _Reply(refusal=f"the job was started without {SECRET}")
        if not application.proof:
            challenge = self._challenges[application.nonce] = secrets.token_hex(16)
            while len(self._challenges) > _MOST_APPLICANTS:
                self._challenges.popitem(last=False)
            return _Reply(challenge=challenge)
        challenge = self._challenges.pop(application.nonce, "")
        expected = _proof("applicant", application, challenge)
        if not (challenge and hmac.compare_digest(application.proof.encode(), expected.encode())):
            return _Reply(refusal=f"its {SECRET} differs from the job's")
        members = protocol.new_members(store, application.count)
        for member in members:
            protocol.send(store, Due(member, members[0], f"a rank on {application.host}"))
        return _Reply(proof=_proof("job", application, challenge), first_member=members[0], size=size)


def apply(store: Store, count: int) -> tuple[range, int]:
    """Returns the new members' numbers, and the job's size without them. Raises `UsageError` if it is refused."""
    application = Application(secrets.token_hex(16), socket.gethostname(), count)
    challenge = _ask(store, application).challenge
    application.proof = _proof("applicant", application, challenge)
    reply = _ask(store, application)
    if not hmac.compare_digest(reply.proof.encode(), _proof("job", application, challenge).encode()):
        raise UsageError(f"the job at --join has not shown that it has the same {SECRET}")
    return range(reply.first_member, reply.first_member + count), reply.size


def _ask(store: Store, application: Application) -> _Reply:
    key = _reply_key(application)
    protocol.send(store, application)
    if not polled(lambda: store.check([key]), longest_sleep=0.05)(_SECONDS_TO_ANSWER):
        raise UsageError("the store at --join is not that of a job under `rankgroup run`, or that job does not answer")
    reply = msgspec.json.decode(peek(store, key) or "", type=_Reply)
    store.delete_key(key)
    if reply.refusal:
        raise UsageError(f"the job has refused to take these ranks, since {reply.refusal}")
    return reply


def _reply_key(application: Application) -> str:
    return f"elastic/reply/{application.nonce}"


def _proof(side: str, application: Application, challenge: str) -> str:
    signed = repr((side, challenge, application.nonce, application.host, application.count))
    return hmac.digest(secret(), signed.encode(), "sha256").hex()
