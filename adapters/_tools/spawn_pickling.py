"""cloudpickle for `spawn` and the pytest plugin. It keeps a function's file and lines, for errors and tracebacks."""

import io
import linecache
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # the ranks have the same Python
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    linecache.cache.setdefault(code.co_filename, (0, None, lines, code.co_filename))  # a notebook's cell is in no file
    return code
