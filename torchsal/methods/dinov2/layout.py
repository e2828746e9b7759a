"""The shape of a `dinov2` network, as a prior's file gives it."""

from dataclasses import dataclass
from typing import Any

from torchsal.features.vit import DINOV2_BACKBONES, Architecture
from torchsal.methods.prior import Prior


@dataclass(frozen=True)
class Graph:
    """One graph over the patches. Its weights are exp(-dissimilarity / temperature - distance / reach)."""

    name: str
    block: int | None
    """The dissimilarity is the cosine distance of this block's tokens, or with None that of the colours, as ΔE."""
    reach: float
    temperature: float


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Blocks count from 1."""

    architecture: Architecture
    blocks: tuple[int, ...]
    """Whose tokens the head takes."""
    attending: tuple[int, ...]
    """Whose attention from the class token it takes."""
    graphs: tuple[Graph, ...]
    alpha: float
    centring: float
    """All tokens share a large common part. Without this share of it, an object's parts hold together better."""
    colour_weight: float
    """How far a colour of the background lowers a cell's logit."""
    width: int
    layers: int
    cells: int
    """Each patch gets this many logits along a side."""

    @classmethod
    def of(cls, prior: Prior) -> Layout:
        """Read and check a prior's layout."""
        if prior.backbone not in DINOV2_BACKBONES:
            raise prior.refusal(f"it was fitted for {prior.backbone}, not one of {', '.join(DINOV2_BACKBONES)}")
        try:
            fields: Any = prior.layout | {name: tuple(prior.layout[name]) for name in ("blocks", "attending")}
            fields["graphs"] = tuple(Graph(**graph) for graph in fields["graphs"])
            if (layout := cls(architecture=DINOV2_BACKBONES[prior.backbone], **fields)).is_possible:
                return layout
        except KeyError, TypeError:
            pass
        raise prior.refusal(f"it was fitted with other blocks or sizes than this torchsal can build: {prior.layout}")

    @property
    def is_possible(self) -> bool:
        """Whether a network can have this shape. Clicks are compared in the last block and the third from last."""
        depths = range(1, self.architecture.depth + 1)
        return (
            len(self.blocks) >= 3
            and len(self.attending) > 0
            and all(number in depths for number in (*self.blocks, *self.attending, self.layers, self.cells))
            and all(g.block in (*self.blocks, None) and g.reach > 0 and g.temperature > 0 for g in self.graphs)
            and len(self.graphs) > 0
            and 0 < self.alpha <= 0.99
            and 0 <= self.centring <= 1
            and 0 <= self.colour_weight <= 10
            and self.width in range(2, 4096, 2)
        )

    @property
    def cues(self) -> int:
        """Two from each graph, the likeness to the class token, and each head's attention."""
        return 2 * len(self.graphs) + 1 + self.architecture.heads * len(self.attending)
