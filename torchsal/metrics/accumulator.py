"""From single images' scores to a data set's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import require
from torchsal.io.truth import MaskKind
from torchsal.metrics.scores import CURVES, f_measure, score


def summarise(scores: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the reported figures, from `score`'s result for each image or from its mean over a data set."""
    recall, false_positives = (F.pad(scores[name], (0, 1)) for name in ("recall_curve", "false_positive_curve"))
    return {
        "precision": scores["precision"],
        "recall": scores["recall"],
        "f_measure": f_measure(scores["precision"], scores["recall"]),
        "auc": torch.trapezoid(recall.flip(-1), false_positives.flip(-1)),
        "max_f": scores["f_curve"].amax(-1),
        "mean_f": scores["f_curve"].mean(-1),
        "e_measure": scores["e_curve"].mean(-1),
        "max_e": scores["e_curve"].amax(-1),
    } | {
        name: scores[name]
        for name in ("mae", "iou", "s_measure", "weighted_f", "adaptive_f", "adaptive_e", "boundary_iou")
    }


class Accumulator:
    """Sums scores over a validation loop, on the maps' device, in constant memory.

    Example:
        >>> accumulator = Accumulator()
        >>> accumulator.update(torch.tensor([[[1.0, 0.0]]]), torch.tensor([[[True, False]]]))
        >>> accumulator.compute()["mae"]
        0.0
    """

    def __init__(self, rescale: bool = False, mask_kind: MaskKind = "auto") -> None:
        self.rescale, self.mask_kind = rescale, mask_kind
        self.count = 0
        self.totals: dict[str, Tensor] = {}

    def update(self, maps: Tensor, masks: Tensor) -> None:
        """Score a batch, as `score` does, and add it."""
        self.add(score(maps, masks, self.rescale, self.mask_kind))

    def add(self, scores: dict[str, Tensor]) -> None:
        """Add what `score` gave."""
        self.count += len(scores["mae"])
        self.totals = {name: values.sum(0) + self.totals.get(name, 0) for name, values in scores.items()}

    def compute(self) -> dict[str, float]:
        """Give the figures for all images so far."""
        return {name: float(value) for name, value in summarise(self._means()).items()}

    def curves(self) -> dict[str, Tensor]:
        """Give the mean curves, each with one value for each threshold from 0 to 255."""
        return {name: mean for name, mean in self._means().items() if name in CURVES}

    def _means(self) -> dict[str, Tensor]:
        require(self.count > 0, "no maps have been scored yet")
        return {name: total / self.count for name, total in self.totals.items()}
