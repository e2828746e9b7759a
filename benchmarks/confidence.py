"""Fit the weights by which each method estimates its own IoU. They go into its `calibration`, or its prior's."""

import argparse

import scipy.stats
import torch

from benchmarks.datasets import figures, iou, load_pairs, print_row, read_dataset, variants
from torchsal.ops.confidence import calibrate
from torchsal.runtime.devices import choose_device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help="ones that no prior saw the masks of")
    parser.add_argument("--methods", nargs="+", default=["dinov2"])
    parser.add_argument("--priors", nargs="+", default=["label-free", "supervised"], help="for the dinov2 methods")
    parser.add_argument("--vgg19", help="by default from the hub")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    paths = [pair for folder in arguments.datasets for pair in read_dataset(folder, arguments.step)]
    print_row("Method", "calibration", "mean IoU / Spearman / mean error", header=True)
    for name, model in variants(arguments.methods, arguments.vgg19, arguments.priors).items():
        rows = []
        for photo, mask in load_pairs(paths):
            prepared = model.prepare(photo.to(choose_device()))
            output = model.forward_intermediates(prepared.working)
            if (found := model.finish(prepared, output.scores).cpu() > 0.5).any():
                rows.append([*output.measures[0].tolist(), iou(found, mask)])
        measures, ious = torch.tensor(rows)[:, :-1], torch.tensor(rows)[:, -1]
        weights = model.held().calibration
        # Each round holds to its start, which suits a handful of photos and not hundreds.
        for _ in range(3):
            weights = calibrate(measures, ious, weights)
        estimates = (weights[0] + measures @ torch.tensor(weights[1:])).sigmoid()
        quality = ious.mean(), scipy.stats.spearmanr(estimates, ious)[0], (estimates - ious).abs().mean()
        print_row(name, ", ".join(f"{weight:.2f}" for weight in weights), figures(quality))


if __name__ == "__main__":
    main()
