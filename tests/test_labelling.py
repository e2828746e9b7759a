"""Export, with the real readers, and the review page, in a real browser."""

import json
import os
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection, ImageFolder

import torchsal
from tests.helpers import BLUE, MR, RED, as_pil, files_in, iou, scene
from torchsal.labelling.outlines import outlines

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

TWO, DISCS = scene((42, 60, 26, RED), (118, 60, 20, BLUE))
HOSTILE = "pears/<img src=x onerror=alert(1)><!--<script>.png"


@pytest.fixture(autouse=True)
def labelled(detect):
    for folder in "in/pears", "in/apples":
        Path(folder).mkdir(parents=True)
    as_pil(TWO).save(f"in/{HOSTILE}")
    as_pil(TWO * 0).save("in/pears/blank.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    as_pil(scene((60, 50, 30, RED))[0]).save("in/apples/turned.jpg", exif=exif, quality=95)
    assert detect("--save", "objects").returncode == 0


def test_pycocotools_and_torchvision_read_the_same_masks(run):
    assert run("export", "out", "--coco", "set.json").stdout.startswith("3 photos, 3 objects, 0 less")
    coco, classes = COCO("set.json"), ImageFolder("in").class_to_idx
    assert {category["name"]: category["id"] - 1 for category in coco.dataset["categories"]} == classes
    for image in coco.dataset["images"]:
        expected, annotations = torchsal.find_objects(f"in/{image['file_name']}", "mr"), coco.imgToAnns[image["id"]]
        for found, annotation in zip(expected.objects, annotations, strict=True):
            assert np.array_equal(coco.annToMask(annotation), found.mask) and annotation["area"] == found.area
            assert np.add(annotation["bbox"], [0, 0, *annotation["bbox"][:2]]).tolist() == list(found.box)
            assert annotation["category_id"] == classes[image["file_name"].split("/")[0]] + 1
    assert (coco.imgs[1]["width"], coco.imgs[1]["height"]) == (120, 160)
    assert [len(target) for _, target in CocoDetection("in", "set.json")] == [1, 2, 0]


def test_yolo_boxes_and_polygons(run):
    label = Path("set/labels/train", HOSTILE).with_suffix(".txt")
    run("export", "out", "--yolo", "set")
    settings = yaml.safe_load(Path("set/data.yaml").read_text())
    assert settings["names"] == {0: "apples", 1: "pears"} and files_in(Path("set", settings["train"])) == files_in(
        Path("in")
    )
    assert min(np.loadtxt(label).tolist()) == pytest.approx([1, 42.5 / 160, 60.5 / 120, 51 / 160, 51 / 120], abs=0.015)
    run("export", "out", "--yolo", "set", "--polygons", "--class-name", "fruit: all")
    assert yaml.safe_load(Path("set/data.yaml").read_text())["names"] == {0: "fruit: all"}
    for line, disc in zip(sorted(label.read_text().splitlines()), DISCS, strict=True):
        points, drawn = np.array(line.split()[1:], float).reshape(-1, 2), Image.new("1", (1600, 1200))
        ImageDraw.Draw(drawn).polygon((points * drawn.size).ravel().tolist(), 1)
        assert iou(torch.from_numpy(np.array(drawn))[5::10, 5::10], disc) > 0.93 and 8 < len(points) < 80


def test_a_stricter_export_removes_its_own_files_alone(run):
    run("export", "out", "--yolo", "set")
    Path("set/labels/train/mine.txt").write_text("0 0.5 0.5 1 1")
    result = run("export", "out", "--yolo", "set", "--coco", "set.json", "--min-confidence", "0.01")
    assert result.stdout.count("2 photos, 3 objects, 1 less confident") == 2 and len(COCO("set.json").imgs) == 2
    assert not any("blank" in name for name in files_in(Path("set"))) and Path("set/labels/train/mine.txt").exists()


def test_moved_changed_and_damaged_files_are_named(run):
    shutil.move("in", "moved")
    assert "give --photos" in run("review", "out", "-o", "page.html").stderr
    as_pil(TWO).save("moved/pears/blank.png")
    Path("out/apples/turned.objects.json").write_text("{}")
    result = run("export", "out", "--yolo", "set", "--photos", "moved")
    assert result.returncode == 1 and result.stdout.startswith("1 photos") and result.stderr.count("\n") == 2


def test_shards_are_exported_and_reviewed(run):
    with tarfile.open("part-7.tar", "w") as shard:
        shard.add("in/apples/turned.jpg", "000.jpg")
    run("detect", "part-7.tar", "-o", "shards", *MR, "--save", "objects")
    assert run("export", "shards", "--coco", "set.json", "--yolo", "set").returncode == 0
    assert COCO("set.json").imgs[1]["file_name"] == "part-7/000.jpg" == files_in(Path("set/images/train"))[0]
    assert run("review", "shards", "-o", "page.html").stdout.startswith("1 of 1 photos")


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    for flag in f"--headless --disable-gpu --window-size=1200,800 {quiet}".split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page_corrects_the_next_run(run, detect, browser):
    from selenium.webdriver import ActionChains, Keys

    def saved():
        browser.find_element("id", "save").click()
        deadline = time.monotonic() + 20
        while not Path("hints.jsonl").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return {line["photo"]: line for line in map(json.loads, Path("hints.jsonl").read_text().splitlines())}

    def pointer(name, x, y):
        """Move to a photo's own pixel."""
        image = figures[names.index(name)].find_element("tag name", "image")
        width, height = (int(image.get_attribute(side)) for side in ("width", "height"))
        scale = image.rect["width"] / width
        return actions.move_to_element_with_offset(image, (x + 0.5 - width / 2) * scale, (y + 0.5 - height / 2) * scale)

    assert run("review", "out", "-o", "page.html").stdout.startswith("3 of 3 photos")
    browser.get(Path("page.html").resolve().as_uri())
    figures, actions = browser.find_elements("tag name", "figure"), ActionChains(browser, duration=0)
    names = [figure.find_element("tag name", "span").text for figure in figures]
    confidences = [json.loads(Path("out", n).with_suffix(".objects.json").read_text())["confidence"] for n in names]
    assert HOSTILE in names and not browser.find_elements("tag name", "img") and confidences == sorted(confidences)
    assert figures[0].text.startswith("nothing found")
    pointer(HOSTILE, 118, 60).click()
    pointer(HOSTILE, 42, 60).key_down(Keys.SHIFT).click().key_up(Keys.SHIFT)
    pointer("apples/turned.jpg", 105, 95).click_and_hold()
    pointer("apples/turned.jpg", 35, 25).release().perform()
    hints = saved()
    assert np.concatenate(hints[HOSTILE]["clicks"]) == pytest.approx([118, 60, 42, 60, 0], abs=1)
    assert hints["apples/turned.jpg"]["box"] == pytest.approx([35, 25, 106, 96], abs=1)

    assert detect("--save", "objects", "--hints", "hints.jsonl").stdout.startswith("2 done, 1 up to date, 0 failed")
    (found,) = json.loads(Path("out", HOSTILE).with_suffix(".objects.json").read_text())["objects"]
    assert found["box"] == pytest.approx([99, 41, 138, 80], abs=2)
    # A second round keeps the first one's hints, even of photos that it does not show.
    Path("hints.jsonl").unlink()
    run("review", "out", "-o", "page.html", "--limit", "1")
    browser.refresh()
    assert len(browser.find_elements("tag name", "figure")) == 1 and saved() == hints


def test_a_coarse_outline_stays_within_its_tolerance_and_keeps_a_thin_part():
    y, x = np.ogrid[:900, :1400]
    mask = ((x - 500) ** 2 + (y - 450) ** 2 < 300**2) | ((y == 451) & (x >= 500) & (x < 1300))
    found = {"box": (201, 151, 1300, 750), "segmentation": pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))}
    (ring,) = outlines(found, 8)
    radii = np.hypot(*(ring[ring[:, 0] < 780] - (500.5, 450.5)).T)
    assert np.abs(radii - 300).max() < 8 and abs(ring[:, 0].max() - 1300) < 8
