"""Giving every public name its public module, and keeping `torch.compile` out of it."""

from types import FunctionType
from typing import Any, TypeVar

from .._communicator.work import JointWork
from ..torch.private import keep_from_compiler

T = TypeVar("T")


def publish(package: dict[str, Any]) -> None:
    for name in package["__all__"]:
        if callable(package[name]):
            # Pickles and tracebacks name the public place, so private modules are free to move.
            package[name].__module__ = package["__name__"]
            package[name] = kept_from_compiler(package[name])
    kept_from_compiler(JointWork)


def kept_from_compiler(value: T) -> T:
    """A function, or a class with all its methods."""
    kept: T = _kept(value)
    return kept


def _kept(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return keep_from_compiler(value)
    if isinstance(value, property):
        return value.getter(keep_from_compiler(value.fget))
    for name, member in dict(vars(value)).items():
        if isinstance(member, FunctionType | property):
            setattr(value, name, _kept(member))
    return value
