"""Fit the weights by which each method estimates its own IoU. They go into its `calibration`."""

import argparse
from unittest import mock

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

from benchmarks.datasets import figures, iou, load_pairs, print_row, read_dataset, variants
from torchsal.ops import confidence


def fit(measures, ious):
    """Logistic regression, with the true IoU as a soft label."""
    design = np.column_stack([np.ones(len(ious)), measures])

    def loss(weights):
        logits = design @ weights
        return np.mean(np.logaddexp(0, logits) - ious * logits) + 1e-4 * weights[1:] @ weights[1:]

    weights = scipy.optimize.minimize(loss, np.zeros(design.shape[1])).x
    return weights, scipy.special.expit(design @ weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help="ones that no prior saw the masks of")
    parser.add_argument("--methods", nargs="+", default=["dinov2"])
    parser.add_argument("--vgg19", help="by default from the hub")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    watched = mock.patch.object(confidence, "decidedness", side_effect=confidence.decidedness)
    with variants(arguments.methods, arguments.vgg19) as models, watched as decidedness:
        rows = {name: [] for name in models}
        for folder in arguments.datasets:
            for photo, mask in load_pairs(read_dataset(folder, arguments.step)):
                for name, predict in models.items():
                    found = predict(photo).maps.cpu() > 0.5
                    measures = decidedness.side_effect(*decidedness.call_args.args)[0].tolist()
                    rows[name] += [[*measures, iou(found, mask)]] * bool(found.any())
                    decidedness.reset_mock()
    print_row("Method", "calibration", "mean IoU / Spearman / mean error", header=True)
    for name, table in rows.items():
        ious = np.array(table)[:, -1]
        weights, estimates = fit(np.array(table)[:, :-1], ious)
        quality = ious.mean(), scipy.stats.spearmanr(estimates, ious)[0], np.abs(estimates - ious).mean()
        print_row(name, ", ".join(f"{weight:.2f}" for weight in weights), figures(quality))


if __name__ == "__main__":
    main()
