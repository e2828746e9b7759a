"""Show what a few masks or corrections add on one narrow kind of photo, and what they cost on others."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torchsal
from benchmarks.behaviour import clicking
from benchmarks.datasets import HEADLINE, figures, load_pairs, print_row, read_dataset, score
from benchmarks.timing import run_python
from torchsal.fitting.photos import sample_evenly
from torchsal.inference.models import cached_predictor
from torchsal.inference.prompting import Prompter
from torchsal.io.images import read_photo
from torchsal.runtime.devices import choose_device

MOST_CLICKS = 5


def correct(pairs, folder):
    """Make a labels folder as a person would in `review`, who keeps the best of their first few clicks."""
    device, lines = choose_device(), []
    for photo, mask in pairs:
        prompter = Prompter(cached_predictor(None, device, {}), device, read_photo(photo))
        clicks, _ = max(clicking(prompter, torchsal.read_mask(mask), MOST_CLICKS), key=lambda state: state[1])
        lines.append(json.dumps({"photo": photo.name, "clicks": clicks}))
    (hints := folder / "hints.jsonl").write_text("\n".join(lines))
    photos = (photo for photo, _ in pairs)
    run_python("-m", "torchsal", "detect", *photos, "-o", folder / "labels", "--save", "objects", "--hints", hints)
    return folder / "labels"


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
    with tempfile.TemporaryDirectory() as folder:
        labels, start = correct(sample_evenly(narrow[::2], count), Path(folder)), time.perf_counter()
        prior = torchsal.fit(labels)
        show(f"{count} corrections", prior, f"{time.perf_counter() - start:.0f}")


if __name__ == "__main__":
    main()
