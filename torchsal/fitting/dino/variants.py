"""Make, from labelled photos, the kinds of picture that the ranking's own labels do not cover."""

import torch
from torch import Tensor

from torchsal.ops.resample import crop, enclose, resize, to_bytes


def make_variants(photos: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Give pictures with two objects, with one that the frame cuts, and with none, each with its labels."""
    count = len(photos)
    order = torch.randperm(count, generator=generator).tolist()
    made = [
        _side_by_side(photos[two], labels[two], i % 2) for i in range(count // 4) for two in [order[2 * i : 2 * i + 2]]
    ]
    made += [_cut_by_frame(photos[i, None], labels[i, None], generator) for i in order[count - count // 4 :]]
    for index in range(max(count // 20, 4)):
        made.append((_empty_scene(index, photos.shape[-1], generator).to(photos.device), torch.zeros_like(labels[:1])))
    pictures, truths = zip(*made, strict=True)
    return torch.cat(pictures), torch.cat(truths)


def _side_by_side(photos: Tensor, labels: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    def join(two: Tensor) -> Tensor:
        return resize(torch.cat(two.split(1), dim=2 + axis), (two.shape[2], two.shape[3]))

    return join(photos), join(labels)


def _cut_by_frame(photo: Tensor, label: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Move each side of the frame, by even chance, up to a third of the way into the object."""
    box = enclose(label)
    moves, depths = torch.rand(2, 1, 4, generator=generator).to(label.device)
    frame = enclose(torch.ones_like(label))
    window = torch.where(moves < 0.5, torch.lerp(box, box.roll(2, 1), depths / 3), frame)
    size = photo.shape[2], photo.shape[3]
    return to_bytes(crop(photo / 255, window, size)), crop(label, window, (label.shape[2], label.shape[3]))


def _empty_scene(index: int, size: int, generator: torch.Generator) -> Tensor:
    """Make a gradient, grey or in colour, with noise of some strength and grain."""
    channels, grain = 1 + 2 * (index % 2), size // (1 + index % 3)
    gradient = resize(torch.rand(1, channels, 2, 2, generator=generator), (size, size))
    noise = resize(torch.randn(1, channels, grain, grain, generator=generator), (size, size))
    return to_bytes(gradient + (0, 0.3, 0.01, 0, 0.1)[index % 5] * noise).expand(-1, 3, -1, -1)
