"""The network of the `dinov2` methods: the paper's border rankings, fused with a transformer's tokens by a head."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.dino import DinoV2Tokens
from torchsal.features.vit import DINOV2
from torchsal.methods.base import Output, Stages
from torchsal.methods.dinov2.clicks import ClickDecoder, Scene
from torchsal.methods.dinov2.cues import join_cues, rank_from_borders
from torchsal.methods.dinov2.head import Head
from torchsal.methods.dinov2.layout import Layout
from torchsal.methods.dinov2.prompts import prompt_cues
from torchsal.methods.dinov2.refiner import WORKING_SIZE
from torchsal.methods.dinov2.refining import Refining, as_logits, as_scores
from torchsal.methods.learned import LearnedDetector, LearnedSettings
from torchsal.methods.prior import digest_of, find_prior
from torchsal.ops.confidence import estimate_iou, with_outline
from torchsal.ops.graph import as_grid
from torchsal.ops.hints import Prompts
from torchsal.ops.histograms import lowered_by_colour
from torchsal.ops.precision import full_precision
from torchsal.ops.ranking import propagate
from torchsal.ops.resample import pool_to, resize
from torchsal.runtime.devices import without_weights

_DIVIDING_ALPHA, _DIVIDING_GAIN = 0.9, 4.0


@dataclass(frozen=True, kw_only=True)
class DinoV2Settings(LearnedSettings):
    """The options of `dinov2`."""

    working_size: int = WORKING_SIZE
    glance_size: int = 280

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(DINOV2.patch, "glance_size")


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


class Features(NamedTuple):
    """What `encode` gives. It does not depend on the prompts, so it can be kept for further ones."""

    tokens: Tensor
    """(B, N, blocks, C)."""
    cues: Tensor
    """(B, N, K)."""
    ranks: Tensor
    """(B, graphs, N, 4), from the four borders."""
    images: Tensor
    """(B, 3, S, S), as they were given but for their contrast."""
    steadied: Tensor | None = None
    """For the frames of a clip: logits that stand in for the head's."""


class Decoded(NamedTuple):
    """What `decode` gives."""

    logits: Tensor
    """(B, 1, h, w), a few to a patch."""
    confidence: Tensor
    """(B,). `from_features` gives a better one, since it also sees the refined outline."""


class SaliencyNetwork(LearnedDetector, Refining):
    """One pass: `encode`, `decode` and `refine`. Its prior's file chooses its backbone, graphs, head and refiner."""

    settings: DinoV2Settings
    backbone: DinoV2Tokens
    head: Head

    def __init__(self, settings: DinoV2Settings) -> None:
        prior, always_crops = find_prior(settings.prior, "dinov2"), isinstance(settings, FineDinoV2Settings)
        layout, crop_size = Layout.of(prior), getattr(settings, "look_size", settings.glance_size)
        backbone = DinoV2Tokens((settings.glance_size, crop_size), settings.weights, layout.architecture)
        with without_weights():
            head, clicks = Head(layout), ClickDecoder()
        super().__init__(settings, backbone, head, prior, always_crops)
        self.take_refiner(prior)
        prior.load_into(clicks, prior.clicks)
        self.clicks, self.clicks_digest = clicks, digest_of(prior.clicks)
        self.uses_lab = any(graph.block is None for graph in layout.graphs)
        self.layout, self.crop_size, self.always_crops = layout, crop_size, always_crops

    def encode(self, images: Tensor, size: int | None = None) -> Features:
        """Run the backbone and the rankings on (B, 3, S, S) RGB in [0, 1], at `glance_size` or at `look_size`."""
        images = stretch_contrast(images)
        small = resize(images, (size or self.settings.glance_size,) * 2)
        tokens, class_token, attention = self.backbone(small, self.layout.blocks, self.layout.attending)
        ranks = rank_from_borders(tokens, small, self.layout)
        return Features(tokens, join_cues(ranks, tokens, class_token, attention), ranks, images)

    def decode(self, features: Features, hints: Tensor | None = None) -> Decoded:
        """Do as `logits`, and estimate their IoU with the truth."""
        logits = self.logits(features, hints)
        return Decoded(logits, estimate_iou(with_outline(logits.sigmoid()), self.calibration))

    def logits(
        self, features: Features, hints: Tensor | None = None, earlier: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Run the head, and correct it: by the click decoder for the images that have clicks, and else by colour.

        Args:
            features: From `encode`.
            hints: (B, 2, H, W) over the same frame, for the object and for the background.
            earlier: For a crop pass: the global pass's logits over the same frame, and their share in the result.
        """
        if features.steadied is not None:
            return features.steadied
        tokens, prompts = self.head.standardise(features.tokens), None if hints is None else Prompts.of(hints)
        in_box = None if prompts is None else prompt_cues(tokens, prompts._replace(clicks=prompts.clicks * 0))
        guess = self.head(tokens, features.cues, in_box)
        logits = lowered_by_colour(guess, features.images, self.layout.colour_weight)
        size = logits.shape[2], logits.shape[3]
        if prompts is not None:
            scene, chosen = Scene.of(tokens, features.images, guess), self.choose(tokens, features.cues, prompts)
            corrected = resize(self.clicks(scene, chosen, prompts.clicks), size)
            logits = torch.where(prompts.clicks.amax((1, 2, 3), keepdim=True) > 0, corrected, logits)
        if earlier is not None:
            logits = torch.lerp(logits, resize(earlier[0], size), earlier[1])
        return logits

    def choose(self, tokens: Tensor, cues: Tensor, prompts: Prompts) -> Tensor:
        """Run the head with the positive clicks alone. For a negative one, it would reject all that is like it."""
        positive = F.pad(prompts.clicks[:, :1], (0, 0, 0, 0, 0, 1))
        return self.head(tokens, cues, prompt_cues(tokens, prompts._replace(clicks=positive)))

    @full_precision
    def divide(self, features: Features, seeds: Tensor) -> Tensor:
        """Rank from two objects' (B, 2, h, w) own parts. Returns scores that are over 0.5 where the first is nearer."""
        scene = Scene.of(self.head.standardise(features.tokens), features.images, seeds)
        patches = pool_to(seeds, (math.isqrt(features.tokens.shape[1]),) * 2, F.avg_pool2d).flatten(2).mT
        # By the root of its area, a large part counts for more than a click, and does not drown it.
        ranks = propagate(scene.transitions, patches / patches.sum(1, keepdim=True).sqrt(), _DIVIDING_ALPHA)
        return self.refine(features, _DIVIDING_GAIN * as_grid((ranks + 1e-6).log().diff(dim=2).neg()))

    def refine(self, features: Features, logits: Tensor) -> Tensor:
        """Move the logits' outline on to the image's own. Returns (B, 1, h, w) scores in [0, 1]."""
        side = min(features.images.shape[-1], WORKING_SIZE)
        return as_scores(
            self.refiner.at_any_size(resize(features.images, (side, side)), logits * self.refiner.head_gain)
        )

    def forward(self, images: Tensor, hints: Tensor | None = None, labels: Tensor | None = None) -> Output:
        """Run one whole pass."""
        return self.from_features(self.encode(images), hints)

    def from_features(self, features: Features, hints: Tensor | None = None) -> Output:
        """Run the rest of a pass, after `encode`."""
        logits = self.logits(features, hints)
        probs, scores = logits.sigmoid(), self.refine(features, logits)
        return self.judged(scores, probs, self.name_steps(features) | {"probability": probs, "refined": scores})

    def judged(self, scores: Tensor, probs: Tensor, steps: Stages) -> Output:
        """Give refined scores their confidence, from themselves and from the head's probabilities."""
        measures = with_outline(probs, as_logits(scores).sigmoid())
        return Output(scores, measures, estimate_iou(measures, self.calibration), steps)

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give the tokens and the cues."""
        return self.encode(images, images.shape[-1])[:2]

    def recipe(self) -> dict[str, Any]:
        """Add the click decoder."""
        return super().recipe() | {"clicks": self.clicks_digest}

    def name_steps(self, features: Features) -> Stages:
        """Lay features out as pictures."""
        stages = {"features": as_grid(features.tokens[:, :, -1])}
        for index, graph in enumerate(self.layout.graphs):
            stages[f"{graph.name}: border ranks"] = as_grid(features.ranks[:, index])
            stages[f"{graph.name}: border prior"] = as_grid(features.cues[..., 2 * index, None])
        return stages
