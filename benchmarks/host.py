"""Measure the host's share of a run over a folder, with an instant stand-in in the device's place.

The process is held to one core. From another, py-spy samples how much of the time the GIL is held.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

import torchsal
from benchmarks.datasets import print_row
from benchmarks.timing import SAMPLES, make_photos, save_outputs
from torchsal.inference import photos, stream
from torchsal.runtime.devices import send

CPU = torch.device("cpu")
SIZES = {"400 x 300": ((400, 300), 1024), "1080p": ((1920, 1080), 128), "12 MP": ((4000, 3000), 24)}
KINDS = "map", "mask", "objects", "overlay"
CORES, BATCH, SAMPLES_A_SECOND, SECONDS = 16, 64, 400, 4


def stand_in(model, paths):
    """Give the real answer for one of the photos, as many times as is asked. Only joining the batch is real."""
    (answer,) = photos.predict(model.predictor, CPU, [photos.prepare(model.predictor, paths[2])])()

    def predict(predictor, device, batch):
        for images in zip(*((pending.prepared.working, pending.prepared.guide) for pending in batch), strict=True):
            if images[0] is not None:
                send(images, CPU)
        return lambda: [answer] * len(batch)

    return mock.patch.object(stream, "predict", predict)


def cpu_ms(action, count):
    start = time.process_time()
    action()
    return (time.process_time() - start) * 1000 / count


def with_pillow(paths, saliency, output):
    """Decode each photo and write its map, in the same way, and do nothing else."""
    output.mkdir()
    for path in paths:
        Image.open(io.BytesIO(path.read_bytes())).load()
        saliency.save(output / f"{path.stem}.png", compress_level=1, compress_type=zlib.Z_RLE)


def share_under_the_gil(repeat, other_cores):
    record = f"record --gil --nonblocking -f raw -o {os.devnull} -r {SAMPLES_A_SECOND} -d {SECONDS} -p {os.getpid()}"
    spy = subprocess.Popen(
        [Path(sys.executable).with_name("py-spy"), *record.split()], stdout=subprocess.PIPE, text=True
    )
    os.sched_setaffinity(spy.pid, other_cores)
    while spy.poll() is None:
        repeat()
    counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read())
    # A stack that changed while it was read counts as an error, and only a thread with the GIL changes its stack.
    return sum(map(int, counts.groups())) / (SAMPLES_A_SECOND * SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    own, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own])
    torch.set_num_threads(1)
    model = torchsal.load()
    print_row("Photos", "--save", "CPU ms", "under the GIL", f"a second on {CORES} cores", "x Pillow", header=True)
    for name in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            paths, output = make_photos(Path(scratch, "in"), *SIZES[name], SAMPLES), Path(scratch, "out")
            with stand_in(model, paths):
                for kind in arguments.kinds:
                    print_row(name, kind, *measure(model, paths, output, kind, other_cores or [own]))


def measure(model, paths, output, kind, other_cores):
    runs = (output / str(number) for number in range(10**6))

    def run():
        save_outputs(model, CPU, paths[0].parent, folder := next(runs), kind, BATCH)
        return folder

    first, ratio = min(run().glob("0*")), ""
    if kind == "map":
        saliency = Image.open(first).copy()
        turns = [
            (cpu_ms(run, len(paths)), cpu_ms(lambda: with_pillow(paths, saliency, next(runs)), len(paths)))
            for _ in range(3)
        ]
        cpu, bare = map(min, zip(*turns, strict=True))
        ratio = f"{cpu / bare:.2f}"
    else:
        cpu = cpu_ms(run, len(paths))
    gil = cpu * share_under_the_gil(run, other_cores)
    shutil.rmtree(output)
    return f"{cpu:.2f}", f"{gil:.2f}", f"{1000 / max(gil, cpu / CORES):.0f}", ratio


if __name__ == "__main__":
    main()
