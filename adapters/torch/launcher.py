"""torchrun for the doctor and the pytest plugin, with its store on loopback. It takes torchrun's arguments.

On its own, torchrun listens on every interface, and its c10d rendezvous unpickles what anyone writes there.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.distributed import run

from .._environment import network
from . import store

if __name__ == "__main__":
    server = store.serve(network.listen(network.LOOPBACK))  # the static rendezvous finds it, and opens no other
    torchrun: Any = run
    torchrun.main(["--master-addr", network.LOOPBACK, "--master-port", str(server.port), *sys.argv[1:]])
