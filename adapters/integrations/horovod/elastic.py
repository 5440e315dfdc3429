"""`hvd.elastic`, of which every name refuses to be used."""

from typing import Any

from .errors import unsupported


class _Refused:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise unsupported(f"elastic.{type(self).__name__}", "Restart the job from a checkpoint instead.")


run, State, ObjectState, TorchState, ElasticSampler = (
    type(name, (_Refused,), {}) for name in ("run", "State", "ObjectState", "TorchState", "ElasticSampler")
)
