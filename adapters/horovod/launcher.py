"""Bootstrapping under `horovodrun --gloo` through its rendezvous server, without starting or importing Horovod."""

import contextlib
import os
from http import HTTPStatus
from http.client import HTTPConnection

from .._transport.backend import Bootstrap
from .._waiting import Wait, polled


def has_server() -> bool:
    return all(_server())


def request(method: str, path: str, body: bytes | None = None) -> bytes | None:
    """The answer, or None if the server has no such key."""
    host, port = _server()
    with contextlib.closing(HTTPConnection(host, int(port), timeout=30)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.read() if response.status == HTTPStatus.OK else None


class ServerBootstrap(Bootstrap):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._rounds = 0

    def all_gather(self, mine: bytes, wait: Wait) -> list[bytes]:
        self._rounds += 1
        scope = f"/rankgroup{self._rounds}"
        found: list[bytes] = []
        request("PUT", f"{scope}/{self.rank}", mine)

        def read() -> bool:
            while len(found) < self.size and (value := request("GET", f"{scope}/{len(found)}")) is not None:
                found.append(value)
            return len(found) == self.size

        wait(polled(read, longest_sleep=0.25))
        return found

    def close(self, wait: Wait) -> None:
        pass


def _server() -> tuple[str, str]:
    return os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", ""), os.environ.get("HOROVOD_GLOO_RENDEZVOUS_PORT", "")
