"""Export, with the real readers, and the sheet of `review -o`."""

import json
import shutil
import tarfile
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection, ImageFolder

import torchsal
from tests.helpers import BLUE, MR, RED, as_pil, files_in, iou, save_scene, scene
from torchsal.io.run_lengths import from_run_lengths, to_run_lengths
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


def test_the_sheet_keeps_names_as_text_and_runs_nothing(run):
    assert run("review", "out", "-o", "page.html", "--limit", "3").stdout.startswith("3 of 3 photos")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("page.html").read_text())
    assert tags.count("img") == 3 and "script" not in tags and texts.index("nothing found") < texts.index(HOSTILE)


def decide(**lines):
    Path("hints.jsonl").write_text("".join(json.dumps({"photo": p} | line) + "\n" for p, line in lines.items()))
    return "--save", "objects", "--hints", "hints.jsonl"


def test_an_export_heeds_what_a_person_decided(run, detect):
    detect(*decide(**{HOSTILE: {"status": "rejected"}, "pears/blank.png": {"status": "accepted"}}))
    result = run("export", "out", "--coco", "set.json", "--yolo", "set", "--min-confidence", "1")
    assert result.stdout.startswith("1 photos, 0 objects, 1 less confident photos left out, 1 rejected")
    assert [(i["file_name"], i["review"]) for i in COCO("set.json").imgs.values()] == [("pears/blank.png", "accepted")]
    assert Path("set/reviewed.txt").read_text() == "./images/train/pears/blank.png\n"


def test_a_split_is_by_class_and_a_photo_keeps_its_side(run, detect):
    def sides():
        assert detect("--save", "objects").returncode == 0
        assert run("export", "out", "--coco", "set.json", "--yolo", "set", "--val", "0.25").returncode == 0
        names = [{i["file_name"] for i in COCO(path).imgs.values()} for path in ("set.json", "set.val.json")]
        assert names == [set(files_in(Path("set/images", side))) for side in ("train", "val")]
        assert len(files_in(Path("set/labels/val"))) == len(names[1])
        return names

    for seed in range(12):
        save_scene(Path(f"in/plums/{seed}.jpg"), seed)
    train, val = sides()
    assert Counter(name.partition("/")[0] for name in val) == {"plums": 3, "pears": 1}
    assert yaml.safe_load(Path("set/data.yaml").read_text())["val"] == "images/val"
    for seed in range(12, 20):
        save_scene(Path(f"in/plums/{seed}.jpg"), seed)
    later_train, later_val = sides()
    assert train < later_train and val < later_val and len(later_val) == 6


def test_a_polygon_holds_an_objects_parts_and_holes(run):
    y, x = np.ogrid[:120, :160]
    mask = (np.abs(np.hypot(x - 50, y - 60) - 30) < 12) | (np.hypot(x - 135, y - 20) < 15)
    record = json.loads((path := Path("out/pears/blank.objects.json")).read_text())
    code = to_run_lengths(mask, (0, 0), mask.shape)
    path.write_text(
        json.dumps(record | {"objects": [{"box": [8, 5, 150, 102], "area": 1, "score": 1, "segmentation": code}]})
    )
    assert run("export", "out", "--coco", "set.json", "--polygons").returncode == 0
    coco = COCO("set.json")
    (annotation,) = (each for each in coco.anns.values() if each["area"] == 1)
    assert len(annotation["segmentation"]) == 1 and (coco.annToMask(annotation) != mask).sum() < 0.04 * mask.sum()


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)), st.sampled_from([0, 1, 700]), st.integers(0, 2))
def test_run_lengths_are_pycocotools(mask, top, left):
    whole = np.pad(mask, ((top, 0), (left, 1)))
    code = to_run_lengths(mask, (left, top), whole.shape)
    assert code["counts"] == pycocotools.mask.encode(np.asfortranarray(whole, np.uint8))["counts"].decode()
    part, (x, y) = from_run_lengths(code)
    assert np.array_equal(part, whole[y : y + part.shape[0], x : x + part.shape[1]]) and part.sum() == whole.sum()


def test_a_coarse_outline_stays_within_its_tolerance_and_keeps_a_thin_part():
    y, x = np.ogrid[:900, :1400]
    mask = ((x - 500) ** 2 + (y - 450) ** 2 < 300**2) | ((y == 451) & (x >= 500) & (x < 1300))
    found = {"segmentation": to_run_lengths(mask, (0, 0), mask.shape)}
    (ring,) = outlines(found, 8)
    radii = np.hypot(*(ring[ring[:, 0] < 780] - (500.5, 450.5)).T)
    assert np.abs(radii - 300).max() < 8 and abs(ring[:, 0].max() - 1300) < 8
