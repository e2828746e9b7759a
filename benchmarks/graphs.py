"""Show how much the default's head leans on each graph, by giving every patch of a photo that graph's mean cues."""

import argparse
import functools

import torchsal
from benchmarks.datasets import figures, load_pairs, print_row, read_dataset, variants
from torchsal.methods.dinov2 import method as dinov2
from torchsal.methods.dinov2.patches import CUES, GRAPHS

RANKINGS = 2 * len(GRAPHS)
CHANGES = {"nothing": slice(0)} | {graph: slice(2 * i, 2 * i + 2) for i, graph in enumerate(GRAPHS)}
CHANGES |= {"all three graphs": slice(RANKINGS), "the class token's cues": slice(RANKINGS, CUES)}


def flattened(describe, columns, network, images):
    patches, ranks = describe(network, images)
    cues = patches.cues.clone()
    cues[..., columns] = cues[..., columns].mean(1, keepdim=True)
    return patches._replace(cues=cues), ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    with variants(["dinov2"]) as models:
        describe, scores = (
            dinov2.describe,
            {(c, name): torchsal.metrics.Accumulator() for c in CHANGES for name in models},
        )
        for photo, mask in load_pairs(p for folder in arguments.datasets for p in read_dataset(folder, arguments.step)):
            for (change, name), accumulator in scores.items():
                dinov2.describe = functools.partial(flattened, describe, CHANGES[change])
                accumulator.update(models[name](photo).maps, mask)
    print_row("Taken away: maxF / IoU", *models, header=True)
    for change in CHANGES:
        print_row(
            change, *(figures(scores[change, name].compute()[key] for key in ("max_f", "iou")) for name in models)
        )


if __name__ == "__main__":
    main()
