"""The paper's border rankings on three graphs, fused with DINOv2's features by a small head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.dino import DinoV2Tokens
from torchsal.features.vit import DINOV2
from torchsal.methods.base import Stages
from torchsal.methods.dinov2.head import CELLS, LAYOUT, Head
from torchsal.methods.dinov2.hinting import (
    for_the_head,
    has_click,
    hint_cues,
    keep_clicked,
    rank_from_clicks,
    refusals,
)
from torchsal.methods.dinov2.patches import GRAPHS, describe
from torchsal.methods.learned import LearnedDetector, LearnedSettings
from torchsal.methods.prior import find_prior
from torchsal.ops.constants import numbers
from torchsal.ops.graph import as_grid
from torchsal.ops.refine import diffuse
from torchsal.ops.resample import crop, enclose, feathered, inside, resize, uncrop, widen, window_around

DIFFUSION_ROUNDS, DIFFUSION_DISTANCES = 4, (1, 2, 4)
SOFTENING = 2.0
LEAN, LEAN_BELOW = 0.2, 21
"""Averaging wears away what is thinner than a patch, so the logits gain this for each patch that a side lacks."""
STEEPNESS = 16.0
WINDOW_FROM = 0.25
"""The window holds all that has this share of the highest chance."""
WINDOW_MARGIN = 0.1, 0.04
"""On each side: a share of the object's extent, and one of the frame."""
SMALLEST_WINDOW = 0.25
NEAR_REFUSAL = 0.5
"""A click off the object is near if it is within this share of the window's extent."""
LOOK_SHARE = 0.6, 0.9
"""The second look's part in the logits, where its window is the whole frame and where it is a point."""
FEATHER = 0.05
"""Over this share of the window, its result fades into the glance's, so that its edge cuts nothing."""


@dataclass(frozen=True, kw_only=True)
class DinoV2Settings(LearnedSettings):
    """The options of `dinov2`."""

    working_size: int = 280
    glance_size: int = 280

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(DINOV2.patch, "glance_size")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sides of the network's inputs."""
        return (self.glance_size,)


@dataclass(frozen=True, kw_only=True)
class FastDinoV2Settings(DinoV2Settings):
    """The options of `dinov2-fast`."""

    glance_size: int = 210


@dataclass(frozen=True, kw_only=True)
class FineDinoV2Settings(DinoV2Settings):
    """The options of `dinov2-fine`."""

    working_size: int = 560
    look_size: int = 280

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(DINOV2.patch, "look_size")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sides of the network's inputs."""
        return self.glance_size, self.look_size


class DinoV2(LearnedDetector):
    """One pass over the whole photo, and a second only for a click."""

    settings: DinoV2Settings
    network: DinoV2Tokens
    prior: Head
    calibrations = (-3.47, 1.11, -1.4, -1.32, -0.18), (-2.63, 1.06, -1.21, -1.25, -0.17)
    """For a prior fitted with no masks, and for one fitted with them."""

    def __init__(self, settings: DinoV2Settings) -> None:
        prior, network = find_prior(settings.prior, "dinov2"), DinoV2Tokens(settings.sizes, settings.weights)
        with torch.device("meta"):
            head = Head()
        super().__init__(settings, network, prior, head, LAYOUT)
        self.calibration = self.calibrations[prior.settings.get("labels") == "masks"]

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Rank, fuse, refine."""
        stages, logits = self.survey(resize(images, (self.settings.glance_size,) * 2), hints)
        if (wanted := self.wants_second_look(hints)) is not None:
            stages = self.look_again(images, hints, stages, logits, wanted)
        scores = stages["refined"] if hints is None else keep_clicked(stages["refined"], hints)
        return stages | {"map": resize(scores, (images.shape[2], images.shape[3]))}

    def wants_second_look(self, hints: Tensor | None) -> Tensor | float | None:
        """Say which images get one, or None if none can. Whoever clicks wants the best answer, not the quickest."""
        return None if hints is None else has_click(hints)

    def survey(
        self, images: Tensor, hints: Tensor | None, earlier: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Stages, Tensor]:
        """Run the network and the head once, and give the steps and the logits.

        Args:
            images: (B, 3, S, S), of one of the network's sizes.
            hints: Over the same frame.
            earlier: Logits over the same frame to mix in, and their share.
        """
        patches, ranks = describe(self.network, stretch_contrast(images))
        features = self.prior.standardise(patches.features)
        told = None if hints is None else hint_cues(features, for_the_head(hints, zoomed=earlier is not None))
        logits = self.prior(features, patches.cues, told)
        if earlier is not None:
            logits = torch.lerp(logits, resize(earlier[0], logits.shape[2:]), earlier[1])
        if hints is not None:
            logits = rank_from_clicks(logits, features, hints, zoomed=earlier is not None)
        stages = {"features": as_grid(patches.features[:, :, -1])}
        for index, graph in enumerate(GRAPHS):
            stages[f"{graph}: border ranks"] = as_grid(ranks[:, index])
            stages[f"{graph}: border prior"] = as_grid(patches.cues[..., 2 * index, None])
        return stages | {"chance": logits.sigmoid(), "refined": refine(soften(logits), patches.lab)}, logits

    def sharpen(self, scores: Tensor) -> Tensor:
        """Pass scores through a sigmoid about 0.5, and make zero of what would be saved as zero."""
        return F.threshold(scores.sub_(0.5).mul_(STEEPNESS).sigmoid_(), 0.5 / 255, 0, inplace=True)

    def look_again(
        self, images: Tensor, hints: Tensor | None, glance: Stages, logits: Tensor, wanted: Tensor | float
    ) -> Stages:
        """Zoom in on what a glance found, and lay the window's result over the glance's."""
        frame, size = (images.shape[2], images.shape[3]), (self.settings.sizes[-1],) * 2
        possible, cells = soften(logits), (logits.shape[2], logits.shape[3])
        window = choose_window(possible) if hints is None else choose_hinted_window(possible, hints)
        extent = (window[:, 2:] - window[:, :2]).mean(1)[:, None, None, None]
        glance_share = 1 - LOOK_SHARE[1] + (LOOK_SHARE[1] - LOOK_SHARE[0]) * extent
        # Mirrored, the look makes other mistakes than the glance, even where the window is the whole frame.
        mirrored = torch.stack([window[:, side] for side in (2, 1, 0, 3)], dim=1)
        zoomed = resize(crop(images, mirrored, frame), size)
        zoomed_hints = None if hints is None else crop(hints, mirrored, frame, "nearest")
        look, _ = self.survey(zoomed, zoomed_hints, (crop(logits, mirrored, cells), glance_share))

        def overlay(name: str, side: tuple[int, int]) -> Tensor:
            over = uncrop(look[name].flip(-1), window, side)
            return torch.lerp(resize(glance[name], side), over, feathered(window, side, FEATHER) * wanted)

        return {
            **{f"glance: {name}": stage for name, stage in glance.items()},
            "window": zoomed.flip(-1),
            "look: chance": look["chance"].flip(-1),
            "chance": overlay("chance", cells),
            "refined": overlay("refined", frame),
        }


class FineDinoV2(DinoV2):
    """A glance at the whole photo, and always a second look at the object's window."""

    calibrations = (-3.68, 1.53, -0.4, -1.42, -0.38), (-1.29, 1.77, 0.17, -0.86, -0.35)

    def wants_second_look(self, hints: Tensor | None) -> float:
        """Every image does."""
        return 1.0


def soften(logits: Tensor) -> Tensor:
    """Give chances without the overconfidence that fitting for IoU gives the head, and lean to the object."""
    lean = LEAN * max(LEAN_BELOW - logits.shape[-1] // CELLS, 0)
    return torch.add(numbers(logits, (lean / SOFTENING,)), logits, alpha=1 / SOFTENING).sigmoid()


def refine(chance: Tensor, lab: Tensor) -> Tensor:
    """Move the edges of (B, 1, h, w) chances on to those of (B, 3, H, W) Lab."""
    return diffuse(chance, lab, DIFFUSION_ROUNDS, DIFFUSION_DISTANCES)


def choose_window(chance: Tensor) -> Tensor:
    """Box all that a (B, 1, h, w) glance thinks possible, with a margin, inside the frame."""
    share = chance / chance.amax((2, 3), keepdim=True).clamp(min=1e-6)
    return window_around(enclose(((share - WINDOW_FROM) * 10).clamp(0, 1)), *WINDOW_MARGIN, SMALLEST_WINDOW)


def choose_hinted_window(chance: Tensor, hints: Tensor) -> Tensor:
    """Box what was clicked, and the clicks off it that are near: a look that missed those would undo them."""
    chance = keep_clicked(chance, hints)
    near = inside(widen(choose_window(chance), NEAR_REFUSAL), (chance.shape[2], chance.shape[3]))
    return choose_window(torch.maximum(chance, near * refusals(hints, near.shape[2:])))
