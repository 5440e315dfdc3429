"""The options of `rankgroup run` that take effect inside the ranks."""

from typing import Any, NamedTuple


class RankOptions(NamedTuple):
    strict: bool = False
    observe: bool = False
    timeout: float | None = None
    report: bool = False
    check_replicas: int | None = None

    def words(self) -> list[str]:
        """As on a command line."""
        given = {f"--{name.replace('_', '-')}": value for name, value in self._asdict().items() if value}
        return [option if value is True else f"{option}={value}" for option, value in given.items()]

    def overrides(self) -> dict[str, Any]:
        """Of the script's own `Settings`."""
        overrides: dict[str, Any] = {"checks": "strict"} if self.strict else {}
        overrides |= {"observes": True} if self.observe else {}
        return overrides | ({"timeout": self.timeout, "is_timeout_given": True} if self.timeout else {})
