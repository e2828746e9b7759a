"""Objects, confidence and hints."""

import json
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
import scipy.ndimage
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import masks_to_boxes

import torchsal
from tests.helpers import BLUE, RED, SAMPLES, YELLOW, as_pil, iou, one_line, read_png, same, scene, seeded
from torchsal.inference.objects import objects_in
from torchsal.inference.results import Result
from torchsal.methods.dinov2.clicks import _squared_distances
from torchsal.ops.hints import connected_to
from torchsal.ops.resample import resize

TWO, (LEFT, RIGHT) = scene((42, 60, 22, RED), (118, 60, 22, BLUE))


def as_result(saliency, confidence):
    return Result(Image.fromarray((saliency.float() * 255).round().byte().numpy()), confidence)


def blobs(seed, cut=0.55):
    return resize(torch.rand(1, 1, 7, 9, generator=seeded(seed)), (41, 57)) > cut


@given(st.integers(0, 999), st.sampled_from([-1, 0.3, 0.55, 0.8]))
def test_boxes_areas_and_codes_are_those_of_the_masks(seed, cut):
    mask = blobs(seed, cut)[0, 0]
    for found in objects_in(as_result(mask, 1.0)).objects:
        assert found.box == tuple(masks_to_boxes(found.mask[None])[0] + torch.tensor([0, 0, 1, 1]))
        assert found.area == found.mask.sum() and mask[found.mask].all()
        assert found.segmentation["counts"].encode() == pycocotools.mask.encode(np.asfortranarray(found.mask))["counts"]


@given(st.integers(0, 999))
def test_flooding_finds_scipys_regions(seed):
    regions, seeds = blobs(seed), torch.rand(1, 1, 41, 57, generator=seeded(seed)) > 0.998
    ids = scipy.ndimage.label(regions[0, 0])[0]
    assert np.array_equal(connected_to(regions, seeds)[0, 0], np.isin(ids, ids[(seeds & regions)[0, 0]]))


def test_objects_come_best_first_without_specks():
    _, discs = scene((30, 30, 12, RED), (100, 70, 30, RED), (150, 10, 2, RED))
    confidence, objects = objects_in(as_result(sum(discs), 0.8))
    assert [found.area for found in objects] == [discs[1].sum(), discs[0].sum()]
    assert confidence == 0.8 and 0.8 >= objects[0].score > objects[1].score > 0


def test_nothing_found_is_a_result_of_its_own(detect):
    assert torchsal.find_objects(torch.linspace(0, 1, 300).expand(3, 200, -1)) == (0, [])
    Path("in").mkdir()
    as_pil(TWO).save("in/two.png")
    as_pil(TWO * 0).save("in/blank.png")
    assert detect("--save", "objects").stdout.startswith("2 done, 0 up to date, 0 failed, 1 with nothing found")
    blank, two = (json.loads(Path(f"out/{name}.objects.json").read_text()) for name in ("blank", "two"))
    assert blank.items() >= {"width": 160, "height": 120, "confidence": 0, "objects": []}.items()
    assert sorted(found["box"][0] for found in two["objects"]) == pytest.approx([21, 97], abs=1)


def test_the_module_gives_the_confidence_that_the_function_does(model, method, options, photos):
    maps, confidence = model.predict(torch.cat([photos[2:], photos[:1] * 0]))
    assert torch.equal(maps[0], model(torch.cat([photos[2:], photos[:1] * 0]))[0]) and confidence[1] == 0
    assert torchsal.find_objects(photos[2], method, "cpu", **options(method)).confidence == pytest.approx(
        float(confidence[0]), abs=0.02
    )


def test_confidence_follows_the_true_iou(shared):
    paths = sorted((shared / "data/tuning-wide/images").iterdir())[::8]
    results = [torchsal.find_objects(path) for path in paths]
    truths = [torch.from_numpy(torchsal.read_mask(shared / "data/tuning-wide/masks" / f"{p.stem}.png")) for p in paths]
    ious = [iou(sum((o.mask for o in r.objects), truth * 0.0), truth) for r, truth in zip(results, truths, strict=True)]
    confidences = [result.confidence for result in results]
    assert scipy.stats.spearmanr(confidences, ious)[0] > 0.6 and abs(np.mean(confidences) - np.mean(ious)) < 0.1


@pytest.mark.parametrize("method", ["dinov2", "dinov2-fine"])
def test_clicks_and_boxes_choose_the_object(method):
    for hints in {"clicks": [(42, 60)]}, {"clicks": [(118, 60, 0)]}, {"box": (15, 33, 69, 87)}:
        assert iou(torchsal.detect(TWO, method, **hints), LEFT) > 0.9, hints
    assert iou(torchsal.detect(TWO, method, clicks=[(42, 60), (118, 60)]), LEFT | RIGHT) > 0.9


@pytest.mark.parametrize("prior", ["label-free", "supervised"])
@pytest.mark.parametrize("colour", [YELLOW, RED])
def test_a_click_parts_touching_objects(colour, prior):
    image, (first, second) = scene((58, 60, 25, RED), (104, 60, 25, colour))
    assert len(torchsal.find_objects(image, prior=prior).objects) == 1
    assert iou(torchsal.detect(image, prior=prior, clicks=[(104, 60), (58, 60, 0)]), second & ~first) > 0.9


def test_a_box_finds_a_small_object_in_a_large_photo(load):
    photo = resize(torchsal.read_image(SAMPLES / "astronaut.jpg")[None], (2000, 3000))
    image, (disc,) = scene((40, 40, 12, RED), size=(80, 80))
    photo[0, :, 200:280, 2500:2580], truth = image, torch.zeros(2000, 3000, dtype=torch.bool)
    truth[200:280, 2500:2580], box = disc, (2527, 227, 2554, 254)
    by_function = torchsal.detect(photo[0], box=box)
    by_module = load("dinov2")(photo, hints=torchsal.make_hints(truth.shape, box=box))[0, 0]
    assert iou(by_function, truth) > 0.85 and iou(by_module, truth) > 0.85


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"clicks": (3, 4)}, "expected clicks"),
        ({"clicks": [(160, 4)]}, "outside the 160 x 120"),
        ({"clicks": [(float("nan"), 4)]}, "expected clicks"),
        ({"box": (200, 0, 300, 50)}, "outside the 160 x 120"),
        ({"box": (0.1, 0.2, 0.9, 1)}, "not fractions"),
        ({"clicks": [(0.3, 0.5), (0.9, 0.1, 0)]}, "not fractions"),
        ({"box": (0, 0, 9)}, "not 3 numbers"),
        ({"box": (0, 0, 9, 9), "clicks": [(50, 50)]}, "outside the box"),
    ],
)
def test_wrong_hints_are_named(hints, message):
    with pytest.raises(ValueError, match=message):
        torchsal.detect(TWO, "mr", **hints)


@pytest.fixture
def two_photos(in_empty_folder):
    Path("in/x").mkdir(parents=True)
    for name in "a", "x/b":
        as_pil(TWO).save(f"in/{name}.png")


def test_a_changed_hint_redoes_only_its_photo(detect, two_photos):
    detect()
    for text, wanted in (
        ('{"photo": "x/b.png", "box": [15, 33, 69, 87]}', LEFT),
        ('\ufeff\r\n{"photo": "in\\\\x\\\\b.png", "box": [91, 33, 145, 87], "clicks": [[118, 60]]}\r\n', RIGHT),
        ('{"photo": "x/b.png"}', LEFT | RIGHT),
    ):
        Path("hints.jsonl").write_bytes(text.encode())
        assert detect("--hints", "hints.jsonl").stdout.startswith("1 done, 1 up to date, 0 failed")
        assert iou(read_png("out/x/b.png") / 255, wanted) > 0.85


def test_the_command_takes_one_photos_hints_as_the_function_does(run, two_photos):
    run(
        "detect",
        "in/a.png",
        "-o",
        "out",
        "--method",
        "mr",
        "--click",
        "42,60",
        "--click",
        "118,60,0",
        "--box",
        "9,9,150,110",
    )
    expected = torchsal.detect(TWO, "mr", clicks=[(42, 60), (118, 60, False)], box=(9, 9, 150, 110))
    assert same(read_png("out/a.png") / 255, expected) and iou(expected, LEFT) > 0.85
    assert "for one photo" in one_line(run("detect", "in", "-o", "out", "--click", "3,3"), 2)


@pytest.mark.parametrize(
    ("line", "words", "done"),
    [
        ("a.png 3 4", "line 2: expected one line such as", ""),
        ('{"photo": "a.png", "click": [3, 4]}', "line 2: unknown field click", ""),
        ('{"photo": "c.png", "clicks": [[3, 4]]}', "c.png is not among the inputs", "2 done"),
        ('{"photo": "a.png", "clicks": [[300, 4]]}', "in/a.png: the click (300, 4) is outside", "1 done"),
    ],
)
def test_a_wrong_line_of_hints_is_named(detect, two_photos, line, words, done):
    Path("hints.jsonl").write_text(f"\n{line}\n")
    result = detect("--hints", "hints.jsonl")
    assert result.returncode == 1 and words in result.stderr and result.stdout[:6] == done


def test_a_click_on_what_the_default_rejects_still_gives_an_object():
    photo, (x, y) = torchsal.read_image(SAMPLES / "astronaut.jpg"), (40, 200)
    assert torchsal.detect(photo)[y, x] < 0.1
    (flag,) = torchsal.find_objects(photo, clicks=[(x, y)]).objects
    assert flag.mask[y, x] and 2000 < flag.area < 50_000 and not flag.mask[120, 225]


@pytest.mark.parametrize("method", ["dinov2", "mr"])
def test_objects_that_are_asked_for_apart_stay_apart(method):
    image, (first, second) = scene((58, 60, 25, RED), (104, 60, 25, YELLOW))
    asked = [{"clicks": [(104, 60)]}, {"clicks": [(58, 60)]}, {"box": (2, 100, 20, 118)}]
    right, left, corner = torchsal.find_objects(image, method, objects=asked).objects
    assert iou(right.mask, second) > 0.85 and iou(left.mask, first & ~second) > 0.85
    assert not (left.mask & right.mask).any() and corner.mask[100:118, 2:20].sum() == corner.area > 0
    assert torchsal.find_objects(image, method, objects=[]) == (0, [])


def test_objects_part_along_their_edge_and_not_halfway_between_the_clicks():
    asked = [{"clicks": [(170, 340)]}, {"clicks": [(400, 420)]}]
    suit, helmet = (found.mask for found in torchsal.find_objects(SAMPLES / "astronaut.jpg", objects=asked).objects)
    # The right shoulder is nearer to the helmet's click.
    assert suit[290:330, 320:350].all() and suit[60:160, 200:245].all() and helmet[380:490, 340:470].all()


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        ({"objects": [{"clicks": [(5, 5, 0)]}]}, "needs a click on it"),
        ({"objects": {"clicks": [(5, 5)]}}, "expected objects as"),
        ({"objects": [{"click": (5, 5)}]}, "expected objects as"),
        ({"objects": [], "box": (0, 0, 9, 9)}, "each object has its own"),
        ({"objects": [{"clicks": [(500, 5)]}]}, "outside the 160 x 120"),
    ],
)
def test_wrong_objects_are_named(hints, words):
    with pytest.raises(ValueError, match=words):
        torchsal.find_objects(TWO, "mr", **hints)


def test_the_distances_to_clicks_are_scipys():
    clicks = torch.rand(1, 2, 20, 20, generator=seeded()) > 0.98
    for found, kind in zip(_squared_distances(clicks.float())[0], clicks[0], strict=True):
        np.testing.assert_allclose(20 * found.sqrt(), scipy.ndimage.distance_transform_edt(~kind), atol=1e-4)
