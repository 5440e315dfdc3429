"""Starting ranks on this host with torch's own launcher."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from .._environment import exit_status

_ON_LOOPBACK = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


_torchrun: Any = run


def launch(size: int, command: Sequence[str]) -> int:
    """Returns the exit status of the first rank that failed, as a shell would give it."""
    try:
        _torchrun.run(
            _torchrun.parse_args([*_ON_LOOPBACK, "--nproc-per-node", str(size), "--no-python", "--", *command])
        )
    except ChildFailedError as error:
        return exit_status.as_in_a_shell(error.get_first_failure()[1].exitcode)
    except SignalException as error:
        return 128 + error.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
