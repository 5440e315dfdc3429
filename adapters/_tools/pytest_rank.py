"""What a test can ask of the plugin from inside a rank. None of it goes through rankgroup."""

from __future__ import annotations

from typing import Any

connection: Any = None
number = 0
size = 1


def sync(mine: Any = None) -> Any:
    """Wait until every rank has called this, and return what each passed."""
    connection.send(("sync", mine))
    return connection.recv()
