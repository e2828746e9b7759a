"""Link the patches of a clip's frames, and rank over those links."""

from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOURS = 5
"""Each patch is linked to this many in every frame that it is compared with."""


class Links(NamedTuple):
    """Each patch's most alike ones. Both are (..., N, K)."""

    likeness: Tensor
    patches: Tensor

    @classmethod
    def of(cls, likeness: Tensor) -> Links:
        """Keep the best of each row of (..., N, M) cosines."""
        return cls(*likeness.topk(NEIGHBOURS, sorted=False))


def rank_over_links(
    values: Tensor, fixed: Tensor, weights: Tensor, patches: Tensor, alpha: float, rounds: int
) -> Tensor:
    """Iterate f = (1 - α) y + α W f.

    Args:
        values: (T, N), the y of some frames.
        fixed: (F, N), scores that the links may also lead to.
        weights: (T, N, K), which sum to 1 for each patch.
        patches: (T, N, K), as indices into all the fixed scores, followed by those of the frames.
        alpha: As for `Ranker`.
        rounds: How often to iterate.

    Example:
        >>> one = torch.ones(1, 1, 1)
        >>> rank_over_links(torch.zeros(1, 1), torch.ones(1, 1), one, 0 * one.long(), 0.75, 3)
        tensor([[0.7500]])
    """
    scores = values
    for _ in range(rounds):
        scores = values.lerp((weights * torch.cat([fixed, scores]).flatten()[patches]).sum(-1), alpha)
    return scores
