"""Views of photos that a head has not been fitted to, each with its features and its objects."""

import random
from typing import NamedTuple

import scipy.ndimage
import torch
from torch import Tensor

import torchsal
from torchsal.errors import raise_error
from torchsal.fitting.photos import choose_photos
from torchsal.fitting.pictures import SIDE, Picture
from torchsal.ops.resample import crop, enclose, resize, resize_nearest, to_bytes, window_around
from torchsal.runtime.progress import Reporter

KINDS = {Picture.touching: 7, Picture.studio: 2, Picture.small_objects: 2, Picture.several: 1, Picture.far_away: 2}
PICTURES, WINDOWS = 0.3, 0.2
"""Their shares of the views. The rest are whole photos."""
SMALL_AREA = 0.07


class View(NamedTuple):
    tokens: Tensor
    """Standardised, in float16."""
    cues: Tensor
    colours: Tensor
    logits: Tensor
    label: Tensor
    ids: Tensor
    """A number for each object, on the logits' grid."""


def describe_views(model, images, masks, count):
    """Without masks, the model's own maps are the labels. With them, photos of small objects are preferred."""
    photos, rng = (
        choose_photos(images, masks, "auto", count // 3 if masks is None else 3 * count, raise_error),
        random.Random(1),
    )
    labelled = []
    for index in Reporter().track(list(photos.masks) or range(len(photos.paths)), "reading"):
        pixels = torchsal.read_image(photos.paths[index])[None]
        label = photos.mask(index, SIDE) if photos.masks else model(pixels, size=SIDE)
        if label.max() > 0.5:
            labelled.append(torch.cat([resize(pixels, (SIDE, SIDE)), to_bytes(label)], dim=1))
    # Drawing without replacement, by weight.
    order = sorted(labelled, key=lambda photo: rng.expovariate(1 / max(photo[:, 3].float().mean() / 255, SMALL_AREA)))

    views = []
    for index in Reporter().track(range(count), "describing"):
        photo, ids, kind = (order[index % len(order)] / 255).flip(-1), None, rng.random()
        if kind < PICTURES:
            picture = Picture(lambda: rng.choice(labelled) / 255, rng)
            rng.choices(list(KINDS), list(KINDS.values()))[0](picture)
            photo, ids = torch.cat([picture.pixels, picture.label], dim=1), picture.ids
        elif kind < PICTURES + WINDOWS or index >= len(order):
            window = window_around(enclose((photo[:, 3:] > 0.5).float()), rng.uniform(0.05, 0.6), 0.03, 0.4)
            photo = crop(photo, window, (SIDE, SIDE))
        views.append(_described(model.held(), photo[:, :3], photo[:, 3:], ids))
    return [view for view in views if view.ids.any()]


def _described(network, image, label, ids):
    features = network.encode(image)
    tokens = network.head.standardise(features.tokens)
    logits = network.head(tokens, features.cues)
    size = tuple(logits.shape[2:])
    label = resize(label, size)
    if ids is None or not ids.any():
        ids = torch.from_numpy(scipy.ndimage.label(label[0, 0] > 0.5, torch.ones(3, 3))[0])
    else:
        ids = resize_nearest(ids, size)[0, 0]
    return View(tokens.half(), features.cues, resize(features.images, size), logits, label, ids)
