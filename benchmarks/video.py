"""Judge the maps of clips against those of their frames one by one: steadiness, accuracy, time and memory."""

import argparse
import itertools
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import torchsal
from benchmarks.datasets import figures, iou, print_row
from benchmarks.timing import race, run_python, save_outputs
from torchsal.inference.results import as_picture
from torchsal.io.clip_writing import new_clip
from torchsal.io.clips import read_frames
from torchsal.io.stamps import Stamp
from torchsal.runtime.devices import choose_device

SMALL = {"glance_size": 70, "working_size": 128}
JUMP = 0.25
"""A jump is a change of more than this, from one frame to the next, in the map's area over the true area."""


def masks_of(clip):
    return [torch.from_numpy(np.array(Image.open(path)) > 0) for path in sorted(clip.with_suffix("").iterdir())]


def judge(maps, masks):
    """Give the mean IoU and the count of jumps."""
    pairs = [(saliency > 0.5, mask) for saliency, mask in zip(maps, masks, strict=True)]
    areas = [float(found.sum() / mask.sum()) for found, mask in pairs if mask.any()]
    return np.mean([iou(*pair) for pair in pairs]), int((np.abs(np.diff(areas)) > JUMP).sum())


def steadiness(clips, options):
    ways = {
        "frame by frame": lambda clip, _: (m for _, m in torchsal.detect_all(pictures(clip), **options)),
        "as a clip": lambda clip, _: torchsal.detect_video(clip, **options),
        "from the first frame's true box": lambda clip, masks: torchsal.detect_video(
            clip, box=torchsal.salient_box(masks[0]), **options
        ),
    }
    for name, maps_of in ways.items():
        ious, jumps = zip(*(judge(maps_of(clip, masks_of(clip)), masks_of(clip)) for clip in clips), strict=True)
        print_row(name, f"mean IoU {figures([np.mean(ious)])}", f"{sum(jumps)} jumps", figures(ious), jumps)


def pictures(clip):
    return (as_picture(frame.photo.pixels) for frame in read_frames(clip))


def time(clips, options):
    """The command's loop for maps, on the first clip and on a folder of its frames."""
    model = torchsal.load(**options).to(device := choose_device())
    with tempfile.TemporaryDirectory() as folder:
        (frames := Path(folder, "frames")).mkdir()
        for count, picture in enumerate(pictures(clips[0]), start=1):
            picture.save(frames / f"{count:06}.jpg", quality=95)

        def run(source):
            return lambda _: save_outputs(model, device, source, Path(tempfile.mkdtemp(dir=folder)), "map")

        times = race({"clip": run(clips[0]), "folder": run(frames)}, [None] * 2)
    print_row(f"{times['clip'] / count:.0f} ms a frame", f"{times['clip'] / times['folder']:.2f} x the folder's")


def memory(clips, options):
    """The peak of `detect_video` on the first clip, repeated. A small network keeps this quick."""
    loop = [picture.reduce(2) for picture in pictures(clips[0])]
    script = f"import sys, torchsal; all(m.ndim for m in torchsal.detect_video(sys.argv[1], **{options | SMALL}))"
    for count in 300, 3000:
        with tempfile.TemporaryDirectory() as folder:
            with new_clip(path := Path(folder, "long.mp4"), Stamp("overlay"), lambda _: None, None) as writer:
                for number, picture in enumerate(itertools.islice(itertools.cycle(loop), count)):
                    writer.add(picture, Fraction(number, 25), Fraction(1, 25))
            _, peak = run_python("-c", script, path)
        print_row(f"{count} frames", f"{peak:.3f} GB")


def main():
    sections = {section.__name__: section for section in (steadiness, time, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a folder with NAME.mp4, and each frame's mask in NAME/")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--method")
    parser.add_argument("--prior")
    arguments = parser.parse_args()
    for name in arguments.sections:
        sections[name](sorted(arguments.clips.glob("*.mp4")), {"method": arguments.method, "prior": arguments.prior})


if __name__ == "__main__":
    main()
