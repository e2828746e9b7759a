"""An export destroys nothing, and is true of the photos as they are now."""

import errno
import importlib.util
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

import torchsal
from tests.helpers import MR, RED, SAMPLES, as_pil, files_in, python, save_scene, scene
from torchsal.io.decoding import Encoded
from torchsal.io.stripping import stripped

NAMES = "cats/a.jpg", "cats/b.jpg", "dogs/c.jpg"


@pytest.fixture(autouse=True)
def labelled(detect):
    for seed, name in enumerate(NAMES):
        save_scene(Path("in", name), seed)
    assert detect("--save", "objects").returncode == 0


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(Path(folder))}


def coco_classes(path="set.json"):
    data = json.loads(Path(path).read_text())
    names, files = (
        {item["id"]: item[key] for item in data[part]}
        for part, key in (("categories", "name"), ("images", "file_name"))
    )
    return {files[annotation["image_id"]]: names[annotation["category_id"]] for annotation in data["annotations"]}


@pytest.mark.parametrize("listed_by_0_2_0", [False, True])
def test_the_photos_own_data_set_keeps_its_photos(run, listed_by_0_2_0):
    originals = contents(shutil.copytree("in", "set/images/train"))
    run("detect", "set/images/train", "-o", "labels", *MR, "--save", "objects")
    if listed_by_0_2_0:
        Path("set/.torchsal").mkdir()
        Path("set/.torchsal/exported").write_text("".join(f'"images/train/{name}"\n' for name in NAMES))
    for more, labels in ([], 3), (["--overwrite"], 3), (["--overwrite", "--min-confidence", "1"], 0):
        assert run("export", "labels", "--yolo", "set", *more).returncode == 0
        assert contents("set/images/train") == originals and len(files_in(Path("set/labels"))) == labels


def test_no_flag_replaces_a_record(run):
    assert "is an input" in run("export", "out", "--coco", "out/cats/a.objects.json", "--overwrite").stderr


def test_edits_a_split_and_class_numbers_outlast_later_exports(run, detect):
    run("export", "out", "--yolo", "set")
    Path("set/labels/train/cats/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    for folder in "images", "labels":
        os.renames(f"set/{folder}/train/dogs", f"set/{folder}/val/dogs")
    Path("set/data.yaml").write_text(Path("set/data.yaml").read_text().replace("val: images/train", "val: images/val"))
    save_scene(Path("in/ants/d.jpg"), 5)
    detect("--save", "objects")
    for more in ["--min-confidence", "1"], ["--polygons"]:
        result = run("export", "out", "--yolo", "set", *more)
        assert result.returncode == 0 and "2 photos stay" in result.stderr
    settings, labels = yaml.safe_load(Path("set/data.yaml").read_text()), contents("set/labels")
    assert settings["val"] == "images/val" and settings["names"] == {0: "cats", 1: "dogs", 2: "ants"}
    assert list(labels) == ["train/ants/d.txt", "train/cats/a.txt", "train/cats/b.txt", "val/dogs/c.txt"]
    assert labels["train/cats/a.txt"] == b"0 0.5 0.5 0.1 0.1\n" and labels["train/ants/d.txt"].startswith(b"2 ")
    assert Path("set/images/train/cats/a.jpg").exists() and not Path("set/images/train/dogs/c.jpg").exists()
    run("export", "out", "--yolo", "set", "--overwrite")
    assert Path("set/labels/train/cats/a.txt").read_text().startswith("1 ")


def test_an_edited_coco_file_stays(run):
    for _ in range(2):
        assert run("export", "out", "--coco", "set.json").returncode == 0
    Path("set.json").write_text(Path("set.json").read_text().replace('"cats"', '"pets"'))
    assert "edited" in run("export", "out", "--coco", "set.json").stderr and coco_classes()["cats/a.jpg"] == "pets"


@pytest.mark.parametrize("cause", ["moved photos", "a damaged record", "a full disk"])
def test_a_failed_export_leaves_the_one_before(run, monkeypatch, cause):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run("export", "out", "--yolo", "set", "--coco", "set/all.json")
    before = contents("set")
    if cause == "moved photos":
        shutil.move("in", "moved")
    elif cause == "a damaged record":
        Path("out/dogs/c.objects.json").write_text("{")
    else:
        monkeypatch.setattr(os, "link", fill)
        monkeypatch.setattr(Path, "replace", fill)
    for form in ["--yolo", "set", "--polygons"], ["--coco", "set/all.json", "--class-name", "pet"]:
        assert run("export", "out", *form).returncode == 1 and contents("set") == before


def test_a_switch_that_was_cut_short_is_finished(run, monkeypatch):
    run("export", "out", "--yolo", "whole", "--polygons")
    run("export", "out", "--yolo", "set")
    with monkeypatch.context() as interrupted:
        moves = iter([shutil.move])
        interrupted.setattr(shutil, "move", lambda *paths: next(moves, lambda *_: os.mkdir("set"))(*paths))
        assert run("export", "out", "--yolo", "set", "--polygons").returncode == 1
    assert run("export", "out", "--yolo", "set", "--polygons").stderr == ""
    assert contents("set/labels") == contents("whole/labels")


def test_photos_that_were_deleted_changed_or_moved_are_not_listed(run, detect):
    save_scene(Path("in/dogs/d.jpg"), 3)
    detect("--save", "objects")
    run("export", "out", "--coco", "set.json")
    Path("in/cats/a.jpg").unlink()
    Path("in/cats/b.jpg").rename("in/dogs/b.jpg")
    save_scene(Path("in/dogs/c.jpg"), 7)
    assert run("export", "out", "--coco", "set.json").returncode == 1 and coco_classes() == {"dogs/d.jpg": "dogs"}
    detect("--save", "objects")
    assert run("export", "out", "--coco", "set.json").returncode == 0
    assert coco_classes() == {f"dogs/{stem}.jpg": "dogs" for stem in "bcd"}


def test_a_run_on_some_photos_clears_no_others(run):
    Path("list.txt").write_text("in/cats/a.jpg\nin/dogs/c.jpg")
    run("detect", "list.txt", "-o", "out", *MR, "--save", "objects")
    assert Path("out/cats/b.objects.json").exists()


def test_one_run_for_each_class_exports_as_one_for_all(run):
    for name in "cats", "dogs":
        run("detect", f"in/{name}", "-o", f"each/{name}", *MR, "--save", "objects")
    for labels in "out", "each":
        assert run("export", labels, "--coco", f"{labels}.json", "--yolo", f"{labels}-set").returncode == 0
    assert coco_classes("each.json") == coco_classes("out.json") == {name: name[:4] for name in NAMES}
    assert contents("each-set") == contents("out-set")
    assert run("export", "out/cats", "--coco", "set.json").returncode == 0 and list(coco_classes()) == list(NAMES[:2])


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("form", ["jpeg", "progressive", "mpo", "png", "webp", "tiff", "avif"])
def test_a_copy_has_every_pixel_and_no_private_metadata(form, orientation):
    picture, exif, text = Image.open(SAMPLES / "cat.jpg").resize((90, 60)), Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = orientation, "secret"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "secret place"
    text.add_text("Comment", "secret")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"exif": exif.tobytes(), "xmp": b"secret", "comment": "secret", "pnginfo": text, "icc_profile": profile}
    options |= {
        "progressive": {"progressive": True, "restart_marker_rows": 1},
        "mpo": {"save_all": True, "append_images": [picture]},
    }.get(form, {})
    picture.save("photo", form.replace("progressive", "jpeg"), **options)
    original = Path("photo").read_bytes()
    copy, suffix = stripped(Encoded("photo", original))
    assert b"secret" in original and b"secret" not in copy
    assert torch.equal(torchsal.read_image(copy), torchsal.read_image(original))
    assert suffix != ".jpg" or (copy[-200:] in original and profile in copy)


@pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="Ultralytics is not installed")
def test_ultralytics_finds_every_photo_and_its_label(run, detect, tmp_path):
    picture, exif = as_pil(scene((50, 40, 25, RED))[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path("in/cats/images").mkdir()
    for name in "images/e.jpg", "f.gif", "g.tga", "g.png", "h.jfif", "turned.jpg", "turned.webp":
        picture.save(f"in/cats/{name}", **{"exif": exif} if "turned" in name else {})
    detect("--save", "objects")
    run("export", "out", "--yolo", "set")
    Path("set/labels/train/cats.cache").write_text("stale")
    assert run("export", "out", "--yolo", "set", "--polygons").returncode == 0 and not list(
        Path("set").rglob("*.cache")
    )
    # In a process of its own, since it patches Pillow and torch.
    script = """
import json, ultralytics.data.dataset as data
settings = {"names": {0: "cats", 1: "dogs"}, "channels": 3}
dataset = data.YOLODataset("set/images/train", data=settings, task="segment", augment=False)
pixels = []
for index, label in enumerate(dataset.labels):
    image, ((x, y, _, _),) = dataset.load_image(index)[0], label["bboxes"]
    pixels.append(image[int(y * image.shape[0]), int(x * image.shape[1]), ::-1].tolist())
print(json.dumps(pixels))
"""
    result = python("-c", script, env=os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    pixels = np.array(json.loads(result.stdout.splitlines()[-1]))
    assert len(pixels) == 10 and np.abs(pixels - RED).max() < 25
