"""Print the paper's Table 2 for every method, beside the paper's own figures."""

import argparse
from pathlib import Path
from unittest import mock

import torch

import torchsal
from benchmarks.datasets import figures, load_pairs, on_best_device, print_row, read_dataset
from torchsal.features.vgg import VGG

# P, R, F and AUC, from Table 2 of Electronics 12(2):449.
PUBLISHED = {
    "MSRA": {
        "paper": (0.8517, 0.8174, 0.8435, 0.9636),
        "mfmr": (0.8487, 0.7905, 0.8346, 0.9527),
        "mr": (0.8445, 0.7569, 0.8225, 0.9388),
        "sr": (0.4581, 0.3172, 0.4155, 0.6982),
        "ft": (0.4976, 0.4413, 0.4834, 0.7306),
    },
    "ECSSD": {
        "paper": (0.8108, 0.7229, 0.7886, 0.9382),
        "mfmr": (0.7829, 0.6770, 0.7556, 0.9152),
        "mr": (0.7675, 0.6447, 0.7352, 0.7412),
        "sr": (0.3955, 0.2554, 0.3511, 0.4794),
        "ft": (0.4204, 0.2927, 0.3820, 0.6048),
    },
    "OMRON": {
        "paper": (0.5515, 0.6878, 0.5779, 0.8883),
        "mfmr": (0.5578, 0.6511, 0.5769, 0.8699),
        "mr": (0.5512, 0.6242, 0.5665, 0.8509),
        "sr": (0.2608, 0.3214, 0.2727, 0.6623),
        "ft": (0.3131, 0.3406, 0.3191, 0.6285),
    },
    "SOD": {
        "paper": (0.7273, 0.5380, 0.6721, 0.8450),
        "mfmr": (0.7023, 0.4925, 0.6395, 0.8140),
        "mr": (0.6911, 0.4792, 0.6271, 0.6571),
        "sr": (0.4701, 0.2967, 0.4142, 0.4844),
        "ft": (0.4598, 0.2642, 0.3927, 0.7999),
    },
}
METHODS = "paper", "paper-high", "paper-low", "mfmr", "mr", "sr", "ft"
ABLATIONS = [
    {"pca": "none"},
    {"pca": "lowrank"},
    {"superpixels": "fast-slic"},
    {"backbone": "vgg16", "weights": None},
]


def shared_passes(owner, name):
    """Patch a function of a network and images, so that models with the same network share their latest passes."""
    function, recent = getattr(owner, name), []

    def shared(network, images):
        alike = (result for digest, seen, result in recent if digest == network.digest and torch.equal(seen, images))
        result = next(alike, None) or function(network, images)
        recent[:] = (network.digest, images, result), *recent[:1]
        return result

    return mock.patch.object(owner, name, shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, help="with images/ and masks/, or with both in one folder")
    parser.add_argument("--weights", help="VGG19's; by default from the hub")
    parser.add_argument("--methods", nargs="*", default=METHODS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--ablations", action="store_true", help="also vary the paper's method")
    arguments = parser.parse_args()

    runs = [(method, {}) for method in arguments.methods] + [("paper", o) for o in ABLATIONS if arguments.ablations]
    given = {"weights": arguments.weights, "precision": arguments.precision}
    models = [on_best_device(m, **(given if m in ("paper", "paper-high") else {}) | options) for m, options in runs]
    print_row("Data set", "method", "P / R / F / AUC", "published", "maxF / IoU / MAE", header=True)
    for folder in arguments.datasets:
        accumulators = [torchsal.metrics.Accumulator() for _ in runs]
        with shared_passes(VGG, "forward"):
            for photo, mask in load_pairs(read_dataset(folder)):
                for model, accumulator in zip(models, accumulators, strict=True):
                    accumulator.update(model(photo), mask)
        published = next((table for name, table in PUBLISHED.items() if name in folder.name.upper()), {})
        for (method, options), scores in zip(runs, (a.compute() for a in accumulators), strict=True):
            print_row(
                folder.name,
                " ".join([method, *(f"{name}={value}" for name, value in options.items() if value)]),
                figures(scores[name] for name in ("precision", "recall", "f_measure", "auc")),
                figures(() if options else published.get(method, ())),
                figures(scores[name] for name in ("max_f", "iou", "mae")),
            )


if __name__ == "__main__":
    main()
