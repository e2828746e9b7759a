"""What the methods with a transformer and a fitted prior share."""

import os
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchsal.errors import require
from torchsal.features.vit import ViT
from torchsal.methods.base import Detector
from torchsal.methods.prior import Prior, PriorLike
from torchsal.methods.settings import Settings

_SIDES = 64, 768


@dataclass(frozen=True, kw_only=True)
class LearnedSettings(Settings):
    """The options that name a network's weights and a prior."""

    weights: str | os.PathLike[str] | None = None
    prior: PriorLike | None = None

    def check_sizes(self, patch: int, *names: str) -> None:
        """Refuse sizes of the network's input that are not whole patches."""
        for name in names:
            size, (least, most) = getattr(self, name), _SIDES
            require(least <= size <= most and size % patch == 0, f"{name} must be a multiple of {patch} from 64 to 768")


class LearnedDetector(Detector):
    """A method whose heads come from a prior that must fit its network."""

    takes = frozenset({"hints"})
    follows_edges = True

    def __init__(self, settings: Settings, network: ViT, prior: Prior, heads: nn.Module, layout: Any) -> None:
        super().__init__(settings, network)
        prior.fill(heads, network, layout)
        self.prior, self.prior_digest = heads, prior.digest

    def recipe(self) -> dict[str, Any]:
        """Add the prior."""
        return super().recipe() | {"prior": self.prior_digest}
