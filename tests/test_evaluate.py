import csv
import json

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image

import torchsal
from tests.helpers import SAMPLES, files_in, one_line, save_scene
from torchsal.inference.predictor import Predictor

TRUTH = np.zeros((20, 40), bool)
TRUTH[5:15, 10:20] = True


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)


def palette(colour):
    image = Image.fromarray(TRUTH.astype(np.uint8))
    image.putpalette([0, 0, 0, *colour])
    return image


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a", "deep/=b":
        save(tmp_path / f"masks/{name}.png", TRUTH)
        save(tmp_path / f"exact/{name}.PNG", TRUTH * np.uint8(255))
        save(tmp_path / f"[b]$shifted/{name}.bmp", np.roll(TRUTH, 5, 1) * np.uint8(255))


def test_folders_score_side_by_side_under_their_names_as_typed(run):
    scores = json.loads(run("evaluate", "masks", "./exact/", "[b]$shifted", "--json").stdout)
    assert list(scores) == ["./exact/", "[b]$shifted"]
    exact, shifted = scores.values()
    assert [exact[k] for k in ("precision", "recall", "f_measure", "auc", "max_f", "iou", "mae")] == [1] * 6 + [0]
    assert [shifted[k] for k in ("precision", "iou", "mae", "images")] == pytest.approx([0.5, 1 / 3, 0.125, 2])


def test_table_csv_and_plots(run, tmp_path):
    for folder in "masks", "exact":
        save(tmp_path / folder / "=cmd().png", TRUTH)
    save(tmp_path / "[b]$shifted/=cmd().png", TRUTH)
    result = run("evaluate", "masks", "exact", "[b]$shifted", "--csv", "out/scores.csv", "--plots", "out")
    assert "[b]$shifted" in result.stdout and "0.556" in result.stdout
    assert files_in(tmp_path / "out") == ["f_measure_bars.png", "pr_curves.png", "roc_curves.png", "scores.csv"]
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").read_text().splitlines()))
    assert [row["image"] for row in rows[::2]] == ["'=cmd()", "a", "deep/=b"]
    assert float(rows[3]["iou"]) == pytest.approx(1 / 3, abs=1e-6)


@pytest.mark.parametrize(
    "mask",
    [
        TRUTH.astype(np.uint8),
        TRUTH.astype(np.uint16),
        TRUTH * np.uint16(255),
        TRUTH * np.uint16(65535),
        np.dstack([TRUTH * np.uint8(255)] * 3),
        np.where(TRUTH, 129, 128).astype(np.uint8),
        palette((255, 255, 255)),
        palette((128, 0, 0)),
        palette((1, 1, 1)),
    ],
)
def test_every_kind_of_mask_reads_the_same_beside_its_photo(tmp_path, mask):
    save(tmp_path / "masks/a.png", mask)
    save_scene(tmp_path / "masks/a.jpg")
    assert torchsal.evaluate("masks", "exact")["exact"].figures()["iou"] == 1


def test_resized_maps_are_counted(run, tmp_path):
    save(tmp_path / "exact/a.PNG", (TRUTH * np.uint8(255)).repeat(2, 0).repeat(2, 1))
    result = run("evaluate", "masks", "exact", "--json")
    assert "1 of 2 maps were resized" in result.stderr
    assert json.loads(result.stdout)["exact"].items() >= {"resized": 1, "iou": 1}.items()


def test_rescale_stretches_dim_maps(run, tmp_path):
    save(tmp_path / "exact/a.PNG", TRUTH * np.uint8(100))
    ious = [
        json.loads(run("evaluate", "masks", "exact", "--json", *f).stdout)["exact"]["iou"] for f in ([], ["--rescale"])
    ]
    assert ious == [0.5, 1]


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_missing_or_broken_map_gives_no_score(run, tmp_path, spoil):
    spoil(tmp_path / "exact/deep/=b.PNG")
    result = run("evaluate", "masks", "exact", "--csv", "out/scores.csv")
    assert "deep/=b" in one_line(result, 1) and not result.stdout and not files_in(tmp_path / "out")


def test_explain_draws_the_one_real_pass(method, options, monkeypatch):
    passes, trace = [], Predictor.forward_intermediates
    monkeypatch.setattr(Predictor, "forward_intermediates", lambda *arguments: passes.append(1) or trace(*arguments))
    panels = {
        a.get_title(): a.images[0].get_array()
        for a in torchsal.explain(SAMPLES / "cat.jpg", method, **options(method)).axes
    }
    assert len(passes) == 1
    np.testing.assert_allclose(
        panels["result"], torchsal.detect(SAMPLES / "cat.jpg", method, **options(method)), atol=1e-3
    )
    if method == "paper":
        assert {"superpixels", "Gabor", "VGG block 4", "top border", "right border", "product", "seeds"} < set(panels)
    if method == "dinov2":
        assert {"things: top border", "things: border prior", "things: right border", "probability"} < set(panels)
    if method == "dino":
        assert {"global: probability", "window", "crop: left border", "crop: seeds", "refined"} < set(panels)


def test_explain_writes_a_figure_but_not_over_its_photo(run, tmp_path):
    save_scene(tmp_path / "photo.png")
    assert run("explain", "photo.png", "-o", "steps.png", "--method", "mr").returncode == 0
    assert Image.open(tmp_path / "steps.png").width > 1000
    assert "is an input" in one_line(run("explain", "photo.png", "-o", "./photo.png", "--method", "mr"), 2)


def test_masks_as_people_save_them(shared):
    expected = np.asarray(Image.open(shared / "masks/reference.png")) > 128
    for path in (shared / "masks").glob("*.png"):
        assert np.array_equal(torchsal.read_mask(path), expected), path.name


def two_objects(first, second, void=0, dtype=np.uint8):
    values = np.zeros(TRUTH.shape, dtype)
    values[scipy.ndimage.binary_dilation(TRUTH | np.roll(TRUTH, 16, 1), iterations=2)] = void
    values[TRUTH], values[np.roll(TRUTH, 16, 1)] = first, second
    return values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (two_objects(1, 2), (1, 1)),
        (two_objects(7, 15), (1, 1)),
        (two_objects(1000, 2000, dtype=np.int32), (1, 1)),
        (two_objects(15, 15, void=255), (1, 1)),
        (two_objects(60, 200, void=255), (1, 1)),
        (two_objects(255, 85), (1, 0)),
        (two_objects(21, 170), (0, 1)),
        (two_objects(255, 255, void=100), (1, 1)),
    ],
)
def test_files_and_tensors_follow_one_rule(tmp_path, values, expected):
    save(tmp_path / "m.png", values.astype(np.uint16) if values.max() > 255 else values)
    expected = two_objects(*expected, dtype=bool)
    assert np.array_equal(torchsal.read_mask("m.png"), expected)
    assert torchsal.metrics.score(torch.from_numpy(expected)[None], torch.from_numpy(values)[None])["iou"] == 1


@pytest.mark.parametrize("values", [(100, 200), (21, 85), (2, 255)])
def test_a_mask_that_could_be_either_kind_asks_which(run, tmp_path, values):
    save(tmp_path / "masks/a.png", two_objects(*values))
    assert "--mask-kind ids or graded" in one_line(run("evaluate", "masks", "exact"), 1)
    assert run("evaluate", "masks", "exact", "--mask-kind", "graded").returncode == 0
    assert torchsal.read_mask("masks/a.png", "ids")[TRUTH].all()
    assert not torchsal.read_mask("masks/a.png", "graded")[TRUTH].any()


def test_a_map_of_zeros_and_ones_is_binary(tmp_path):
    save(tmp_path / "exact/a.PNG", TRUTH.astype(np.uint8))
    assert torchsal.evaluate("masks", "exact")["exact"].figures()["iou"] == 1
    truth = torch.from_numpy(TRUTH)[None]
    assert torchsal.metrics.score(truth.byte(), truth)["iou"] == 1
    assert torchsal.metrics.score(truth / 255, truth)["iou"] == 0


def test_a_jpeg_mask_beside_photos_counts_and_a_photo_with_no_mask_does_not(tmp_path):
    for name in "a", "unlabelled":
        save(tmp_path / f"masks/{name}.jpg", Image.open(SAMPLES / "cat.jpg"))
    for name in "masks/b.jpg", "exact/b.png":
        save(tmp_path / name, TRUTH * np.uint8(255))
    assert torchsal.evaluate("masks", "exact")["exact"].figures().items() >= {"images": 3, "iou": 1}.items()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_photos_are_not_ground_truth(run, tmp_path, mode):
    save(tmp_path / "photos/a.jpg", Image.open(SAMPLES / "cat.jpg").convert(mode))
    assert "looks like a photo" in one_line(run("evaluate", "photos", "masks"), 1)


def test_saved_masks_pair_as_maps_and_as_truth(run, tmp_path):
    save(tmp_path / "truth/a.png", save_scene(tmp_path / "in/a.jpg").numpy())
    run("detect", "in", "-o", "out", "--method", "mr", "--save", "mask,cutout,overlay")
    assert torchsal.evaluate("truth", "out")["out"].figures()["iou"] > 0.85
    assert torchsal.evaluate("out", "truth")["truth"].figures()["iou"] > 0.85


def test_several_data_sets_make_one_table(run, tmp_path):
    for name, shift in ("A", 0), ("B_2", 5):
        for folder, picture in ("truth", TRUTH), ("ours", TRUTH), ("theirs", np.roll(TRUTH, shift, 1)):
            save(tmp_path / folder / name / "a.png", picture)
    command = "evaluate", "truth/{set}", "ours/{set}", "theirs/{set}", "--sets", "A,B_2", "--names", "Ours,T|h%e"
    assert run(*command, "--metrics", "iou,mae", "--format", "markdown").stdout.splitlines() == [
        r"| Method | A IoU | A MAE | B\_2 IoU | B\_2 MAE |",
        "| --- | ---: | ---: | ---: | ---: |",
        "| Ours | **1.000** | **0.000** | **1.000** | **0.000** |",
        r"| T\|h%e | **1.000** | **0.000** | 0.333 | 0.125 |",
    ]
    latex = run(*command, "--metrics", "iou", "--format", "latex", "--plots", "figures", "--plot-format", "pdf").stdout
    assert r"T\textbar{}h\%e & \textbf{1.000} & 0.333 \\" in latex and r"\multicolumn{1}{c}{B\_2}" in latex
    assert (tmp_path / "figures/B_2/pr_curves.pdf").read_bytes().startswith(b"%PDF")
    assert json.loads(run(*command, "--json").stdout)["theirs/{set}"]["B_2"]["mae"] == 0.125


@pytest.mark.parametrize("dimming", [2, 4, 16])
def test_a_dim_photo_behind_a_white_object_is_background(tmp_path, dimming):
    truth = np.kron(TRUTH, np.ones((8, 8), bool))
    ghost = np.asarray(Image.open(SAMPLES / "coffee.jpg").convert("L").resize(truth.shape[::-1])) // dimming
    save(tmp_path / "m.png", np.where(truth, np.uint8(255), ghost))
    assert np.array_equal(torchsal.read_mask("m.png"), truth)
