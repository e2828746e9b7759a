"""Fit a click decoder for a prior, on rounds in which a simulated person clicks at the largest error.

As in RITM (Sofiiuk et al., 2022), many photos are in play at once and keep their clicks from step to step, so a round
costs no extra pass. Without --masks, no person's label is involved.
"""

import argparse
import dataclasses
import math
from random import Random

import numpy as np
import scipy.ndimage
import torch
import torch.nn.functional as F

import torchsal
from recipes.training import optimise
from recipes.views import describe_views
from torchsal.fitting.training import segmentation_loss
from torchsal.methods.dinov2.clicks import CELLS, ClickDecoder, Scene
from torchsal.methods.prior import find_prior
from torchsal.ops.graph import as_grid
from torchsal.ops.hints import Prompts
from torchsal.ops.resample import resize

BATCH, IN_PLAY, RATE = 8, 96, 0.01
QUITTING = 0.22
"""How often a person stops after a round."""
EDITED, OVERLOOKED, REMOVING = 0.4, 0.12, 0.12
"""How often the person wants a part more or less than the label has; how often the head has missed the object; and
how often they start by clicking away what they do not want."""
TELLING_APART = 0.35
"""How often they also click off each other object at once, as asking for objects apart does."""
SETBACK_WEIGHT = 3.0
"""A round that loses IoU costs this much more. Whoever corrects one place expects the rest to stay."""


class Episode:
    """One person's clicks towards one target."""

    def __init__(self, view, network, rng):
        self.view, self.network, self.rng = view, network, rng
        self.scene = Scene.of(view.tokens.float(), view.colours, view.logits)
        self.clicks, self.offset, self.iou = torch.zeros(1, 2, *view.ids.shape), 0, 0.0
        areas = view.ids.flatten().long().bincount()[1:].float()
        chosen = rng.choices(range(1, len(areas) + 1), areas.tolist(), k=rng.choice([1] * 7 + [2]))
        wanted = torch.isin(view.ids, torch.tensor(chosen))
        if removing := rng.random() < REMOVING:
            wanted = (view.ids > 0) & (~wanted if areas.count_nonzero() > len(chosen) else True)
        # A soft rim belongs to the object that it touches.
        self.target = view.label * (wanted | (F.max_pool2d(wanted[None].float(), 3, 1, 1) > 0) & (view.ids == 0))
        if removing or rng.random() < EDITED:
            self.edit_target(adding=not removing and rng.random() < 0.5)
        if not removing and rng.random() < OVERLOOKED:
            self.overlook()
        self.chosen, excess = self.scene.logits, (self.scene.logits > 0) & (self.target < 0.5)
        self.click(self.target > 0.5 if not (removing and excess.any()) else excess)
        others = [number for number in range(1, len(areas) + 1) if number not in chosen]
        for number in others[:3] if not removing and rng.random() < TELLING_APART else ():
            self.click((view.ids == number) & (self.target < 0.5))

    def edit_target(self, adding):
        """Add or take away a part: what is near to one place, and like it in features and colour."""
        inside = self.target > 0.5
        near = F.max_pool2d(inside.float(), 9, 1, 4) > 0
        if not (places := (near & ~inside if adding else inside)[0, 0].nonzero()).numel():
            return
        (y, x), side, rng = self.rng.choice(places.tolist()), inside.shape[-1], self.rng
        likeness = self.scene.likeness[:, 1:, (y // CELLS) * (side // CELLS) + x // CELLS].mean(1)
        steps, extent = torch.arange(side), math.sqrt(int(inside.sum())) * rng.uniform(0.3, 1.5)
        score = (
            resize(as_grid(likeness[..., None]), (side, side))
            - (self.scene.colours - self.scene.colours[..., y, x, None, None]).abs().mean(1) * rng.uniform(0, 0.8)
            - 0.3 * ((steps[:, None] - y) ** 2 + (steps - x) ** 2) / extent**2
        )
        part = (40 * (score - rng.uniform(0.15, 0.5))).sigmoid()
        edited = torch.maximum(self.target, part) if adding else self.target * (1 - part)
        if 0.4 < (edited > 0.5).sum() / inside.sum() < 2.5:
            self.target = edited

    def overlook(self):
        """Make the head doubt or reject the target, as it does an object that is not the salient one."""
        around = F.avg_pool2d(F.max_pool2d(self.target, 5, 1, 2), 3, 1, 1, count_include_pad=False)
        doubted = self.scene.logits.clamp(max=self.rng.uniform(-8, 0))
        self.offset = (doubted - self.scene.logits) * around * self.rng.random()
        self.scene = self.scene._replace(logits=self.scene.logits.lerp(doubted, around))

    def click(self, errors):
        """Click near the deepest point of the largest of some wrong regions, if any is deep enough to aim at."""
        target, errors = (self.target > 0.5)[0, 0].numpy(), errors[0, 0].numpy()
        regions = [scipy.ndimage.label(errors & side)[0] for side in (target, ~target)]
        areas = [np.bincount(ids.ravel(), minlength=2)[1:] for ids in regions]
        kind = int(areas[1].max() > areas[0].max())
        if areas[kind].max() < 3:
            return False
        depths = scipy.ndimage.distance_transform_edt(np.pad(regions[kind] == areas[kind].argmax() + 1, 1))[1:-1, 1:-1]
        y, x = self.rng.choice(np.argwhere(depths >= depths.max() * self.rng.choice([1, 0.8, 0.4])))
        self.clicks[0, kind, y, x] = 1
        if kind == 0:
            with torch.no_grad():
                prompts = Prompts(self.clicks, torch.ones_like(self.target), None)
                self.chosen = self.network.choose(self.view.tokens.float(), self.view.cues, prompts) + self.offset
        return True


def losses(decoder, views, network):
    rng = Random(0)

    def begin():
        while not (episode := Episode(rng.choice(views), network, rng)).clicks.any():
            pass
        return episode

    playing = [begin() for _ in range(IN_PLAY)]
    while True:
        places = rng.sample(range(IN_PLAY), BATCH)
        scenes, *rest = zip(
            *((e.scene, e.chosen, e.clicks, e.target) for e in map(playing.__getitem__, places)), strict=True
        )
        chosen, clicks, targets = map(torch.cat, rest)
        logits = decoder(Scene(*map(torch.cat, zip(*scenes, strict=True))), chosen, clicks)
        overlaps = (logits.sigmoid() * targets).sum((1, 2, 3))
        ious = overlaps / ((logits.sigmoid() + targets).sum((1, 2, 3)) - overlaps)
        setbacks = (torch.tensor([playing[place].iou for place in places]) - ious).relu()
        yield segmentation_loss(logits, targets, 1.0) + SETBACK_WEIGHT * setbacks.mean()
        wrong = ((logits > 0) != (targets > 0.5)).split(1)
        for place, errors, iou in zip(places, wrong, ious.tolist(), strict=True):
            playing[place].iou = iou
            if rng.random() < QUITTING or not playing[place].click(errors):
                playing[place] = begin()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("-o", "--output", required=True, help="the prior, with its new decoder")
    parser.add_argument("--prior", required=True)
    parser.add_argument("--masks")
    parser.add_argument("--start", help="a prior whose decoder to go on from")
    parser.add_argument("--views", type=int, default=2000, help="they stay in memory, at 1.4 MB each")
    parser.add_argument("--steps", type=int, default=4000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    prior, decoder = find_prior(arguments.prior, "dinov2"), ClickDecoder().to(memory_format=torch.channels_last)
    model = torchsal.load(prior=prior)
    with torch.no_grad():
        views = describe_views(model, arguments.images, arguments.masks, arguments.views)
    for weight in decoder.out.parameters():
        torch.nn.init.zeros_(weight)
    if arguments.start:
        decoder.load_state_dict(find_prior(arguments.start, "dinov2").clicks)
    optimise(decoder, losses(decoder, views, model.held()), arguments.steps, RATE)
    weights = {name: weight.contiguous() for name, weight in decoder.state_dict().items()}
    dataclasses.replace(prior, clicks=weights).save(arguments.output)


if __name__ == "__main__":
    main()
