"""What every network with a refiner shares, and the one that has nothing else: it refines masks that users bring."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.network import network_dtype
from torchsal.methods.base import Detector, Settings
from torchsal.methods.dinov2.refiner import GUIDE_SCALE, MAX_LOGIT, WORKING_SIZE, Refiner
from torchsal.methods.prior import Prior, digest_of
from torchsal.ops.refine import blur
from torchsal.ops.resample import resize
from torchsal.runtime.devices import without_weights

GAIN = 1.5
"""The refiner hedges where the head is in doubt, so its logits are scaled up by this. Tuned for the mean error."""
_MASK_BLUR, _MASK_GAIN = 2.0, 1.5
"""They make a mask look like a head's logits, whose outline the refiner is free to move by a few pixels."""


class Refining(Detector):
    """A network whose scores are a refiner's logits, scaled to [0, 1]."""

    uses_lab = False
    refiner: Refiner

    def take_refiner(self, prior: Prior) -> None:
        """Load a prior's refiner."""
        with without_weights():
            self.refiner = Refiner()
        prior.load_into(self.refiner, prior.refiner)
        self.refiner_digest = digest_of(prior.refiner)

    def set_precision(self, device: torch.device) -> None:
        """Run the refiner in the backbone's dtype."""
        super().set_precision(device)
        self.refiner.to(network_dtype(self.settings.precision, device), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def refine_mask(self, images: Tensor, masks: Tensor) -> Tensor:
        """Give the scores of (B, 1, h, w) masks or maps in [0, 1], on (B, 3, S, S) RGB in [0, 1]."""
        logits = blur(resize(masks, (images.shape[2], images.shape[3])), _MASK_BLUR).logit(1e-3) * _MASK_GAIN
        return as_scores(self.refiner.at_any_size(stretch_contrast(images), logits))

    def guide_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """A square again, so that one compiled or exported graph serves every large photo."""
        return (GUIDE_SCALE * self.settings.working_size,) * 2

    def upsample(self, scores: Tensor, guide: Tensor) -> Tensor:
        """Run the refiner a second time."""
        images, logits = stretch_contrast(guide.contiguous() / 255), as_logits(scores)
        return as_scores(self.refiner.at_any_size(images, logits, later_pass=True))

    @staticmethod
    def sharpen(scores: Tensor) -> Tensor:
        """Turn scores into alpha, and make zero of what would be saved as zero."""
        return F.threshold(scores.sub_(0.5).mul_(2 * MAX_LOGIT * GAIN).sigmoid_(), 0.5 / 255, 0, inplace=True)

    def recipe(self) -> dict[str, Any]:
        """Add the refiner."""
        return super().recipe() | {"refiner": self.refiner_digest}


class MaskRefiner(Refining):
    """A prior's refiner alone, with no backbone."""

    def __init__(self, prior: Prior) -> None:
        super().__init__(Settings(working_size=WORKING_SIZE))
        self.take_refiner(prior)


def as_scores(logits: Tensor) -> Tensor:
    """Scale logits to [0, 1]. Unlike probabilities, these keep an edge sharp when they are enlarged."""
    return (logits / (2 * MAX_LOGIT) + 0.5).clamp(0, 1)


def as_logits(scores: Tensor) -> Tensor:
    """Undo `as_scores`."""
    return (scores - 0.5) * (2 * MAX_LOGIT)
