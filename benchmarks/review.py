"""Time the live page in Chromium: from a click to its outline, and opening and scrolling a grid of 50,000 photos."""

import argparse
import json
import os
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import torch

import torchsal
from benchmarks.datasets import print_row
from benchmarks.timing import SIZES, make_photos, save_outputs
from tests.reviewing import Page, serving, start_browser

CPU = torch.device("cpu")
WATCH_CLICKS = """
window.delays = [];
let start, before;
const outline = () => document.querySelector("#shapes .chosen path")?.getAttribute("d");
addEventListener("pointerup", () => ([start, before] = [performance.now(), outline()]), true);
new MutationObserver(() => {
  if (start && outline() !== before) delays.push(performance.now() - start), (start = 0);
}).observe(document.querySelector("#shapes"), { childList: true });
"""
SCROLL = """
const [grid, done, gaps] = [document.querySelector("#grid"), arguments[0], []];
let last = performance.now();
requestAnimationFrame(function step(now) {
  gaps.push(now - last), (last = now), (grid.scrollTop += 60);
  gaps.length < 180 ? requestAnimationFrame(step) : done(gaps);
});
"""


def clicks(page, folder):
    """Every second click comes while the one before it is still being saved."""
    for name, (width, height) in SIZES.items():
        make_photos(folder / name, (width, height), 1)
        save_outputs(torchsal.load(), CPU, folder / name, folder / f"{name} labels", "objects")
        with serving(folder / f"{name} labels") as (_, address):
            page.browser.get(address)
            page.open("00000.jpg")
            page.browser.execute_script(WATCH_CLICKS)
            time.sleep(3)
            saves = []
            for count in range(1, 11):
                start, place = time.perf_counter(), (width * (0.2 + 0.05 * count), height * (0.4 + 0.17 * (count % 3)))
                page.mouse(place, button="left" if count % 3 else "right")
                time.sleep(0.4)
                if count % 2 == 0:
                    page.until_saved()
                    saves.append(time.perf_counter() - start)
            delays = page.browser.execute_script("return delays")
        outline = f"outline in {statistics.median(delays):.0f} ms, at most {max(delays):.0f}"
        print_row(name, outline, f"saved in {statistics.median(saves):.1f} s")


def grid(page, folder, count=50_000, in_a_shard=1000):
    """One photo's record stands for all, under many names."""
    (photo,) = make_photos(folder / "photos", SIZES["400 x 300"], 1)
    with tarfile.open(folder / "0.tar", "w") as shard:
        for number in range(in_a_shard):
            shard.add(photo, f"{number}.jpg")
    (folder / "shards").mkdir()
    (folder / "0.tar").rename(folder / "shards/0.tar")
    for source in "photos", "shards":
        save_outputs(torchsal.load("mr"), CPU, folder / source, folder / f"{source} labels", "objects")
    record = json.loads((folder / "photos labels/00000.objects.json").read_text())
    for number in range(1, count):
        os.link(photo, folder / f"photos/{number:05}.jpg")
        (folder / f"photos labels/{number:05}.objects.json").write_text(
            json.dumps(record | {"photo": f"{number:05}.jpg"})
        )
    for number in range(1, count // in_a_shard):
        for name in "shards", "shards labels":
            os.link(folder / name / "0.tar", folder / name / f"{number}.tar")

    for source in "photos", "shards":
        start = time.perf_counter()
        with serving(folder / f"{source} labels") as (_, address):
            ready = time.perf_counter()
            page.browser.get(address)
            page.until(lambda: (widths := page.all(".card img", "e.naturalWidth")) and all(widths))
            opened = time.perf_counter() - ready
            gaps = page.browser.execute_async_script(SCROLL)
            began = time.perf_counter()
            page.keys("A")
            page.keys("\n")
            page.until(lambda: page.text("#left").startswith("0 of"))
        opening = f"address after {ready - start:.1f} s", f"grid with its pictures after {opened:.1f} s more"
        scrolling = f"{1000 / statistics.mean(gaps):.0f} frames a second"
        print_row(source, *opening, scrolling, f"all accepted in {time.perf_counter() - began:.1f} s")


def main():
    sections = {section.__name__: section for section in (clicks, grid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    with start_browser() as browser:
        for name in parser.parse_args().sections:
            with tempfile.TemporaryDirectory() as folder:
                sections[name](Page(browser), Path(folder))


if __name__ == "__main__":
    main()
