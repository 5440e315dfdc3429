"""torchrun for the doctor and the pytest plugin, with its store on loopback. It takes torchrun's arguments.

On its own, torchrun listens on every interface, and its c10d rendezvous unpickles what anyone writes there.
"""

import runpy
import sys

from .. import _network
from ..torch import store

if __name__ == "__main__":
    server = store.serve(_network.listen(_network.LOOPBACK))  # the static rendezvous finds it, and opens no other
    sys.argv[1:1] = ["--master-addr", _network.LOOPBACK, "--master-port", str(server.port)]
    runpy.run_module("torch.distributed.run", run_name="__main__")
