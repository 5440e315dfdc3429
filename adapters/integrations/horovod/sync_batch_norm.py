"""`SyncBatchNorm`."""

import torch

from ...torch.private import BatchNormBase
from .collectives import allreduce
from .lifecycle import size
from .reduction import Sum


class SyncBatchNorm(BatchNormBase):
    """Batch normalization with the statistics of all ranks' batches, which may differ in size or be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm takes an input of 2 or more dimensions, got {input.ndim}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if (self.track_running_stats and not self.training) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(x)
        if self.track_running_stats:
            self._update_running(mean.detach(), (variance * count / (count - 1).clamp(min=1)).detach())
        per_channel = (-1, *[1] * (x.ndim - 2))
        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        output = (x - mean.to(x.dtype).view(per_channel)) * scale.to(x.dtype).view(per_channel)
        return (output + self.bias.view(per_channel) if self.affine else output).to(input.dtype)

    def _update_running(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)


def _statistics(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each channel's count, mean and variance over all ranks. In float64, since it subtracts two close squares."""
    others, own_count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    # An empty batch has no mean, but must stay in the graph, since backward communicates.
    variance, mean = torch.var_mean(x, others, correction=0) if own_count else [x.sum(others)] * 2
    moments = torch.stack([torch.ones_like(mean).double(), mean.double(), variance.double() + mean.double().square()])
    count, total, squares = allreduce(moments * own_count, name="sync_batch_norm", op=Sum)
    return count, total / count, (squares / count - (total / count).square()).clamp(min=0)
