import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image

from torchsal.cli import main

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "samples"
SAME = 0.01
"""Two maps are the same when their mean absolute difference is under this, and they show the same objects."""
MR = "--method", "mr"
RED, BLUE, YELLOW = (220, 40, 40), (40, 60, 230), (240, 200, 30)


def call_main(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torchsal", *map(str, arguments)])
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        main()
    return subprocess.CompletedProcess(arguments, exit_.value.code or 0, *capsys.readouterr())


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords)


def one_line(result, status):
    assert result.returncode == status, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def difference(first, second):
    assert first.shape == second.shape
    return float((first.detach().float().cpu() - second.detach().float().cpu()).abs().mean())


def same(first, second, within=SAME):
    """A mean over the frame would miss a small object, so each clear region of one map must be in the other too."""
    planes = [maps.detach().float().cpu().reshape(-1, *maps.shape[-2:]).numpy() for maps in (first, second)]
    for one, other in [*zip(*planes, strict=True), *zip(*planes[::-1], strict=True)]:
        ids, count = scipy.ndimage.label(one > 0.75)
        for region in (ids == number for number in range(1, count + 1)):
            if region.sum() >= 0.001 * region.size and (other[region] > 0.5).mean() < 0.8:
                return False
    return difference(first, second) < within


def iou(saliency, mask):
    found = saliency > 0.5
    return float((found & mask).sum() / (found | mask).sum())


def read_png(path):
    return torch.from_numpy(np.array(Image.open(path)))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def scene(*discs, size=(120, 160), seed=0):
    """Paint discs (x, y, radius, colour) on a grainy green ground. Returns the uint8 image and each disc's mask."""
    y, x = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    image = torch.tensor([60, 120, 70])[:, None, None] + torch.randint(-8, 9, (3, *size), generator=seeded(seed))
    masks = [(x - cx) ** 2 + (y - cy) ** 2 < radius**2 for cx, cy, radius, _ in discs]
    for mask, (*_, colour) in zip(masks, discs, strict=True):
        image[:, mask] = torch.tensor(colour)[:, None]
    return image.to(torch.uint8), masks


def save_scene(path, seed=0, size=(60, 80), **keywords):
    image, (mask,) = scene((size[1] // 2 + seed % 9, size[0] // 2, size[0] // 4, (220, 40, 40)), size=size, seed=seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(path, **keywords)
    return mask


def make_photos(count, folder="in"):
    """Save numbered scenes, and list the names of their maps."""
    for index in range(count):
        save_scene(Path(folder, f"{index:03}.jpg"), index)
    return [f"{index:03}.png" for index in range(count)]


def as_pil(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
