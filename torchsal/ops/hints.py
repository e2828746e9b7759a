"""Let a user choose the object, with clicks or a box."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchsal.errors import require
from torchsal.ops.ranking import Ranker, share_of_best
from torchsal.ops.refine import dilate
from torchsal.ops.resample import enclose, inside, pool_to, widen

Point = Sequence[float]

BOX_MARGIN = 0.15
"""A method sees a box with this share of its extent around it, to have some background."""
_SAME_OBJECT = 0.08
"""Below this share of the best ranking from a click, a node's own score fades out."""
_RIM = 0.015
"""As a share of the side: how far beside its object a click may lie, and how much of an object's soft rim is kept."""


class Prompts(NamedTuple):
    """Hints, told apart."""

    clicks: Tensor
    """(B, 2, H, W): the positive clicks, and the negative ones."""
    in_box: Tensor
    """(B, 1, H, W), which is all ones with no box."""
    has_click: Tensor
    """(B, 1, 1, 1) bool: whether there is a positive click."""

    @classmethod
    def of(cls, hints: Tensor) -> Prompts:
        """Split (B, 2, H, W) hints for the object and for the background."""
        in_box = inside(hinted_box(-hints[:, 1:]), (hints.shape[2], hints.shape[3]))
        return cls(hints * in_box, in_box, hints[:, :1].amax((2, 3), keepdim=True) > 0)


def make_hints(
    size: Sequence[int],
    clicks: Sequence[Point] = (),
    background: Sequence[Point] = (),
    box: Sequence[float] | None = None,
) -> Tensor:
    """Make one image's `hints`. Join several with `torch.cat`.

    Args:
        size: The image's height and width.
        clicks: (x, y) pixels on the wanted object.
        background: (x, y) pixels off it.
        box: Left, top, right and bottom, in pixels. All outside it is background.

    Returns:
        (1, 1, H, W) float32: 1 on the object, -1 off it, and 0 where nothing is said.

    Example:
        >>> make_hints((1, 5), clicks=[(2, 0)], box=(1, 0, 4, 1))
        tensor([[[[-1.,  0.,  1.,  0., -1.]]]])
    """
    require_pixels([*clicks, *background], box)
    return draw_hints(size, clicks, background, box)


def require_pixels(clicks: Sequence[Point], box: Sequence[float] | None) -> None:
    """Refuse coordinates that are fractions of the image's sides, as YOLO and many other tools write them."""
    for name, values in (
        ("clicks", [value for click in clicks for value in click[:2]]),
        ("box", () if box is None else box),
    ):
        require(
            not (any(values) and all(0 <= value <= 1 for value in values)),
            f"all coordinates of the {name} lie within 0..1: give pixels, not fractions of the width and height",
        )


def draw_hints(
    size: Sequence[int], clicks: Sequence[Point], background: Sequence[Point], box: Sequence[float] | None
) -> Tensor:
    """Do as `make_hints`, for coordinates that are known to be pixels."""
    height, width = size
    hints = torch.zeros(height, width)
    if box is not None:
        left, top, right, bottom = (max(round(float(side)), 0) for side in box)
        require(left < min(right, width) and top < min(bottom, height), f"the box {tuple(box)} holds no pixel")
        hints.fill_(-1)[top:bottom, left:right] = 0
    for sign, points in (-1, background), (1, clicks):
        for x, y in points:
            require(0 <= x < width and 0 <= y < height, f"the click ({x}, {y}) is outside the {width} x {height} image")
            hints[int(y), int(x)] = sign
    return hints[None, None]


def split_hints(hints: Tensor) -> Tensor:
    """Turn (B, 1, H, W) signed hints into (B, 2, H, W), for the object and for the background."""
    return torch.cat([hints, -hints], dim=1).clamp(0, 1)


def hinted_box(hints: Tensor) -> Tensor:
    """Give the (B, 4) box, as fractions, outside which (B, 1, h, w) signed hints mark everything as background."""
    return enclose((hints > -1).float())


def hinted_window(hints: Tensor) -> Tensor:
    """Give `hinted_box` with the margin that lets a method see the object against its background."""
    return widen(hinted_box(hints), BOX_MARGIN)


def spread_clicks(rank: Callable[[Tensor], Tensor], seeds: Tensor, focus: float = 1) -> Tensor:
    """Rank from (B, N, K) seeds in [0, 1] to the whole objects under them, each column as shares of its best.

    Args:
        rank: Gives each node a weighted mean of the seeds.
        seeds: The clicks.
        focus: A higher power keeps the ranking closer to them, as a graph of mere colours needs.
    """
    # Seeds score far above the rest, so closeness is measured against the best of the rest.
    part = torch.maximum(share_of_best(rank(seeds) * (seeds == 0)), seeds)
    # A click reaches only the part under it. Ranking again from that part reaches the whole object.
    return share_of_best(rank(part.clamp(max=0.5) ** focus))


def steer(ranker: Ranker, scores: Tensor, marks: Tensor) -> Tensor:
    """Rank from the hints as seeds: raise the scores of what ranks close to the object's, and lower the rest's.

    Args:
        ranker: The image's graph.
        scores: (B, N, 1) in [0, 1], what the method would take as salient.
        marks: (B, N, 2), each node's share of object hints and of background hints. With none, nothing changes.

    Returns:
        (B, N, 1) scores in [0, 1].
    """
    seeds = _as_seeds(marks)
    near, far = spread_clicks(ranker.average, seeds, focus=2).split(1, dim=-1)
    wanted, unwanted = seeds.split(1, dim=-1)
    related = torch.where(wanted.amax(1, keepdim=True) > 0, (near / _SAME_OBJECT).clamp(max=1), 1)
    kept = torch.maximum(scores * related, near) * (1 - torch.maximum(unwanted, far - near))
    return torch.maximum(kept, wanted)


def impose(scores: Tensor, marks: Tensor) -> Tensor:
    """Give the hinted nodes the scores that the hints say. The arguments are those of `steer`."""
    wanted, unwanted = _as_seeds(marks).split(1, dim=-1)
    return torch.maximum(scores * (1 - unwanted), wanted)


def keep_clicked(scores: Tensor, hints: Tensor) -> Tensor:
    """Where (B, 2, H, W) hints have positive clicks, keep only the regions of (B, 1, h, w) scores that hold one."""
    clicks, is_salient = pool_to(hints[:, :1], (scores.shape[2], scores.shape[3])), scores > 0.5
    rim = math.ceil(_RIM * scores.shape[3])
    kept = connected_to(is_salient, dilate(clicks, rim) > 0)
    # The soft rim stays, but no part of a neighbour that lies in it.
    kept = kept | (dilate(kept.float(), rim) > 0) & ~is_salient
    return scores * (kept | (clicks.amax((2, 3), keepdim=True) == 0))


def _as_seeds(marks: Tensor) -> Tensor:
    """A click fills little of its node, so shares count against the image's largest."""
    wanted, unwanted = share_of_best(marks.double()).split(1, dim=-1)
    return torch.cat([wanted, unwanted * (1 - wanted)], dim=-1)


def connected_to(regions: Tensor, seeds: Tensor, rounds: int = 6) -> Tensor:
    """Flood (B, 1, H, W) bool regions from their bool seeds. Each round follows a path along a row and a column."""
    reached = seeds & regions
    runs = [((~regions).cumsum(dim), dim) for dim in (2, 3)]
    for _ in range(rounds):
        for run, dim in runs:
            # The pixels of one unbroken run have passed the same number of gaps.
            shape = [side + (axis == dim) for axis, side in enumerate(run.shape)]
            seeded = run.new_zeros(shape).scatter_add_(dim, run, reached.long())
            reached = (seeded.gather(dim, run) > 0) & regions
    return reached
