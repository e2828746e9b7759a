"""The two manifold rankings that the paper builds on."""

from torch import Tensor

from torchsal.features.colour import lab_histograms, to_lab
from torchsal.methods.base import Detector, Stages
from torchsal.methods.superpixel_graph import GraphSettings, SuperpixelGraph
from torchsal.ops.refine import blur
from torchsal.ops.resample import to_bytes
from torchsal.ops.superpixels import fast_slic, grid_side, paint, slic

SLIC_BLUR = 1.0
"""Without this blur, superpixels follow noise and break into pieces."""


class MR(Detector):
    """Manifold ranking on mean colour (Yang et al., 2013). Subclasses change what describes a superpixel."""

    takes = frozenset({"hints", "labels"})
    calibration = -1.22, 0.14, 0.02, -0.78, -0.38
    settings: GraphSettings

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Superpixels, features, two rankings, pixels."""
        lab = to_lab(images)
        graph = self.segment(images, lab, labels)
        stages = self.score(images, lab, graph, hints)
        return {"superpixels": graph.labels} | stages | {"map": paint(stages["nodes"][..., 0].float(), graph.labels)}

    def segment(self, images: Tensor, lab: Tensor, labels: Tensor | None) -> SuperpixelGraph:
        """Make the superpixels, or check the user's."""
        wanted = self.settings.n_superpixels
        count = grid_side(wanted) ** 2
        if labels is not None:
            # An index out of range would end a GPU's whole context.
            return SuperpixelGraph(labels.long().clamp(0, self.settings.label_count - 1), self.settings.label_count)
        if self.settings.superpixels == "fast-slic":
            return SuperpixelGraph(fast_slic(to_bytes(blur(images, SLIC_BLUR)), wanted), count)
        return SuperpixelGraph(slic(blur(lab, SLIC_BLUR), wanted), count)

    def score(self, images: Tensor, lab: Tensor, graph: SuperpixelGraph, hints: Tensor | None) -> Stages:
        """Give each superpixel its saliency, as the stage "nodes"."""
        colour = graph.pool(lab)
        return {"features": colour} | graph.rank_twice([colour], self.settings, hints)


class MFMR(MR):
    """Manifold ranking on mean colour and on colour histograms, fused (Li et al., 2021)."""

    def score(self, images: Tensor, lab: Tensor, graph: SuperpixelGraph, hints: Tensor | None) -> Stages:
        """Rank in each space, and keep what both find."""
        # Between square roots, the Euclidean distance is Hellinger's.
        spaces = {"mean colour": graph.pool(lab), "histograms": lab_histograms(lab, graph.labels, graph.count).sqrt()}
        return spaces | graph.rank_twice(list(spaces.values()), self.settings, hints)
