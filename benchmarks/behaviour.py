"""Show what hints add to a method, and what low contrast takes from it."""

import argparse

import numpy as np
import scipy.ndimage
import torch

import torchsal
from benchmarks.datasets import HEADLINE, figures, iou, load_pairs, print_row, read_dataset, score
from torchsal.inference.hints import Hints
from torchsal.inference.models import cached_predictor
from torchsal.inference.prompting import Prompter
from torchsal.io.images import Photo
from torchsal.ops.resample import to_bytes
from torchsal.runtime.devices import choose_device


def deepest_point(region):
    """Give the x and y within the largest part of a region that is farthest from its edge, and that part."""
    ids = scipy.ndimage.label(region, np.ones((3, 3)))[0]
    largest = ids == np.bincount(ids.ravel(), minlength=2)[1:].argmax() + 1
    depths = scipy.ndimage.distance_transform_edt(np.pad(largest, 1))[1:-1, 1:-1]
    return np.unravel_index(depths.argmax(), depths.shape)[::-1], largest


def clicking(prompter, truth, rounds):
    """Click at the deepest point of the largest error, again and again. Yield the clicks so far, and their IoU."""
    found, given = np.zeros_like(truth), []
    for _ in range(rounds):
        errors = [(*deepest_point(truth & ~found), 1), (*deepest_point(found & ~truth), 0)]
        point, region, is_positive = max(errors, key=lambda error: error[1].sum())
        given = given + [(*map(int, point), is_positive)] * bool(region.any())
        found = np.asarray(prompter.result(Hints.of(given)).levels) > 127
        yield given, (found & truth).sum() / (found | truth).sum()


def clicks(pairs, detect, rounds=3):
    """Ask for each photo's largest true object."""
    asked = ((detect.prompter(photo[0]), deepest_point(mask[0].numpy())[1]) for photo, mask in pairs if mask.any())
    ious = [score for prompter, truth in asked for _, score in clicking(prompter, truth, rounds)]
    ious = np.reshape(ious, (-1, rounds))
    losses = (np.diff(ious) < -0.05).mean()
    return f"IoU after 1 to {rounds} clicks: {figures(ious.mean(0))}; {losses:.1%} of further clicks lose over .05"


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

    device = choose_device()
    predictor = cached_predictor(arguments.method, device, {"prior": arguments.prior})
    detect.prompter = lambda photo: Prompter(predictor, device, Photo(photo))
    print_row(sections[arguments.section](pairs, detect))


if __name__ == "__main__":
    main()
