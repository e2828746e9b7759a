"""What the head is told of each patch beside its tokens: how it ranks from the borders, and the class token's view."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import to_lab
from torchsal.methods.dinov2.layout import Graph, Layout
from torchsal.ops.constants import constant, numbers
from torchsal.ops.graph import colour_log_affinity, patch_borders, patch_log_affinity
from torchsal.ops.ranking import border_prior, propagate

# Each cue has a floor and a scale that bring it to a spread of about 1. The shipped heads were fitted with these.
_RANK_FLOOR, _RANK_SCALE = 0.001, 3
_ATTENTION_FLOOR, _ATTENTION_SCALE = 0.02, 2
_LIKENESS_SCALE = 3


def rank_from_borders(tokens: Tensor, images: Tensor, layout: Layout) -> Tensor:
    """Rank the (B, N, blocks, C) tokens of (B, 3, S, S) RGB from the four borders. Returns (B, graphs, N, 4)."""

    def log_affinity(graph: Graph) -> Tensor:
        if graph.block is None:
            lab = to_lab(F.avg_pool2d(images, layout.architecture.patch)).flatten(2).mT
            return colour_log_affinity(lab, graph.reach, graph.temperature)
        features = centred(tokens[:, :, layout.blocks.index(graph.block)], layout)
        return patch_log_affinity(features, graph.reach, graph.temperature)

    logarithms = [log_affinity(graph)[:, None] for graph in layout.graphs]
    transitions = (torch.cat(logarithms, dim=1) if len(logarithms) > 1 else logarithms[0]).softmax(-1)
    borders = constant(images, patch_borders, math.isqrt(tokens.shape[1]))
    return propagate(transitions.flatten(0, 1), borders, layout.alpha).unflatten(0, (-1, len(layout.graphs)))


def centred(tokens: Tensor, layout: Layout) -> Tensor:
    """Take a share of their mean from (B, N, C) tokens."""
    return torch.sub(tokens, tokens.mean(1, keepdim=True), alpha=layout.centring)


def join_cues(ranks: Tensor, tokens: Tensor, class_token: Tensor, attention: Tensor) -> Tensor:
    """Give (B, N, cues), which say nothing of what kind of thing a patch shows. Each graph's two come first."""
    by_graph = ranks.flatten(0, 1)
    # Eq. 5 tells the order of the patches, and the logarithm how far the best is from any border at all.
    reached = (by_graph.sum(-1, keepdim=True) + _RANK_FLOOR).log()
    reached = torch.add(numbers(reached, (1,)), reached, alpha=1 / _RANK_SCALE)
    rankings = torch.cat([border_prior(by_graph), reached], dim=-1).unflatten(0, (-1, ranks.shape[1]))
    last = tokens[:, :, -1]
    likeness = last @ class_token.mT / last.norm(dim=-1, keepdim=True) / class_token.norm(dim=-1, keepdim=True)
    attended = (
        torch.add(numbers(attention, (_ATTENTION_FLOOR,)), attention, alpha=tokens.shape[1]).log() / _ATTENTION_SCALE
    )
    return torch.cat([*rankings.unbind(1), _LIKENESS_SCALE * likeness, attended], dim=-1)
