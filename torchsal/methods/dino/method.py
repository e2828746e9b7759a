"""Ranking on DINO's patches: a global pass finds the object, and a crop pass outlines it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.dino import DinoKeys
from torchsal.features.vit import DINO
from torchsal.methods.base import Stages
from torchsal.methods.dino.head import DEPTHS, Heads
from torchsal.methods.dino.ranking import rank_patches, refine
from torchsal.methods.learned import LearnedDetector, LearnedSettings
from torchsal.methods.prior import find_prior
from torchsal.ops.resample import crop, enclose, resize, uncrop, window_around
from torchsal.runtime.devices import without_weights

# These were tuned on the tuning set.
BORDER_POWER = 1.2, -2.5, 0.25
"""The borders' weight with no object, its slope in the object's share of the frame, and its floor."""
PROBS_IN_WINDOW = 0.7
"""A second object that the ranking passed over still lies in the window if the head is sure of it."""
WINDOW_RAMP = 0.4, 0.1
"""The score from which a patch lies in the window, and the width of a ramp that keeps its sides from jumping."""
WINDOW_MARGIN = 0.08, 0.04
"""On each side: a share of the object's extent, and one of the frame."""
SMALLEST_WINDOW = 0.3
SURE = 0.5, 0.3
"""The global pass is sure of a patch from a tenth above this probability and this ranking."""
GATE = 0.3, 0.5
"""A map fades in as the highest probability rises from the first of these to the second."""
MOST_GUIDE_PIXELS = 1920 * 1080
"""A map of a few hundred pixels says nothing of edges finer than these."""
STEEPNESS = 30.0
KNEE, FLATTENING = 2.5, 0.6
"""Past this logit the sigmoid loses this much of its steepness, so that 8 bits still tell sure from surer."""


@dataclass(frozen=True, kw_only=True)
class DinoSettings(LearnedSettings):
    """The options of `dino`."""

    working_size: int = 320
    glance_size: int = 256
    look_size: int = 288

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(DINO.patch, "glance_size", "look_size")


@dataclass(frozen=True, kw_only=True)
class FastDinoSettings(DinoSettings):
    """The options of `dino-fast`."""

    working_size: int = 256
    glance_size: int = 160
    look_size: int = 208


class Dino(LearnedDetector):
    """Two-stage ranking on DINO's keys, from a fitted head, once on the photo and once on the object's window."""

    settings: DinoSettings
    backbone: DinoKeys
    head: Heads

    def __init__(self, settings: DinoSettings) -> None:
        prior = find_prior(settings.prior, "dino")
        if prior.layout != {"blocks": DEPTHS}:
            raise prior.refusal(f"it was fitted with other blocks, {prior.layout}, than this method's {DEPTHS}")
        with without_weights():
            head = Heads()
        super().__init__(settings, DinoKeys((settings.glance_size, settings.look_size), settings.weights), head, prior)

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give the keys of both passes' blocks, and the class token's attention."""
        keys, attention = self.backbone(stretch_contrast(images), (*DEPTHS["glance"], DEPTHS["look"][1]))
        return keys.unflatten(-1, (3, -1)), attention

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Rank on the whole photo, rank again on the object's window, and refine."""
        images, crop_size = stretch_contrast(images), (self.settings.look_size,) * 2
        keys, _ = self.backbone(resize(images, (self.settings.glance_size,) * 2), DEPTHS["glance"])
        probs = self.head.glance(keys).sigmoid()
        # The borders are background unless the object is large enough to reach them.
        start, slope, floor = BORDER_POWER
        border_power = (start + slope * probs.mean(1, keepdim=True)).clamp(floor, 1)
        whole = rank_patches(keys, self.head.glance, probs, border_power, hints)
        window = choose_window(torch.maximum(whole.nodes, PROBS_IN_WINDOW * whole.probability))

        zoomed, zoomed_hints = (
            crop(images, window, crop_size),
            None if hints is None else crop(hints, window, crop_size),
        )
        keys, _ = self.backbone(zoomed, DEPTHS["look"])
        earlier = crop(torch.cat([whole.probability, whole.nodes], dim=1), window, (math.isqrt(keys.shape[1]),) * 2)
        by_head, by_rank = (((e - start) * 10).clamp(0, 1) for e, start in zip(earlier.split(1, 1), SURE, strict=True))
        part = rank_patches(
            keys, self.head.look, self.head.look(keys).sigmoid(), border_power, zoomed_hints, by_head * by_rank
        )
        refined = refine(part.nodes, zoomed)

        # Rescaling always finds an object, so the head decides whether there is one.
        gate = ((whole.probability.amax((1, 2, 3), keepdim=True) - GATE[0]) / (GATE[1] - GATE[0])).clamp(0, 1)
        if hints is not None:
            gate = torch.maximum(gate, hints[:, :1].amax((2, 3), keepdim=True))
        scores = uncrop(refined, window, (images.shape[2], images.shape[3])) * gate
        return whole.named("global") | {"window": zoomed} | part.named("crop") | {"refined": refined, "map": scores}

    def guide_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Keep the photo's proportions, for a guided filter."""
        scale = min(math.sqrt(MOST_GUIDE_PIXELS / (size[0] * size[1])), 1)
        return max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)

    @staticmethod
    def sharpen(scores: Tensor) -> Tensor:
        """Pass scores through a sigmoid about 0.5."""
        logits = scores.sub_(0.5).mul_(STEEPNESS)
        logits.sub_((logits - KNEE).clamp_(min=0), alpha=FLATTENING)
        # Stretched a little, so that it reaches 0 and 1.
        return logits.sigmoid_().mul_(1.002).sub_(0.001).clamp_(0, 1)


def choose_window(nodes: Tensor) -> Tensor:
    """Box all that (B, 1, h, w) scores hold, with a margin, inside the frame."""
    box = enclose(((resize(nodes, (64, 64)) - WINDOW_RAMP[0]) / WINDOW_RAMP[1]).clamp(0, 1))
    return window_around(box, *WINDOW_MARGIN, SMALLEST_WINDOW)
