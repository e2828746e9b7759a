"""Manifold ranking: spread seeds over a graph by solving (D - αW) f = y."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import numbers
from torchsal.ops.precision import full_precision

_TOLERANCE = 1e-5
"""`propagate` stops where the terms of its series have fallen to this, far below one level of a saved map."""


class Ranker:
    """One Cholesky factorisation of D - αW, which then ranks from any number of seeds. Differentiable.

    It works in float64, which neither autocast nor TF32 lowers.

    Args:
        weights: (B, N, N) symmetric and non-negative. A node with no edge is allowed.
        alpha: How far scores spread, in (0, 1).
        self_influence: Whether a seed raises its own score. The paper's ranking zeroes the inverse's diagonal.
    """

    def __init__(self, weights: Tensor, alpha: float = 0.99, self_influence: bool = True) -> None:
        weights = weights.double()
        degrees = weights.sum(-1, keepdim=True)
        self.alpha = alpha
        self.degrees = F.threshold(degrees, 0, 1)
        system = weights * -alpha
        system.diagonal(dim1=1, dim2=2).add_(self.degrees[..., 0])
        self.factor = torch.linalg.cholesky_ex(system).L
        self.own_share = None
        if not self_influence:
            identity = torch.eye(weights.shape[-1], dtype=weights.dtype, device=weights.device)
            inverse_factor = torch.linalg.solve_triangular(self.factor, identity, upper=False)
            self.own_share = inverse_factor.square().sum(1)[..., None]

    def rank(self, seeds: Tensor) -> Tensor:
        """Solve for (B, N, K) seeds, one ranking to a column (Eq. 4)."""
        seeds = seeds.double()
        half = torch.linalg.solve_triangular(self.factor, seeds, upper=False)
        scores = torch.linalg.solve_triangular(self.factor.mT, half, upper=True)
        return scores if self.own_share is None else scores - self.own_share * seeds

    def average(self, seeds: Tensor) -> Tensor:
        """Rank as (1 - α)(D - αW)⁻¹ D y, which makes each score a weighted mean of the seeds."""
        return self.rank(self.degrees * seeds) * (1 - self.alpha)


def rank(weights: Tensor, seeds: Tensor, alpha: float = 0.99, self_influence: bool = True) -> Tensor:
    """Rank nodes by their relevance to the seeds: f = (D - αW)⁻¹ y (Eq. 4). Differentiable in weights and seeds.

    Args:
        weights: (B, N, N), from `affinity`.
        seeds: (B, N, K), one ranking to a column.
        alpha: As for `Ranker`, which serves several rankings from one factorisation.
        self_influence: As for `Ranker`.

    Returns:
        (B, N, K) float64 scores.

    Example:
        >>> rank(torch.tensor([[[0.0, 1.0], [1.0, 0.0]]]), torch.tensor([[[3.0], [0.0]]]), alpha=0.5).float().flatten()
        tensor([4., 2.])
    """
    return Ranker(weights, alpha, self_influence).rank(seeds)


@full_precision
def propagate(transitions: Tensor, seeds: Tensor, alpha: float) -> Tensor:
    """Do as `Ranker.average` in float32, by matrix products alone: 24 of them at α = 0.9.

    The eigenvalues of P = D⁻¹W lie in [-1, 1], where (1 - αx)⁻¹ is a multiple of 1 + 2 Σ rᵏ Tₖ(x). Chebyshev's
    polynomials Tₖ follow from Tₖ₊₁ = 2x Tₖ - Tₖ₋₁.

    Args:
        transitions: (B, N, N), the rows of P.
        seeds: (B or 1, N, K), non-negative.
        alpha: As for `Ranker`.
    """
    root = math.sqrt(1 - alpha**2)
    ratio = (1 - root) / alpha
    terms = [seeds.expand(transitions.shape[0], -1, -1), transitions @ seeds]
    while ratio ** len(terms) > _TOLERANCE:
        terms.append(torch.baddbmm(terms[-2], transitions, terms[-1], beta=-1, alpha=2))
    weights = tuple((1 - alpha) / root * ratio**order * (2 if order else 1) for order in range(len(terms)))
    return (torch.stack(terms) * numbers(transitions, weights, 3)).sum(0).clamp(min=0)


@full_precision
def rescale(values: Tensor, present: Tensor | None = None) -> Tensor:
    """Map each image's lowest value to 0 and its highest to 1, column by column. Equal values give zeros.

    Args:
        values: (B, N, K).
        present: (B, N) bool. Other nodes have no effect, and get zeros.

    Example:
        >>> rescale(torch.tensor([[[2.0], [3.0], [6.0]]])).flatten()
        tensor([0.0000, 0.2500, 1.0000])
    """
    if present is None:
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    else:
        low = values.where(present[..., None], math.inf).amin(1, keepdim=True)
        high = values.where(present[..., None], -math.inf).amax(1, keepdim=True)
    # A range this small beside the values is rounding noise.
    span = high - low
    scaled = (values - low) / span.masked_fill(span <= 1e-5 * high.abs(), math.inf)
    return scaled if present is None else scaled * present[..., None]


def share_of_best(values: Tensor) -> Tensor:
    """Divide non-negative (B, N, K) values by each image's highest, column by column. Zeros stay zeros."""
    return values / values.amax(1, keepdim=True).clamp(min=1e-30)


@full_precision
def border_prior(ranks: Tensor, present: Tensor | None = None) -> Tensor:
    """Score each node by how unlike all four image borders it ranks (Eq. 5).

    Args:
        ranks: (B, N, 4) ranking scores from the top, bottom, left and right borders.
        present: As for `rescale`.

    Returns:
        (B, N, 1) scores in [0, 1].
    """
    pairs = torch.mul(*(1 - rescale(ranks, present)).chunk(2, dim=-1))
    return rescale(torch.mul(*pairs.chunk(2, dim=-1)), present)
