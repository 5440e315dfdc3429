"""The program of the ranks of `spawn`. Its argument is the folder."""

import contextlib
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from .._api import lifecycle
from .run_coverage import STAND_IN
from .spawn import Failure


def _write(file: Path, value: object) -> None:
    """In two steps, since this process may be killed halfway."""
    file.write_bytes(cloudpickle.dumps(value))
    file.rename(file.with_suffix(".done"))


def main(folder: Path, rank: int) -> None:
    sys.excepthook = lambda *_: None  # the caller shows the traceback
    try:
        lifecycle.init()
        sys.path[:] = [STAND_IN, *pickle.loads((folder / "path").read_bytes())]
        function, args, kwargs = pickle.loads((folder / "call").read_bytes())
        _write(folder / f"result{rank}", function(*args, **kwargs))
    except Exception as error:
        now, pickled = time.monotonic(), b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        _write(folder / f"failure{rank}", Failure(now, rank, traceback.format_exc().rstrip(), pickled))
        raise  # only now are the peers told


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
