"""Keep a clip's logits steady, by ranking them across frames."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.graph import as_grid
from torchsal.ops.resample import resize
from torchsal.ops.temporal import NEIGHBOURS, Links, rank_over_links

# These were tuned on ten clips of DAVIS 2016.
STEPS = 1, 2, 4, 8
"""A frame is linked to those this many before and after it."""
LOOKAHEAD = 8
"""A frame waits for this many later ones. It is a multiple of the frames that are added at once."""
TEMPERATURE, ALPHA, ROUNDS = 0.06, 0.96, 8
LEAST_LIKENESS = 0.6
"""A patch with no better match in other frames, as across a cut, is left as its own frame has it."""
MOST_LOGIT = 10.0
"""Logits are clipped here, so that a very sure frame does not outvote the others."""


@dataclass
class _Frame:
    units: Tensor
    values: Tensor
    """(N,): each patch's mean logit."""
    alone: Tensor
    """Those ranked within this frame."""
    links: dict[int, Links] = field(default_factory=dict)
    """By the other frame's distance, which is negative for an earlier one."""
    ranked: Tensor | None = None


class Steadier:
    """Takes frames in order, and gives what to add to each one's logits, a few frames later."""

    def __init__(self) -> None:
        self.settled: list[_Frame] = []
        self.waiting: list[_Frame] = []

    def add(self, units: Tensor, logits: Tensor) -> None:
        """Take some frames' (B, N, C) unit features and (B, 1, h, w) logits."""
        self.size = logits.shape[2], logits.shape[3]
        cells = logits.shape[-1] // round(units.shape[1] ** 0.5)
        values = F.avg_pool2d(logits.clamp(-MOST_LOGIT, MOST_LOGIT), cells).flatten(1)
        likeness, patches = Links.of(units @ units.mT)
        patches = patches + units.shape[1] * torch.arange(len(units), device=units.device)[:, None, None]
        alone = rank_over_links(values, values[:0], (likeness / TEMPERATURE).softmax(-1), patches, ALPHA, ROUNDS)
        for frame in (_Frame(*fields) for fields in zip(units, values, alone, strict=True)):
            earlier = self.settled + self.waiting
            for step in (step for step in STEPS if step <= len(earlier)):
                frame.links[-step] = Links.of(likeness := frame.units @ earlier[-step].units.T)
                if earlier[-step].ranked is None:
                    earlier[-step].links[step] = Links.of(likeness.T.contiguous())
            self.waiting.append(frame)

    def take(self, is_last: bool) -> Tensor | None:
        """Give the (T, 1, h, w) offsets of the frames that have waited long enough, if any have."""
        if (count := len(self.waiting) - (0 if is_last else LOOKAHEAD)) <= 0:
            return None
        alone, values = (torch.stack([getattr(frame, name) for frame in self.waiting]) for name in ("alone", "values"))
        fixed = torch.stack([*alone, *(frame.ranked for frame in self.settled if frame.ranked is not None)])
        ranked = rank_over_links(values, fixed, *self._graph(len(fixed)), ALPHA, ROUNDS)[:count]
        for frame, scores in zip(self.waiting, ranked, strict=False):
            frame.ranked, frame.links = scores, {}
        self.settled, self.waiting = (self.settled + self.waiting[:count])[-max(STEPS) :], self.waiting[count:]
        # Ranking blurs, and it does so as much within a frame, so the difference keeps the head's detail.
        return resize(as_grid((ranked - alone[:count])[..., None]), self.size)

    def _graph(self, first_row: int) -> tuple[Tensor, Tensor]:
        """Give the weights and patches of the waiting frames, whose scores start at some row."""
        like, rows = self.waiting[0].values, []
        own = torch.arange(len(like), device=like.device)[:, None]
        missing = Links(like.new_full((len(like), NEIGHBOURS), -1), own.expand(-1, NEIGHBOURS))
        for row, frame in enumerate(self.waiting):
            parts = [Links(like.new_full((len(like), 1), LEAST_LIKENESS), own + row * len(like))]
            for step in (*STEPS, *(-step for step in STEPS)):
                likeness, patches = frame.links.get(step, missing)
                parts.append(Links(likeness, patches + (first_row + row + step * (step in frame.links)) * len(like)))
            rows.append([torch.cat(columns, dim=1) for columns in zip(*parts, strict=True)])
        likeness, patches = (torch.stack(columns) for columns in zip(*rows, strict=True))
        return (likeness / TEMPERATURE).softmax(-1), patches
