"""Show what a few masks add on one narrow kind of photo, and what they cost on others."""

import argparse
import time

import torchsal
from benchmarks.datasets import HEADLINE, figures, load_pairs, print_row, read_dataset, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("prefix", help="of the names of the narrow kind. Every second one is kept for scoring")
    parser.add_argument("others", help="a data set of other kinds, of which every fourth photo is scored")
    parser.add_argument("--counts", type=int, nargs="+", default=[4, 30])
    arguments = parser.parse_args()
    narrow = [pair for pair in read_dataset(arguments.dataset) if pair[0].name.startswith(arguments.prefix)]
    tests = [list(load_pairs(paths)) for paths in (narrow[1::2], read_dataset(arguments.others, 4))]

    def show(name, prior, seconds=""):
        scores = [score(torchsal.load(prior=prior), pairs) for pairs in tests]
        print_row(name, *(figures(result[key] for key in HEADLINE) for result in scores), seconds)

    print_row(
        "maxF / IoU / bIoU / MAE", f"{len(tests[0])} others of the kind", "other kinds", "seconds to fit", header=True
    )
    show("supervised, as shipped", "supervised")
    photos, masks = [photo for photo, _ in narrow[::2]], narrow[0][1].rpartition("/")[0]
    for count in arguments.counts:
        start = time.perf_counter()
        prior = torchsal.fit(photos, masks, max_images=count)
        show(f"{count} masks", prior, f"{time.perf_counter() - start:.0f}")


if __name__ == "__main__":
    main()
