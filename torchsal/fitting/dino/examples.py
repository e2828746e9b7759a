"""Photos with their keys and their labels, and how the ranking makes those labels."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.colour import stretch_contrast
from torchsal.features.vit import DINO
from torchsal.methods.dino.head import WIDTH, Head
from torchsal.methods.dino.method import DinoPasses, choose_window
from torchsal.methods.dino.ranking import ALPHA, rank_patches, refine
from torchsal.ops.graph import as_grid, patch_affinity, patch_borders
from torchsal.ops.ranking import Ranker, border_prior, rescale
from torchsal.ops.resample import crop, resize, uncrop
from torchsal.runtime.progress import Reporter

LABEL_SIZE = 112, 112
LABEL_CUT = 0.48
"""With a higher cut objects shrink from round to round, and with a lower one they grow."""


class Examples:
    """Keeps the keys of both passes, so that the network runs only once on each photo.

    Args:
        network: Gives the keys.
        photos: (B, 3, S, S) uint8 at the working size.
        labels: (B, 1, *LABEL_SIZE) in [0, 1].
        reporter: Shows progress.
    """

    def __init__(self, network: DinoPasses, photos: Tensor, labels: Tensor, reporter: Reporter) -> None:
        self.network, self.photos, self.labels, self.reporter = network, photos, labels, reporter
        self.windows = labels.new_empty((len(photos), 4))
        self.glance_keys, self.look_keys = (
            labels.new_empty((len(photos), (side // DINO.patch) ** 2, 2 * WIDTH), dtype=torch.float16)
            for side, _ in (network.glance_size, network.look_size)
        )

    def glance(self, label: bool) -> None:
        """Find the whole photos' keys and, if asked, first labels from the network's attention."""
        for part, images in self._batches("glancing"):
            keys, attention = self.network.glance(images)
            self.glance_keys[part] = keys
            if label:
                self.labels[part] = resize(refine(rank_from_attention(keys, attention), images), LABEL_SIZE) > 0.5

    def look(self, head: Head | None, wide_too: bool = False) -> None:
        """Find the keys of a window around what the head finds, or around the labels if there is none.

        With `wide_too`, every second window is the whole photo, which shows the objects that masks leave out.
        """
        for part, images in self._batches("looking"):
            found = self.labels[part] if head is None else _rank(self.glance_keys[part], head, border_power=1)
            if wide_too:
                found = found.clone()
                found[1::2] = 1
            self.windows[part] = choose_window(found)
            self.look_keys[part] = self.network.look(self.network.zoom(images, self.windows[part]))

    def relabel(self, head: Head) -> None:
        """Replace the labels by what the look finds with this head."""
        for part, images in self._batches("relabelling"):
            nodes = _rank(self.look_keys[part], head, border_power=0.5)
            refined = refine(nodes, self.network.zoom(images, self.windows[part]))
            self.labels[part] = uncrop(refined, self.windows[part], LABEL_SIZE) > LABEL_CUT

    def glance_examples(self) -> tuple[Tensor, Tensor]:
        """Give the keys of each patch of the glance, and the share of it that is labelled."""
        return _by_patch(self.glance_keys, self.labels)

    def look_examples(self) -> tuple[Tensor, Tensor]:
        """Give the same for the look."""
        return _by_patch(self.look_keys, crop(self.labels, self.windows, (72, 72)))

    def _batches(self, action: str) -> Iterator[tuple[slice, Tensor]]:
        step = 4 if self.photos.is_cpu else 32
        for index in self.reporter.track(range(len(self.photos)), action):
            if index % step == 0:
                yield slice(index, index + step), stretch_contrast(self.photos[index : index + step] / 255)


def rank_from_attention(keys: Tensor, attention: Tensor) -> Tensor:
    """Rank with no prior, from the class token's attention and the borders. Returns (B, 1, √N, √N) in [0, 1]."""
    weights = patch_affinity(keys[..., -WIDTH:], reach=50)
    ranker = Ranker(weights, ALPHA)
    inside = border_prior(ranker.average(patch_borders(math.isqrt(keys.shape[1]), keys.device)))
    scores = rescale(ranker.average(rescale(attention.sqrt()))) * inside.square()
    ranker = Ranker(weights, 0.97)
    scores = rescale(ranker.average(scores > 0.8 * scores.mean(1, keepdim=True)))
    return as_grid(rescale(ranker.average(scores > 0.45))).float()


def _rank(keys: Tensor, head: Head, border_power: float) -> Tensor:
    keys = keys.float()
    # The borders overrule the prior here, or its mistakes on them would confirm themselves.
    return rank_patches(keys, head, head(keys).sigmoid(), border_power, spare_objects=False)["nodes"]


def _by_patch(keys: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return keys.flatten(0, 1), F.adaptive_avg_pool2d(labels, math.isqrt(keys.shape[1])).view(-1, 1)
