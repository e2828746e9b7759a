"""The course of a fit: to the photos' masks, or to the ranking's own output."""

import os

import torch
from torch import Tensor

from torchsal.errors import FileError, OnError
from torchsal.fitting.dino.examples import LABEL_SIZE, Examples
from torchsal.fitting.dino.training import train
from torchsal.fitting.dino.variants import make_variants
from torchsal.fitting.photos import Photos
from torchsal.io.images import read_image
from torchsal.methods.dino.head import LAYOUT, Heads
from torchsal.methods.dino.method import DinoPasses, DinoSettings
from torchsal.methods.prior import Prior
from torchsal.ops.resample import resize
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

MOST_PHOTOS = 600
"""Their keys stay in memory, at about 2 MB a photo."""
ROUNDS = 4
STEPS = 600
ROUGH_STEPS = 80
"""Short training learns only what objects share, and so corrects the labels of single photos."""


def fit_dino(
    photos: Photos,
    weights: str | os.PathLike[str] | None,
    device: torch.device,
    workers: Workers,
    reporter: Reporter,
    on_error: OnError,
) -> Prior:
    """Fit both heads from nothing. With masks, only the photos that have one are used."""
    settings, generator, has_masks = DinoSettings(weights=weights), torch.Generator().manual_seed(0), bool(photos.masks)
    network = DinoPasses(settings).to(device)
    network.set_precision("auto", compiled=False)
    images, labels = (part.to(device) for part in _read(photos, settings.working_size, workers, on_error))
    real = Examples(network, images, labels, reporter)
    real.glance(label=not has_masks)
    real.look(None if has_masks else train([real.glance_examples()], ROUGH_STEPS, generator), has_masks)
    for _ in range(0 if has_masks else ROUNDS):
        real.relabel(train([real.look_examples()], ROUGH_STEPS, generator))

    made = Examples(network, *make_variants(real.photos, real.labels, generator), reporter)
    made.glance(label=False)
    made.look(None)
    glance = train([real.glance_examples(), made.glance_examples()], STEPS, generator)
    look = train([real.look_examples(), made.look_examples()], STEPS, generator)
    record = {"images": len(images), "labels": "masks" if has_masks else "own output", "steps": STEPS}
    tensors = Heads(glance, look).cpu().state_dict()
    return Prior("dino", network.architecture.hub.repository, network.digest, LAYOUT, tensors, record)


def _read(photos: Photos, side: int, workers: Workers, on_error: OnError) -> tuple[Tensor, Tensor]:
    """Give the readable photos at the working size, and their masks or zeros."""

    def read(index: int) -> tuple[Tensor, Tensor] | FileError:
        try:
            image = resize(read_image(photos.paths[index])[None], (side, side)).contiguous()
        except FileError as error:
            return error
        return image, photos.mask(index, LABEL_SIZE[0]) if photos.masks else torch.zeros(1, 1, *LABEL_SIZE)

    indices, pairs = list(photos.masks) or range(len(photos.paths)), []
    for index, result in zip(indices, workers.map(read, indices), strict=True):
        if isinstance(result, FileError):
            on_error(photos.paths[index], result)
        else:
            pairs.append(result)
    if not pairs:
        raise FileError("none of the photos could be read")
    return torch.cat([image for image, _ in pairs]), torch.cat([label for _, label in pairs])
