"""Show what hints add to a method, and what low contrast takes from it."""

import argparse

import numpy as np
import scipy.ndimage
import torch

import torchsal
from benchmarks.datasets import HEADLINE, figures, iou, load_pairs, print_row, read_dataset, score
from torchsal.ops.resample import to_bytes


def clicks(pairs, detect):
    """On the photos that score under .5, click once at the true mask's deepest point."""
    ious = []
    for photo, mask in pairs:
        if mask.any() and (before := iou(detect(photo[0]) > 0.5, mask)) < 0.5:
            depth = scipy.ndimage.distance_transform_edt(np.pad(mask[0], 1))[1:-1, 1:-1]
            click = np.unravel_index(depth.argmax(), depth.shape)[::-1]
            ious.append((before, iou(detect(photo[0], clicks=[click]) > 0.5, mask)))
    return f"IoU before and after one click, on {len(ious)} failures: {figures(np.mean(ious, axis=0))}"


def boxes(pairs, detect):
    """Give the box around the whole true mask."""
    ious = [iou(detect(photo[0], box=torchsal.salient_box(mask[0])) > 0.5, mask) for photo, mask in pairs if mask.any()]
    return f"IoU with the true box: {figures([np.mean(ious)])}"


def contrast(pairs, detect):
    """Scale each photo's distance from its own mean grey by a quarter."""
    dull = [(to_bytes(torch.lerp(photo.float().mean(), photo.float(), 0.25) / 255), mask) for photo, mask in pairs]
    results = [score(lambda photo: detect(photo[0])[None], given) for given in (pairs, dull)]
    return "at full and a quarter of the contrast: " + " and ".join(figures(r[k] for k in HEADLINE) for r in results)


def main():
    sections = {section.__name__: section for section in (clicks, boxes, contrast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--method")
    parser.add_argument("--prior")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    pairs = [pair for folder in arguments.datasets for pair in load_pairs(read_dataset(folder, arguments.step))]

    def detect(photo, **hints):
        return torchsal.detect(photo, arguments.method, prior=arguments.prior, **hints)

    print_row(sections[arguments.section](pairs, detect))


if __name__ == "__main__":
    main()
