"""What a person has corrected stays corrected."""

import json
import shutil
import tarfile
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchsal
from tests.helpers import BLUE, MR, RED, ROOT, SAMPLES, as_pil, iou, one_line, read_png, scene
from torchsal.batch.corrections import Corrections
from torchsal.batch.hint_files import Correction
from torchsal.inference.hints import Hints
from torchsal.io.text import read_lines

TWO, (LEFT, RIGHT) = scene((42, 60, 22, RED), (118, 60, 22, BLUE))
ON_LEFT, ON_RIGHT = {"box": [15, 33, 69, 87]}, {"box": [91, 33, 145, 87]}


@pytest.fixture(autouse=True)
def two_photos(in_empty_folder):
    for seed, name in enumerate(("cats/a", "dogs/b")):
        Path("in", name).parent.mkdir(parents=True)
        as_pil(scene((42, 60, 22, RED), (118, 60, 22, BLUE), seed=seed)[0]).save(f"in/{name}.png")


def hints(*lines):
    Path("hints.jsonl").write_text("".join(json.dumps({"photo": photo} | fields) + "\n" for photo, fields in lines))
    return "--hints", "hints.jsonl"


def shows(path, mask):
    return iou(read_png(path) / 255, mask) > 0.85


def stored(folder="out"):
    return {
        line.pop("photo"): line for line in map(json.loads, Path(folder, "corrections.jsonl").read_text().splitlines())
    }


def test_corrections_add_up_over_rounds_and_outlast_any_rerun(detect, run):
    detect(*hints(("cats/a.png", ON_LEFT)))
    assert detect(*hints(("dogs/b.png", ON_RIGHT))).stdout.startswith("1 done, 1 up to date")
    assert detect().stdout.startswith("0 done, 2 up to date")
    detect("--save", "mask", "--method", "mfmr", "--overwrite")
    assert shows("out/cats/a.mask.png", LEFT) and shows("out/dogs/b.mask.png", RIGHT)
    detect(*hints(("cats/a.png", {})))
    assert list(stored()) == ["dogs/b.png"] and shows("out/cats/a.png", LEFT | RIGHT)
    assert "would undo corrections.jsonl" in detect("--method", "sr").stderr and shows("out/dogs/b.png", RIGHT)


def test_a_run_on_one_class_and_one_on_all_heed_each_other(detect, run):
    detect(*hints(("cats/a.png", ON_LEFT)))
    run("detect", "in/cats", "-o", "out/cats", *MR, "--save", "mask")
    run("detect", "in/dogs", "-o", "out/dogs", *MR, *hints(("b.png", ON_RIGHT)))
    detect("--save", "map,mask")
    assert shows("out/cats/a.mask.png", LEFT) and shows("out/dogs/b.mask.png", RIGHT)
    run("detect", "in/cats", "-o", "out/cats", *MR, *hints(("a.png", {})))
    assert not stored()


def test_a_click_on_the_command_line_is_not_kept(run):
    command = "detect", "in/cats/a.png", "-o", "out", *MR, "--save", "map,objects"
    run(*command, "--click", "42,60")
    shutil.rmtree("out/.torchsal")
    run(*command)
    assert shows("out/a.png", LEFT | RIGHT) and not Path("out/corrections.jsonl").exists()


def test_a_correction_follows_its_photo_to_another_class(detect):
    detect("--save", "map,objects", *hints(("cats/a.png", ON_LEFT)))
    Path("in/cats/a.png").rename("in/dogs/c.png")
    assert "removed the objects of 1 photos" in detect("--save", "map,objects").stderr
    assert shows("out/dogs/c.png", LEFT) and not Path("out/cats/a.objects.json").exists()


def test_a_correction_follows_its_name_when_a_list_grows(run):
    for lines, more in ("in/cats/a.png", hints(("a.png", ON_LEFT))), ("in/cats/a.png\nin/dogs/b.png", ()):
        Path("list.txt").write_text(lines)
        result = run("detect", "list.txt", "-o", "out", *MR, *more)
    assert (
        result.stdout.startswith("1 done, 1 up") and list(stored()) == ["cats/a.png"] and shows("out/cats/a.png", LEFT)
    )


def test_the_hints_in_the_objects_of_0_2_0_become_corrections_once(run):
    shutil.copytree(ROOT / "tests/released/labels-0.2.0", "labels")
    shutil.copytree(SAMPLES, "photos")
    assert run("export", "labels", "--coco", "old.json", "--min-confidence", "1").stdout.startswith("1 photos")
    assert run("detect", "photos", "-o", "labels", *MR).returncode == 0
    assert stored("labels") == {"astronaut.jpg": {"clicks": [], "box": [270, 335, 512, 512]}}
    assert read_png("labels/astronaut.png")[:330].max() == 0
    for more in hints(("astronaut.jpg", {})), ():
        run("detect", "photos", "-o", "labels", *MR, *more)
    assert not stored("labels")


def test_a_bad_hint_replaces_no_good_one(detect):
    detect(*hints(("cats/a.png", ON_LEFT)))
    assert detect(*hints(("cats/a.png", {"clicks": [[900, 4]]}))).returncode == 1
    assert detect().returncode == 0 and shows("out/cats/a.png", LEFT)
    Path("out/corrections.jsonl").write_text(damaged := Path("out/corrections.jsonl").read_text() + "{oops\n")
    assert "corrections.jsonl, line 2" in detect(*hints(("dogs/b.png", ON_LEFT))).stderr
    assert Path("out/corrections.jsonl").read_text() == damaged and shows("out/cats/a.png", LEFT)


def test_lines_for_one_photo_add_up_or_are_refused(detect):
    detect(*hints(("cats/a.png", {"clicks": [[42, 60]]}), ("./in/cats/a.png", {"clicks": [[118, 60]]})))
    assert stored()["cats/a.png"]["clicks"] == [[42, 60], [118, 60]]
    assert "line 2: this photo has another box" in one_line(
        detect(*hints(("cats/a.png", ON_LEFT), ("cats/a.png", ON_RIGHT))), 1
    )
    assert "not fractions" in one_line(detect(*hints(("cats/a.png", {"clicks": [[0.3, 0.5]]}))), 1)


def test_writers_at_once_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda i: Corrections(Path("out")).update({f"{i}.jpg": Correction(Hints.of([(i, 9)]))}), range(24))
        )
    assert len(stored()) == 24


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_lists_and_hints_however_they_are_saved(run, encoding, on_disk, written):
    name = unicodedata.normalize(on_disk, "crème brûlée.png")
    spelled = unicodedata.normalize("NFC" if encoding == "cp1252" else written, name)
    for target in name, "#1.png":
        shutil.copy("in/cats/a.png", target)
    Path("list.txt").write_bytes(f"# a comment\r\n.\\{spelled}\r\n#1.png\r\n#2.png\r\n".encode(encoding))
    Path("hints.jsonl").write_bytes(
        json.dumps({"photo": f"./{spelled}"} | ON_LEFT, ensure_ascii=False, indent=2).encode(encoding)
    )
    assert run("detect", "list.txt", "-o", "out", *MR, "--hints", "hints.jsonl").stdout.startswith(
        "2 done, 0 up to date, 0"
    )
    assert shows(f"out/{name}", LEFT) and shows("out/#1.png", LEFT | RIGHT)


@given(
    st.lists(st.text("ab -.éüñ照片фΑβąłש😀\u0301", max_size=8), min_size=1, max_size=3),
    st.sampled_from(["utf-8", "utf-16"]),
)
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_names_in_any_script_are_read_as_written(stems, encoding):
    names = [f"x{stem}.jpg" for stem in stems]
    Path("list.txt").write_bytes("\n".join(names).encode(encoding))
    assert read_lines("list.txt") == names


def test_no_confidence_drops_a_corrected_photo_and_no_stale_record_passes_for_one(detect, run):
    detect("--save", "objects", *hints(("cats/a.png", ON_LEFT)))
    assert run("export", "out", "--coco", "a.json", "--min-confidence", "1").stdout.startswith(
        "1 photos, 1 objects, 1 less"
    )
    detect(*hints(("cats/a.png", ON_RIGHT)))
    assert "older than its correction" in run("export", "out", "--coco", "a.json").stderr


@pytest.mark.parametrize("method", ["dinov2", "mr"])
@pytest.mark.parametrize("scale", [1, 5])
def test_a_clicked_object_is_no_speck(method, scale):
    discs = (np.array(disc) * scale for disc in ((130, 150, 100), (340, 60, 12)))
    image, (_, small) = scene(*((*disc, RED) for disc in discs), size=(300 * scale, 400 * scale))
    clicks = [(130 * scale, 150 * scale), (340 * scale, 60 * scale)]
    _, found = torchsal.find_objects(image, method, clicks=clicks).objects
    assert found.mask[clicks[1][::-1]] and iou(found.mask, small) > 0.3
    assert torchsal.cutout(image, method, clicks=clicks).getpixel(clicks[1])[3] == 255


def test_a_shards_corrections_stay_and_a_bad_one_keeps_its_members_objects(run):
    def objects():
        with tarfile.open("out/s.tar") as shard:
            return len(json.load(shard.extractfile("./cats/a.objects.json"))["objects"])

    with tarfile.open("s.tar", "w") as shard:
        shard.add("in", ".")
    command = "detect", "s.tar", "-o", "out", *MR, "--save", "objects"
    run(*command, *hints(("s/cats/a.png", ON_LEFT)))
    assert run(*command, *hints(("s/cats/a.png", {"clicks": [[900, 4]]}))).returncode == 1 and objects() == 1
    assert run(*command).returncode == 0 and objects() == 1
    Path("out/corrections.jsonl").write_text('{"photo": "s/cats/a.png", "clicks": [[900, 4]]}')
    assert run(*command).returncode == 1 and objects() == 1
