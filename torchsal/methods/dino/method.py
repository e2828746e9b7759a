"""Ranking on DINO's patches: a glance at the whole photo finds the object, and a closer look outlines it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.dino import DinoKeys
from torchsal.features.vit import DINO
from torchsal.methods.base import Stages
from torchsal.methods.dino.head import DEPTHS, LAYOUT, Head, Heads
from torchsal.methods.dino.ranking import rank_patches, refine
from torchsal.methods.learned import LearnedDetector, LearnedSettings
from torchsal.methods.prior import find_prior
from torchsal.ops.resample import crop, enclose, resize, uncrop, window_around

BORDER_POWER = 1.2, -2.5, 0.25
"""The borders' weight with no object, its slope in the object's share of the frame, and its floor."""
PRIOR_IN_WINDOW = 0.7
WINDOW_RAMP = 0.4, 0.1
WINDOW_MARGIN = 0.08, 0.04
"""On each side: a share of the object's extent, and one of the frame."""
SMALLEST_WINDOW = 0.3
SURE = 0.5, 0.3
"""The glance is sure of a patch from a tenth above this prior and this ranking."""
GATE = 0.3, 0.5
"""A map fades in as the prior's highest value rises from the one to the other."""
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


class DinoPasses(DinoKeys):
    """The network, at the sizes and depths of the two passes."""

    def __init__(self, settings: DinoSettings) -> None:
        super().__init__((settings.glance_size, settings.look_size), settings.weights)
        self.glance_size, self.look_size = (settings.glance_size,) * 2, (settings.look_size,) * 2

    def glance(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give the whole photo's keys and attention."""
        return self.forward(resize(images, self.glance_size), DEPTHS["glance"])

    def zoom(self, images: Tensor, window: Tensor) -> Tensor:
        """Enlarge each image's window to the size of the look."""
        return crop(images, window, self.look_size)

    def look(self, zoomed: Tensor) -> Tensor:
        """Give the window's keys."""
        return self.forward(zoomed, DEPTHS["look"])[0]


class Dino(LearnedDetector):
    """Two-stage ranking on DINO's keys, from a fitted prior, once on the photo and once on the object's window."""

    calibration = 0.12, 1.05, 0.49, -0.76, -0.51
    settings: DinoSettings
    network: DinoPasses
    prior: Heads

    def __init__(self, settings: DinoSettings) -> None:
        prior = find_prior(settings.prior, "dino")
        super().__init__(settings, DinoPasses(settings), prior, Heads(Head(), Head()), LAYOUT)

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Glance, zoom, look, refine."""
        images = stretch_contrast(images)
        keys, _ = self.network.glance(images)
        prior = self.prior.glance(keys).sigmoid()
        # The borders are background unless the object is large enough to reach them.
        start, slope, floor = BORDER_POWER
        border_power = (start + slope * prior.mean(1, keepdim=True)).clamp(floor, 1)
        glance = rank_patches(keys, self.prior.glance, prior, border_power, hints)
        # A second object that the ranking passed over still gets its closer look if the prior is sure of it.
        window = choose_window(torch.maximum(glance["nodes"], PRIOR_IN_WINDOW * glance["prior"]))

        zoomed = self.network.zoom(images, window)
        keys = self.network.look(zoomed)
        prior = self.prior.look(keys).sigmoid()
        zoomed_hints = None if hints is None else self.network.zoom(hints, window)
        glanced = crop(torch.cat([glance["prior"], glance["nodes"]], dim=1), window, (math.isqrt(keys.shape[1]),) * 2)
        by_prior, by_rank = (((g - start) * 10).clamp(0, 1) for g, start in zip(glanced.split(1, 1), SURE, strict=True))
        look = rank_patches(keys, self.prior.look, prior, border_power, zoomed_hints, found=by_prior * by_rank)
        refined = refine(look["nodes"], zoomed)

        # Rescaling always finds an object, so the prior decides whether there is one.
        highest = glance["prior"].amax((1, 2, 3), keepdim=True)
        gate = ((highest - GATE[0]) / (GATE[1] - GATE[0])).clamp(0, 1)
        if hints is not None:
            gate = torch.maximum(gate, hints[:, :1].amax((2, 3), keepdim=True))
        return {
            **{f"glance: {name}": stage for name, stage in glance.items()},
            "window": zoomed,
            **{f"look: {name}": stage for name, stage in look.items()},
            "refined": refined,
            "map": uncrop(refined, window, (images.shape[2], images.shape[3])) * gate,
        }

    def sharpen(self, scores: Tensor) -> Tensor:
        """Pass scores through a sigmoid about 0.5."""
        logits = scores.sub_(0.5).mul_(STEEPNESS)
        logits.sub_((logits - KNEE).clamp_(min=0), alpha=FLATTENING)
        # Stretched a little, so that it reaches 0 and 1.
        return logits.sigmoid_().mul_(1.002).sub_(0.001).clamp_(0, 1)


def choose_window(nodes: Tensor) -> Tensor:
    """Box all that a (B, 1, h, w) glance found, with a margin, inside the frame."""
    box = enclose(((resize(nodes, (64, 64)) - WINDOW_RAMP[0]) / WINDOW_RAMP[1]).clamp(0, 1))
    return window_around(box, *WINDOW_MARGIN, SMALLEST_WINDOW)
