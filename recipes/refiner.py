"""Fit a new refiner for a prior: on drawn outlines alone, and then on those and on real crops.

Without --masks, no person's label is involved.
"""

import argparse
import copy
import dataclasses
import functools
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F

import torchsal
from recipes.crops import Crops, drawn_crops, real_crops, with_echoes
from recipes.training import optimise
from torchsal.errors import raise_error
from torchsal.features.network import network_dtype
from torchsal.fitting.photos import choose_photos
from torchsal.methods.dinov2.refiner import WORKING_SIZE, Refiner
from torchsal.methods.prior import find_prior
from torchsal.ops.resample import to_bytes
from torchsal.runtime.progress import Reporter

BATCH = 32
REAL_WITH_MASKS, REAL_WITHOUT = 8, 4
"""How many crops of a batch are real. Masks are too loose to teach a finger, and a head's own verdict more so."""
LABEL_FREE_GAIN = 0.6
"""Tuned on tuning-wide and tuning-things."""
L1_WEIGHT = 2.0
"""Cross-entropy alone hedges with a grey rim, where a cutout needs a decision."""


def losses(refiner, sources):
    """Each source gives some `Crops` from a `random.Random`."""
    rng, dtype = Random(0), network_dtype("auto", torch.device("cpu"))
    while True:
        crops = Crops(*map(torch.cat, zip(*(source(rng) for source in sources), strict=True)))
        with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            logits = refiner(crops.images, crops.logits, crops.later_pass)
        errors = F.binary_cross_entropy_with_logits(logits, crops.alpha, reduction="none")
        yield ((errors + L1_WEIGHT * (logits.sigmoid() - crops.alpha).abs()) * crops.weight).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the prior, with its new refiner")
    parser.add_argument("--prior", required=True)
    parser.add_argument("--masks")
    parser.add_argument("--max-images", type=int, default=2640, help="they stay in memory, at 0.6 MB each")
    parser.add_argument("--steps", type=int, nargs=2, default=[12_000, 13_000], help="of the two stages")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    prior = find_prior(arguments.prior, "dinov2")
    model, chosen = (
        torchsal.load(prior=prior),
        choose_photos(arguments.images, arguments.masks, "auto", arguments.max_images, raise_error),
    )
    indices = list(chosen.masks) or range(len(chosen.paths))
    photos = torch.cat([model.shrink(torchsal.read_image(chosen.paths[index])[None]) for index in indices])
    masks = torch.cat([to_bytes(chosen.mask(index, WORKING_SIZE)) for index in indices]) if chosen.masks else None
    with torch.no_grad():
        batches = Reporter().track(photos.split(4), "running the head", unit="batches")
        logits = torch.cat([model.held().decode(model.held().encode(batch / 255)).logits for batch in batches])

    refiner, real = Refiner(), REAL_WITHOUT if masks is None else REAL_WITH_MASKS
    for weight in refiner.out.parameters():
        torch.nn.init.zeros_(weight)

    def drawn(count):
        return with_echoes(functools.partial(drawn_crops, photos, count // 2))

    optimise(refiner, losses(refiner, [drawn(BATCH)]), arguments.steps[0], 0.02)
    first = copy.deepcopy(refiner.state_dict())
    sources = drawn(BATCH - real), functools.partial(real_crops, photos, masks, logits, real)
    optimise(refiner, losses(refiner, sources), arguments.steps[1], 0.01)
    weights = refiner.state_dict()
    if masks is None:
        # The head's own verdict keeps doubtful regions whole, but in full it also teaches blunt outlines.
        weights = {name: first[name].lerp(weight, 0.5) for name, weight in weights.items()}
        weights["head_gain"].fill_(LABEL_FREE_GAIN)
    dataclasses.replace(prior, refiner=weights).save(arguments.output)


if __name__ == "__main__":
    main()
