"""Measure the command over folders and shards: handing photos to a device, against bare Pillow, and memory."""

import argparse
import io
import os
import tarfile
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

import torchsal
from benchmarks.datasets import print_row
from benchmarks.timing import SIZES, make_photos, race, run_python, save_outputs
from torchsal.inference.predictor import Prediction
from torchsal.runtime.threads import usable_cores

CPU = torch.device("cpu")


def run_loop(model, inputs, folder, batch_size=None):
    """Write maps to a fresh folder, so that none is skipped."""
    output = Path(tempfile.mkdtemp(dir=folder))
    save_outputs(model, CPU, inputs, output, "map", batch_size)
    return output


def handover(folder):
    """The CPU time of the thread that drives the device, with the default's pass taken out."""
    model = torchsal.load()
    side = model.settings.working_size
    ready = Prediction(torch.zeros(64, 1, side, side), torch.zeros(64))
    count = 256
    for name, size in ("400 x 300", (400, 300)), ("1080p", (1920, 1080)), ("12 MP", (4000, 3000)):
        make_photos(folder / name, size, count)
        with mock.patch.object(model.predictor, "run", lambda *_: ready):
            run_loop(model, folder / "400 x 300", folder, 64)
            start = time.thread_time()
            run_loop(model, folder / name, folder, 64)
        print_row(f"handing over, {name}", f"{(time.thread_time() - start) * 1000 / count:.2f} ms a photo")


def pillow(folder):
    """`sr` on 1080p JPEGs, against Pillow decoding them and writing the same maps in the same way, on all cores."""
    model, paths = torchsal.load("sr"), make_photos(folder / "photos", SIZES["1080p"], 96)
    with tarfile.open(folder / "photos.tar", "w") as shard:
        shard.add(folder / "photos", "")
    maps = [Image.open(path).copy() for path in sorted(run_loop(model, folder / "photos", folder).iterdir())]

    def bare(_):
        output = Path(tempfile.mkdtemp(dir=folder))

        def one(path, saliency):
            Image.open(io.BytesIO(path.read_bytes())).load()
            saliency.save(output / f"{path.stem}.png", compress_level=1, compress_type=zlib.Z_RLE)

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(one, paths, maps))

    calls = {name: lambda _, name=name: run_loop(model, folder / name, folder) for name in ("photos", "photos.tar")}
    times = race(calls | {"bare": bare}, [None] * 3)
    for name in calls:
        print_row(
            f"sr from {name}", f"{times[name] / times['bare']:.2f} x Pillow's {times['bare'] / len(paths):.1f} ms"
        )


def large(folder):
    """The peak memory on 24 MP photos."""
    make_photos(folder / "24 MP", SIZES["24 MP"], 24)
    for kind, workers in ("map", 2), ("map", 16), ("cutout", 16):
        output = folder / f"{kind} {workers}"
        _, peak = run_python(
            "-m", "torchsal", "detect", folder / "24 MP", "-o", output, "--workers", workers, "--save", kind
        )
        print_row(f"24 MP, {kind}s, {workers} workers", f"{peak:.2f} GB")


def many(folder):
    """The peak memory over many small files, with the cheapest method, which fills the queues most."""
    (photo,) = make_photos(folder / "one", (64, 48), 1)
    for count in 5000, 50_000:
        (folder / f"{count}").mkdir()
        for index in range(count):
            os.link(photo, folder / f"{count}/{index}.jpg")
        command = "-m", "torchsal", "detect", folder / f"{count}", "-o", folder / f"{count} maps", "--method", "sr"
        (_, peak), (again, _) = run_python(*command), run_python(*command)
        print_row(f"{count} files", f"{peak:.3f} GB; a rerun takes {again:.1f} s")


def main():
    sections = {section.__name__: section for section in (handover, pillow, large, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    for name in parser.parse_args().sections:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](Path(folder))


if __name__ == "__main__":
    main()
