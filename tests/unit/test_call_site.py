"""Finding where the main thread is."""

import gc
import subprocess
import sys
import threading
import weakref

from rankgroup._call_site import main_thread_site

# The collector runs at each allocation in turn, and finds an object whose finalizer needs the lock on all threads.
PROGRAM = """
import gc, threading
from rankgroup._call_site import main_thread_site

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        threading.Thread(target=int).start()

gc.freeze()
for allocations in range(1, 30):
    gc.collect()
    gc.set_threshold(allocations)
    Garbage()
    main_thread_site()
    assert gc.isenabled()
gc.collect()
gc.disable()
main_thread_site()
assert not gc.isenabled()
"""


def test_a_garbage_collection_at_that_moment_does_not_deadlock():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=60).returncode == 0


def test_a_look_at_the_stacks_keeps_no_thread_s_locals_alive():
    class Held:
        pass

    def look_from_another_thread(held):
        thread = threading.Thread(target=main_thread_site)
        thread.start()
        thread.join()
        return weakref.ref(held)

    gc.disable()
    try:
        reference = look_from_another_thread(Held())
        assert reference() is None
    finally:
        gc.enable()
