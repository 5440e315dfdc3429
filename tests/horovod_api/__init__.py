import contextlib

import rankgroup.integrations.horovod as hvd

from ..internals import sync


@contextlib.contextmanager
def initialized(process_sets="dynamic"):
    hvd.init(process_sets=process_sets)
    try:
        yield
        sync()
    finally:
        hvd.shutdown()
