"""What the methods with a transformer and a fitted prior share."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchsal.errors import require
from torchsal.features.adapters import adapter_shapes, merge_adapters
from torchsal.features.vit import ViT
from torchsal.io.stamps import digest
from torchsal.methods.base import Detector
from torchsal.methods.prior import Prior, PriorLike
from torchsal.methods.settings import Settings

_SIDES = 64, 768
"""The least and the most that a transformer is given. Time grows with the fourth power of the side."""


@dataclass(frozen=True, kw_only=True)
class LearnedSettings(Settings):
    """The options that name a network's weights and a prior."""

    weights: str | os.PathLike[str] | None = None
    prior: PriorLike | None = None

    def check_sizes(self, patch: int, *names: str) -> None:
        """Refuse sizes of the network's input that are not whole patches."""
        for name in names:
            size, (least, most) = getattr(self, name), _SIDES
            require(
                least <= size <= most and size % patch == 0,
                f"{name} must be a multiple of {patch} from {least} to {most}",
            )


class LearnedDetector(Detector):
    """A transformer and a head, both as a prior's file describes them."""

    takes = frozenset({"hints"})
    backbone: ViT
    head: Any

    def __init__(
        self, settings: Settings, backbone: ViT, head: nn.Module, prior: Prior, crop_pass: bool = False
    ) -> None:
        super().__init__(settings, backbone)
        prior.check_backbone(backbone)
        if prior.adapters:
            prior.check_shapes(prior.adapters, adapter_shapes(backbone))
            merge_adapters(backbone, prior.adapters)
        prior.load_into(head, prior.tensors)
        self.head, self.calibration = head, prior.calibration["crop" if crop_pass else "global"]
        self.prior_digest = digest(prior.digest, prior.layout, self.calibration)

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give what `fit` keeps of (B, 3, S, S) RGB: (B, N, blocks, C) tokens, and (B, N, K) other cues."""
        raise NotImplementedError

    def recipe(self) -> dict[str, Any]:
        """Add the prior."""
        return super().recipe() | {"prior": self.prior_digest}
