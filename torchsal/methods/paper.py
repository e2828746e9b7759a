"""The paper's method, and its ablations."""

import os
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from torchsal.errors import require
from torchsal.features.colour import lab_histograms
from torchsal.features.spectral import spectral_residual
from torchsal.features.texture import lbp, log_gabor, log_gabor_bank
from torchsal.features.vgg import VGG, Backbone
from torchsal.methods.base import Stages
from torchsal.methods.manifold import MR
from torchsal.methods.superpixel_graph import GraphSettings, SuperpixelGraph
from torchsal.ops.pca import pca_lowrank, pca_subspace
from torchsal.ops.ranking import rescale
from torchsal.ops.resample import resize

_PROJECTIONS = {"subspace": pca_subspace, "lowrank": pca_lowrank}


@dataclass(frozen=True, kw_only=True)
class FeatureSettings(GraphSettings):
    """The options of the methods that join many features."""

    pca: Literal["subspace", "lowrank", "none"] = "subspace"
    components: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.components > 0, f"components must be positive, not {self.components}")
        require(not self.compile or self.pca != "lowrank", "pca_lowrank synchronises, so it cannot compile")


@dataclass(frozen=True, kw_only=True)
class PaperSettings(FeatureSettings):
    """The options of the methods that use VGG."""

    backbone: Backbone = "vgg19"
    weights: str | os.PathLike[str] | None = None


class Paper(MR):
    """The paper's method, on its 73 hand-made features and, if its settings name one, on VGG's 832."""

    calibration = -1.6, 0.06, -0.08, -1.35, -0.49
    hand_made = True
    settings: FeatureSettings

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__(
            settings, VGG(settings.backbone, settings.weights) if isinstance(settings, PaperSettings) else None
        )
        self.cpu_chunk = 1 if self.backbone else self.cpu_chunk
        if self.hand_made:
            self.bank = nn.Parameter(log_gabor_bank(settings.working_size, settings.working_size), requires_grad=False)

    def describe(self, images: Tensor, lab: Tensor, graph: SuperpixelGraph) -> Stages:
        """Name each group of (B, N, C) features."""
        groups, lightness = {}, lab[:, :1]
        if self.hand_made:
            groups = {
                "mean colour": graph.pool(lab),
                "histograms": lab_histograms(lab, graph.labels, graph.count),
                "Gabor": graph.pool(log_gabor(lightness, stride=2, bank=self.bank)),
                "LBP": graph.pool(lbp(lightness)),
                "spectral residual": graph.pool(resize(spectral_residual(images), (lab.shape[2], lab.shape[3]))),
            }
        layers = zip((1, 3, 4), self.backbone(images), strict=True) if self.backbone else ()
        return groups | {f"VGG block {block}": graph.pool(layer) for block, layer in layers}

    def score(self, images: Tensor, lab: Tensor, graph: SuperpixelGraph, hints: Tensor | None) -> Stages:
        """Scale each feature to 0..1, join them, reduce them and rank."""
        groups = self.describe(images, lab, graph)
        features = rescale(torch.cat(list(groups.values()), dim=-1), graph.present)
        if self.settings.pca != "none":
            features = _PROJECTIONS[self.settings.pca](features, self.settings.components, graph.present)
        return groups | {"features": features} | graph.rank_twice([features], self.settings, hints)


class PaperHigh(Paper):
    """The paper's method on VGG's features alone."""

    hand_made = False
