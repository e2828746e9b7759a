"""A graph of superpixels, and the two-stage ranking on it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchsal.errors import require
from torchsal.methods.base import Stages
from torchsal.methods.settings import Settings
from torchsal.ops.graph import affinity, borders, edges
from torchsal.ops.hints import impose, steer
from torchsal.ops.ranking import Ranker, border_prior, rescale
from torchsal.ops.superpixels import areas, grid_side, total


@dataclass(frozen=True, kw_only=True)
class GraphSettings(Settings):
    """The options of every method that ranks superpixels."""

    n_superpixels: int = 200
    superpixels: Literal["torch", "fast-slic"] = "torch"
    alpha: float = 0.99
    delta_squared: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        most = min((self.working_size // 4) ** 2, 2500)
        require(9 <= self.n_superpixels <= most, f"n_superpixels must be from 9 to {most}, not {self.n_superpixels}")
        require(0 < self.alpha < 1, f"alpha must lie between 0 and 1, not {self.alpha}")
        require(self.delta_squared >= 0.005, f"delta_squared must be at least 0.005, not {self.delta_squared}")
        require(not self.compile or self.superpixels == "torch", "fast-slic runs on the host, so it cannot compile")

    @property
    def label_count(self) -> int:
        """How many superpixels of a user's own there is room for."""
        return max(grid_side(self.n_superpixels) ** 2, self.n_superpixels)


class SuperpixelGraph:
    """A batch's superpixels and their edges, on which any features can be ranked."""

    def __init__(self, labels: Tensor, count: int) -> None:
        self.labels, self.count = labels, count
        pixels = areas(labels, count)
        self.present, self.divisors = pixels > 0, pixels[..., None].clamp(min=1)
        self.on_border = borders(labels, count)
        self.linked = edges(labels, self.on_border)

    def pool(self, features: Tensor) -> Tensor:
        """Average (B, C, h, w) features over each superpixel."""
        return total(features, self.labels, self.count) / self.divisors

    def rank_twice(self, spaces: list[Tensor], settings: GraphSettings, hints: Tensor | None) -> Stages:
        """Rank from the four borders, then from the nodes least like them (Eq. 5 and 6).

        Args:
            spaces: (B, N, C) features. Several spaces share their seeds, and their second rankings are multiplied.
            settings: Gives α and δ².
            hints: (B, 2, H, W), for the object and for the background.
        """
        affinities = (affinity(features, self.linked, settings.delta_squared) for features in spaces)
        rankers = [Ranker(matrix, settings.alpha, self_influence=False) for matrix in affinities]
        from_borders = [ranker.rank(self.on_border) for ranker in rankers]
        product = torch.stack([border_prior(ranks, self.present) for ranks in from_borders]).mean(0)
        marks = None if hints is None else self.pool(hints)
        start = product if marks is None else steer(rankers[0], product, marks)
        mean = start.sum(1, keepdim=True) / self.present.sum(1)[:, None, None]
        seeds = (start >= mean) & self.present[..., None]
        nodes, *others = (rescale(ranker.rank(seeds), self.present) for ranker in rankers)
        for other in others:
            nodes = rescale(nodes * other, self.present)
        if marks is not None:
            # One outlier can rank far above the chosen object, so a typical seed sets the scale.
            typical = (nodes * seeds).sum(1, keepdim=True) / seeds.sum(1, keepdim=True)
            raised = (nodes / typical.clamp(min=0.1)).clamp(max=1)
            nodes = impose(torch.where(marks.amax((1, 2), keepdim=True) > 0, raised, nodes), marks)
        return {"border ranks": from_borders[0], "product": product, "seeds": seeds, "nodes": nodes}
