"""Measure the command over folders and shards: against bare Pillow, and memory."""

import argparse
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image

import torchsal
from benchmarks.datasets import print_row
from benchmarks.timing import SIZES, make_photos, race, run_python, save_outputs
from torchsal.runtime.threads import usable_cores

CPU = torch.device("cpu")


def run_loop(model, inputs, folder):
    """Write maps to a fresh folder, so that none is skipped."""
    output = Path(tempfile.mkdtemp(dir=folder))
    save_outputs(model, CPU, inputs, output, "map")
    return output


def bare_pillow(paths, maps, folder):
    """Decode some photos and write their maps in the same way as the command, on all cores."""
    output = Path(tempfile.mkdtemp(dir=folder))

    def one(path, saliency):
        Image.open(io.BytesIO(path.read_bytes())).load()
        saliency.save(output / f"{path.stem}.png", compress_level=1, compress_type=zlib.Z_RLE)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(one, paths, maps))


def against_pillow(model, size, count, folder, others):
    """Time a folder of JPEGs, some other inputs, and Pillow, in milliseconds a photo."""
    paths = make_photos(folder / "photos", size, count)
    with tarfile.open(folder / "photos.tar", "w") as shard:
        shard.add(folder / "photos", "")
    maps = [Image.open(path).copy() for path in sorted(run_loop(model, folder / "photos", folder).iterdir())]
    calls = {name: lambda _, name=name: run_loop(model, folder / name, folder) for name in ("photos", others)}
    times = race(calls | {"bare": lambda _: bare_pillow(paths, maps, folder)}, [None] * 3)
    return [times[name] / count for name in ("photos", others, "bare")]


def light(folder):
    """`sr` on 1080p JPEGs."""
    *times, bare = against_pillow(torchsal.load("sr"), SIZES["1080p"], 96, folder, "photos.tar")
    for name, ms in zip(("folder", "shard"), times, strict=True):
        print_row(f"sr from a {name}", f"{ms / bare:.2f} x Pillow's {bare:.1f} ms")


def added(folder):
    """What 12 MP photos add to the default's run, over small ones."""
    make_photos(folder / "small", SIZES["400 x 300"], 16)
    large, small, bare = against_pillow(torchsal.load(), (4000, 3000), 16, folder, "small")
    print_row("12 MP adds", f"{large - small:.0f} ms", f"{(large - small) / bare:.2f} x Pillow's {bare:.0f} ms")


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
    for count in 5000, 500_000:
        (folder / f"{count}").mkdir()
        for index in range(count):
            # A file system allows only so many links to one file.
            if index % 50_000 == 0:
                photo = Path(shutil.copy(photo, folder / f"one/{count} {index}.jpg"))
            os.link(photo, folder / f"{count}/{index}.jpg")
        command = "-m", "torchsal", "detect", folder / f"{count}", "-o", folder / f"{count} maps", "--method", "ft"
        (_, peak), (again, _) = run_python(*command), run_python(*command)
        print_row(f"{count} files", f"{peak:.3f} GB; a rerun takes {again:.1f} s")


def main():
    sections = {section.__name__: section for section in (light, added, large, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    for name in parser.parse_args().sections:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](Path(folder))


if __name__ == "__main__":
    main()
