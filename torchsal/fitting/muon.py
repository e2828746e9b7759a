"""Muon (Jordan et al., 2024), which fits the head's matrices in far fewer steps than Adam."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
# The Newton-Schulz polynomial that drives every singular value towards 1.
_COEFFICIENTS = 3.4445, -4.775, 2.0315


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal. torch's own works in bfloat16, which is slow on CPUs that lack it."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every matrix that has a gradient."""
        for group in self.param_groups:
            for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                update = _orthogonal(matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1))
                scale = max(update.shape[0] / update.shape[1], 1) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    update.reshape_as(matrix), alpha=group["lr"] * scale
                )


def _orthogonal(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
