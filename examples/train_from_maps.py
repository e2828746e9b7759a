"""Train a small network from scratch on unlabelled photos, with torchsal's maps as its only supervision.

Run as `python examples/train_from_maps.py PHOTOS HELD_OUT`, where HELD_OUT has images/ and masks/.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torchsal
from torchsal import read_mask

SIZE, BATCH = 64, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (64, 64)]
        self.down = nn.ModuleList(nn.Sequential(block(a, b, 2), block(b, b)) for a, b in widths)
        self.up = nn.ModuleList([block(128, 32), block(64, 16), block(32, 16)])
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, images):
        skips = [images - 0.5]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        features = skips.pop()
        for layer in self.up:
            features = layer(torch.cat([F.interpolate(features, scale_factor=2), skips.pop()], dim=1))
        return F.interpolate(self.head(features), scale_factor=2, mode="bilinear")


def read_folder(paths, size):
    return torch.cat(
        [F.interpolate(torchsal.read_image(p)[None], size, mode="bilinear", antialias=True) for p in paths]
    )


@torch.no_grad()
def held_out_iou(network, images, masks):
    scores = torchsal.metrics.Accumulator()
    for logits, mask in zip(network.eval()(images).split(1), masks, strict=True):
        scores.update(F.interpolate(logits, mask.shape[1:], mode="bilinear").sigmoid(), mask)
    return scores.compute()["iou"]


def train(network, images, targets_for, steps):
    """Return the share of the time that went on getting the targets."""
    optimiser = torch.optim.AdamW(network.train().parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    start, waiting = now(), 0
    for _ in range(steps):
        chosen, before = torch.randint(len(images), (BATCH,)), now()
        targets = targets_for(chosen)
        waiting += now() - before
        crops, targets = torchsal.crop_around_object(images[chosen], targets, SIZE, smallest=0.6)
        if torch.rand(()) < 0.5:
            crops, targets = crops.flip(3), targets.flip(3)
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(network(crops), targets).backward()
        optimiser.step()
        schedule.step()
    return waiting / (now() - start)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    photos = read_folder(sorted(arguments.photos.glob("*.jpg")), 256).to(DEVICE)
    images = torch.cat([F.avg_pool2d(part / 255, 4) for part in photos.split(BATCH)])
    paths = sorted((arguments.held_out / "images").glob("*.jpg"))
    masks = [torch.from_numpy(read_mask(arguments.held_out / "masks" / f"{path.stem}.png"))[None] for path in paths]
    held_out = read_folder(paths, SIZE).to(DEVICE) / 255, masks

    teacher, student = torchsal.load("dino-fast").to(DEVICE), SmallUNet().to(DEVICE)
    print(f"held-out IoU before: {held_out_iou(student, *held_out):.3f}")
    start = now()
    maps = torch.cat([teacher(part, size=SIZE) for part in photos.split(BATCH)])
    print(f"{len(maps)} maps made once in {now() - start:.0f} s")
    cached = train(student, images, lambda chosen: maps[chosen], arguments.steps)
    print(f"held-out IoU after {arguments.steps} steps: {held_out_iou(student, *held_out):.3f}")
    live = train(SmallUNet().to(DEVICE), images, lambda chosen: teacher(photos[chosen], size=SIZE), steps=5)
    print(f"torchsal's share of a step: {live:.1%} live, {cached:.1%} cached")


if __name__ == "__main__":
    main()
