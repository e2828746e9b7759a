"""Read a saliency data set, and score a model on it."""

from pathlib import Path

import torch

import torchsal
from torchsal import read_mask
from torchsal.io.finding import has_image_suffix, is_jpeg_name, walk
from torchsal.io.pairing import by_stem
from torchsal.runtime.devices import choose_device

HEADLINE = "max_f", "iou", "boundary_iou", "mae"


def read_dataset(folder, step=1):
    """List (photo, mask) paths, from folders such as `images/` and `masks/`, or from JPEGs beside their masks."""
    folder = Path(folder)
    images, masks = (next(filter(Path.is_dir, folder.glob(name)), folder) for name in ("*[iI]mage*", "*[mM]ask*"))
    truths = by_stem(masks)
    names = filter(is_jpeg_name if images == masks else has_image_suffix, walk(images))
    return [(images / name, truths[name.rpartition(".")[0]]) for name in names][::step]


def load_pairs(paths):
    for photo, mask in paths:
        yield torchsal.read_image(photo)[None], torch.from_numpy(read_mask(mask))[None]


def score(model, pairs):
    """Score a model's maps, rounded to 8 bits as they would be saved."""
    scores = torchsal.metrics.Accumulator()
    for photo, mask in pairs:
        scores.update(model(photo), mask)
    return scores.compute()


def on_best_device(method, **options):
    device = choose_device()
    model = torchsal.load(method, **options).to(device)
    return lambda photo, **keywords: model(photo.to(device), **keywords).cpu()


def variants(methods, vgg19=None, priors=("label-free", "supervised")):
    """Give each method's model by name, on the best device. A `dinov2` method comes with each prior."""
    models = {}
    for method in methods:
        for prior in priors if method.startswith("dinov2") else (None,):
            weights = vgg19 if method in ("paper", "paper-high") else None
            model = torchsal.load(method, prior=prior, weights=weights).to(choose_device())
            models[f"{method}, {prior}" if prior else method] = model
    return models


def iou(found, mask):
    return float((found & mask).sum() / (found | mask).sum().clamp(min=1))


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n|" + " --- |" * len(cells)) * header, flush=True)


def figures(values):
    return " / ".join(f"{value:.3f}".removeprefix("0") for value in values)
