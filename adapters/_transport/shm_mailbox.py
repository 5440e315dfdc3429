"""Handing a file descriptor to another process of the same user on this host.

An abstract Unix socket needs neither /proc nor a shared folder, and reaches across PID and IPC namespaces. Any user may
connect to one, so both ends ask the kernel who the other is. Nothing here blocks.
"""

import os
import secrets
import socket

from .. import _process


class Mailbox:
    def __init__(self) -> None:
        self.address = secrets.token_hex(8)
        self._listener = _new_socket()
        _process.close_in_children(self)
        try:
            self._listener.bind(_name_of(self.address))
            self._listener.listen()
        except BaseException:
            self.close()
            raise

    def take(self) -> int:
        """The descriptor that has been delivered. The caller must close it."""
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                raise ConnectionError("the memory has not arrived") from None
            with connection:
                if _process.peer_of(connection).is_same_user:
                    connection.setblocking(False)
                    for descriptor in socket.recv_fds(connection, 1, 1)[1]:
                        os.set_inheritable(descriptor, False)
                        return descriptor

    def close(self) -> None:
        self._listener.close()


def deliver(descriptor: int, address: str) -> None:
    with _new_socket() as connection:
        connection.connect(_name_of(address))
        if not _process.peer_of(connection).is_same_user:
            raise PermissionError("another rank on this host runs as another user")
        socket.send_fds(connection, [b"."], [descriptor])


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _name_of(address: str) -> str:
    return f"\0rankgroup-{address}"
