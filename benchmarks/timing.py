"""Time calls and commands, and make photos to time them on."""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from torchsal.batch.destination import Destination
from torchsal.batch.plan import Plan
from torchsal.batch.rendering import Style
from torchsal.batch.run import Run
from torchsal.runtime.progress import Reporter

SAMPLES = sorted((Path(__file__).parent.parent / "samples").glob("*.jpg"))
SIZES = {"400 x 300": (400, 300), "1080p": (1920, 1080), "24 MP": (6000, 4000)}


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def race(calls, inputs):
    """Give each call's median milliseconds. They take turns on each input, so that a busy machine slows all alike."""
    times = {name: [] for name in calls}
    for item in [inputs[0], *inputs]:
        for name, call in calls.items():
            start = clock()
            call(item)
            times[name].append(clock() - start)
    return {name: statistics.median(taken[1:]) * 1000 for name, taken in times.items()}


def run_python(*arguments):
    """Run Python, and give its seconds and the peak gigabytes of all its processes, counting shared pages once."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while True:
        try:
            status = process.wait(0.25)
            break
        except subprocess.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(p.memory_full_info().pss for p in [parent, *parent.children(recursive=True)]))
    if status:
        raise RuntimeError(f"{arguments} ended with status {status}")
    return time.perf_counter() - start, peak / 1e9


def save_outputs(model, device, inputs, output, kind, batch_size=None):
    """Run the command's own loop, with no start-up."""
    Run(Plan([inputs], Destination(output, [kind], Style(), False)), Reporter(quiet=True)).finish(
        model.predictor, device, batch_size
    )


def make_photos(folder, size, count, sources=SAMPLES):
    """Fill a folder with JPEGs of one size. Enlarged photos get grain, so that they decode as slowly as real ones."""
    folder.mkdir(parents=True)
    paths = [folder / f"{index:05}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index >= len(sources):
            path.write_bytes(paths[index % len(sources)].read_bytes())
            continue
        pixels = np.asarray(Image.open(sources[index]).convert("RGB").resize(size))
        if size[0] > 1000:
            pixels = pixels.clip(0, 247) + np.random.default_rng(index).integers(
                9, size=(*size[::-1], 1), dtype=np.uint8
            )
        Image.fromarray(pixels).save(path, quality=90)
    return paths
