"""What every method's network is: an ordinary module, on square images of one working size."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torchsal.features.network import Network
from torchsal.methods.settings import Settings as Settings
from torchsal.ops.confidence import decidedness, estimate_iou
from torchsal.ops.refine import guided_upsample

Stages = dict[str, Tensor]
"""A pass's intermediate results by name, for `explain` to draw."""


class Output(NamedTuple):
    """What a network finds in a batch."""

    scores: Tensor
    """(B, 1, h, w) in [0, 1], with the object's edge at 0.5."""
    measures: Tensor
    """(B, K), which give the confidence."""
    confidence: Tensor
    intermediates: Stages


class Detector(nn.Module):
    """A method's network. It knows nothing of files, photo sizes or batching. A simple one defines only `stages`."""

    takes: ClassVar[frozenset[str]] = frozenset()
    """Which of `hints` and `labels` the method can use."""
    uses_lab = True
    """Whether it converts colours, for which kornia is imported."""
    cpu_chunk = 4
    """On a CPU, more images at once than this outgrow the cache and run slower."""
    calibration: tuple[float, ...] = 0.0, 1.0, 1.0, 0.0, 0.0
    """The weights of `estimate_iou`, from `python -m benchmarks.confidence` or from a prior."""

    settings: Settings
    backbone: Network | None

    def __init__(self, settings: Settings, backbone: Network | None = None) -> None:
        super().__init__()
        self.settings, self.backbone = settings, backbone

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Run the method, and name its steps. The last, "map", is (B, 1, S, S)."""
        raise NotImplementedError

    def forward(self, images: Tensor, hints: Tensor | None = None, labels: Tensor | None = None) -> Output:
        """Find the salient object.

        Args:
            images: (B, 3, S, S) RGB in [0, 1].
            hints: (B, 2, S, S), for the object and for the background.
            labels: (B, S, S) superpixels.
        """
        stages = self.stages(images, hints, labels)
        scores = stages.pop("map")
        measures = decidedness(scores)
        return Output(scores, measures, estimate_iou(measures, self.calibration), stages)

    def guide_size(self, size: tuple[int, int]) -> tuple[int, int] | None:
        """Say at what size `upsample` needs a large photo, or None if the method has no use for it."""
        return None

    def upsample(self, scores: Tensor, guide: Tensor) -> Tensor:
        """Enlarge scores along the edges of (B, 3, H, W) uint8 photos."""
        return guided_upsample(scores, guide)

    def set_precision(self, device: torch.device) -> None:
        """Take the precision that suits the device that the network is on."""
        if self.backbone is not None:
            self.backbone.set_precision(self.settings.precision, self.settings.compile)

    @staticmethod
    def sharpen(scores: Tensor) -> Tensor:
        """Turn scores, at any size, into saliency in [0, 1]. It may write over them."""
        return scores.clamp_(0, 1)

    def recipe(self) -> dict[str, Any]:
        """List the options that decide the maps, with files named by their content."""
        options = {name: value for name, value in vars(self.settings).items() if name not in ("compile", "mean", "std")}
        return options | ({"weights": self.backbone.digest} if self.backbone else {})
