"""Score methods and priors on data sets: their maps, their confidence, their objects and their crops."""

import argparse
from pathlib import Path

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import box_iou

import torchsal
from benchmarks.datasets import HEADLINE, figures, iou, load_pairs, print_row, read_dataset, variants
from torchsal.inference.objects import objects_in
from torchsal.inference.results import Result
from torchsal.ops.resample import to_bytes
from torchsal.runtime.devices import choose_device

SHAPES = {"square": (1, 1), "9:16": (16, 9)}


class Tally:
    """What one model did on one data set."""

    def __init__(self, more):
        self.scores, self.more = torchsal.metrics.Accumulator(), more
        self.photos, self.first_boxes, self.several, self.kept = [], [], [], []

    def add(self, saliency, confidence, mask):
        self.scores.update(saliency[None], mask[None])
        self.photos.append((confidence, iou(saliency > 0.5, mask)))
        if not self.more or not mask.any():
            return
        found, true = (boxes(Result(Image.fromarray(to_bytes(m).numpy()), 1.0)) for m in (saliency, mask))
        overlaps = box_iou(found, true) >= 0.5
        self.first_boxes.append(bool(overlaps[:1].any()))
        if len(true) > 1:
            self.several.append((min(overlaps.any(0).sum(), overlaps.any(1).sum()), len(found), len(true)))
        self.kept.append([shares_kept(saliency, mask, shape) for shape in SHAPES.values()])

    def report(self):
        confidence, ious = np.array(self.photos).T
        lowest, failed = confidence <= np.quantile(confidence, 0.2), ious < 0.5
        matched, found, true = np.sum(self.several or [(0, 0, 0)], axis=0)
        crops = "; ".join(f"{name} {figures(kept)}" for name, kept in zip(SHAPES, np.mean(self.kept, 0), strict=True))
        return [
            figures(
                [scipy.stats.spearmanr(confidence, ious)[0], lowest[failed].mean(), np.abs(confidence - ious).mean()]
            ),
            figures([np.mean(self.first_boxes)]),
            f"{figures([matched / max(found, 1), matched / max(true, 1)])} ({len(self.several)} photos)",
            crops,
        ]


def boxes(result):
    return torch.tensor([found.box for found in objects_in(result).objects]).view(-1, 4)


def shares_kept(saliency, mask, shape):
    """Give the share of a mask that `smart_crop`, the centre crop and the best window keep."""
    scale = min(side / part for side, part in zip(mask.shape, shape, strict=True))
    size = [round(part * scale) for part in shape]
    kept = [torchsal.smart_crop(mask[None].float(), guide, size)[0].sum() for guide in (saliency, saliency * 0)]
    sums = F.pad(mask.cumsum(0).cumsum(1), (1, 0, 1, 0))
    bands = sums[size[0] :] - sums[: -size[0]]
    return [min(float(area / mask.sum()), 1) for area in (*kept, (bands[:, size[1] :] - bands[:, : -size[1]]).max())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", default=["dinov2"])
    parser.add_argument("--priors", nargs="+", default=["label-free", "supervised"], help="for the dinov2 methods")
    parser.add_argument("--more", action="store_true", help="also judge confidence, objects and crops")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    more = [
        "Spearman / failures in the lowest fifth / mean error",
        "first box right",
        "several: P / R",
        "smart / centre / best",
    ]
    print_row("Data set", "method", "maxF / IoU / bIoU / MAE", *more * arguments.more, header=True)
    models, device = variants(arguments.methods, priors=arguments.priors), choose_device()
    for folder in arguments.datasets:
        tallies = {name: Tally(arguments.more) for name in models}
        for photo, mask in load_pairs(read_dataset(folder, arguments.step)):
            for name, model in models.items():
                maps, confidence = model.predict(photo.to(device))
                tallies[name].add(maps[0, 0].cpu(), float(confidence), mask[0])
        for name, tally in tallies.items():
            scores = figures(tally.scores.compute()[key] for key in HEADLINE)
            print_row(folder.name, name, scores, *(tally.report() if arguments.more else ()))


if __name__ == "__main__":
    main()
