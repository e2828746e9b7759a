import dataclasses
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torchsal
from tests.helpers import ROOT, SAMPLES, as_pil, iou, one_line, python, read_png, same, save_scene, scene, seeded
from torchsal.features.vit import DINO, DINOV2, DINOV2_BACKBONES
from torchsal.fitting import muon, training, views
from torchsal.fitting.cache import open_cache
from torchsal.io.weights import HubModel, fetch
from torchsal.methods.dinov2.network import SaliencyNetwork
from torchsal.ops.confidence import calibrate
from torchsal.runtime.progress import Reporter

pytestmark = pytest.mark.usefixtures("in_empty_folder")

SHIPPED = {path.parent.name + " " + path.stem: path for path in (ROOT / "torchsal/methods").glob("*/*.safetensors")}


def two_discs(seed):
    left, right = (220, 40, 40), (40, 60, 230)
    image, masks = scene((40 + seed, 60, 22, left), (120, 55 + seed, 22, right), seed=seed)
    return (image.flip(2), [mask.flip(1) for mask in masks]) if seed % 2 else (image, masks)


def save_two_discs(count, masks):
    Path("in").mkdir()
    for seed in range(count):
        image, (red, _) = two_discs(seed)
        as_pil(image).save(f"in/{seed}.jpg", quality=95)
        if seed < masks:
            Image.fromarray(np.asarray(red)).save(f"in/{seed}.png")


def test_dinos_fit_needs_no_labels(run):
    discs = [save_scene(Path(f"in/{seed}.jpg"), seed, size=(120, 160)) for seed in range(8)]
    result = run("fit", "in", "-o", "p.safetensors", "--max-images", "4", "--method", "dino")
    assert result.stdout.startswith("fitted to 4 photos")
    assert torchsal.Prior.read("p.safetensors").settings["labels"] == "own output"
    run("detect", "in", "-o", "maps", "--method", "dino")
    assert run("detect", "in", "-o", "maps", "--prior", "p.safetensors").stdout.startswith("8 done")
    assert iou(read_png("maps/7.png") / 255, discs[7]) > 0.85


def test_masks_teach_dino_which_object_is_wanted_and_a_refit_is_noticed():
    save_two_discs(8, masks=8)
    image, (red, blue) = two_discs(9)
    prior = shutil.copyfile(SHIPPED["dino label-free"], "p.safetensors")
    assert torchsal.detect(image, prior=prior)[blue].mean() > 0.8
    torchsal.fit("in", masks="in", method="dino").save(prior)
    assert iou(torchsal.detect(image, prior=prior), red) > 0.8


def test_masks_for_some_photos_teach_the_default_and_are_scored(run):
    save_two_discs(12, masks=10)
    Path("in/bad.jpg").touch()
    result = run("fit", "in", "--masks", "in", "-o", "p.safetensors")
    assert result.returncode == 1 and "bad.jpg" in result.stderr and "10 of 13 photos have masks" in result.stderr
    scores = torchsal.Prior.read("p.safetensors").settings["held_out"]
    assert f"on 2 held-out photos: {scores['before']:.3f} before, {scores['after']:.3f} after" in result.stdout
    assert scores["before"] < 0.6 < 0.85 < scores["after"] and not list(Path("cache/torchsal").iterdir())
    image, (red, _) = two_discs(15)
    assert iou(torchsal.detect(image, prior="p.safetensors"), red) > 0.85


def test_a_handful_does_no_harm_and_an_interrupted_fit_goes_on(monkeypatch, load, photos):
    given = SAMPLES / "astronaut.jpg", SAMPLES / "rocket.jpg"
    described, steps = [], []

    def stopping(function, calls, stop):
        def call(*arguments):
            calls.append(1)
            if len(calls) == stop:
                raise KeyboardInterrupt
            return function(*arguments)

        return call

    monkeypatch.setattr(training, "_SAVE_EVERY_S", 0)
    with monkeypatch.context() as counting:
        counting.setattr(SaliencyNetwork, "describe", stopping(SaliencyNetwork.describe, described, None))
        counting.setattr(training, "_loss", stopping(training._loss, steps, None))
        whole = torchsal.fit(given, device="cpu")
    assert same(load("dinov2", prior=whole)(photos[1:]), load("dinov2")(photos[1:]), 0.02)
    needed, described, steps = (len(described), len(steps)), [], []
    monkeypatch.setattr(SaliencyNetwork, "describe", stopping(SaliencyNetwork.describe, described, 4))
    monkeypatch.setattr(training, "_loss", stopping(training._loss, steps, 5))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            torchsal.fit(given, device="cpu")
    resumed = torchsal.fit(given, device="cpu")
    # Only the two calls that were interrupted are made twice.
    assert resumed.digest == whole.digest and (len(described), len(steps)) == (needed[0] + 1, needed[1] + 1)


def test_a_fit_runs_on_the_device_and_not_on_the_default_one(device, options, monkeypatch):
    monkeypatch.setitem(views.VIEW_SIDES, "dinov2", (140, 98))
    save_two_discs(5, masks=5)
    with torch.device("meta"):
        scores = torchsal.fit("in", "in", device=device, **options("dinov2")).settings["held_out"]
    assert scores["after"] > scores["before"]


def test_a_fit_from_scratch_learns_from_dino():
    discs = [save_scene(Path(f"in/{seed}.jpg"), seed, size=(120, 160)) for seed in range(3)]
    prior = torchsal.fit("in", from_scratch=True, cache="kept")
    assert prior.settings["start"] is None and iou(torchsal.detect("in/2.jpg", prior=prior), discs[2]) > 0.85
    assert len(list(Path("kept").glob("labels-*"))) == 2


def test_muon_makes_an_update_nearly_orthogonal():
    matrix = torch.randn(64, 200, generator=seeded()) * torch.logspace(0, -1, 64)[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(muon._orthogonal(matrix.T).T - left @ right, 2) < 0.35


def test_a_fit_that_scores_worse_keeps_its_start_and_learns_its_own_confidence(run):
    save_two_discs(5, masks=5)
    # The held-out mask asks for both discs, as the start gives them, and the others for the red one alone.
    Image.fromarray(np.asarray(torch.logical_or(*two_discs(4)[1]))).save("in/4.png")
    assert "its start is kept" in run("fit", "in", "--masks", "in", "-o", "p.safetensors").stderr
    fitted, start = torchsal.Prior.read("p.safetensors"), torchsal.Prior.read(SHIPPED["dinov2 supervised"])
    assert fitted.digest == start.digest and fitted.settings["held_out"]["after"] > 0.85
    assert all(fitted.calibration[name] != weights for name, weights in start.calibration.items())


def test_calibration_finds_known_weights():
    measures, weights = torch.randn(4000, 4, generator=seeded()) / 2, torch.tensor([1.2, 1, -1, 0.3, 0])
    found = calibrate(measures, (weights[0] + measures @ weights[1:]).sigmoid(), (0.0,) * 5)
    assert found == pytest.approx(weights.tolist(), abs=0.02)


def test_a_prior_brings_its_own_backbone_graphs_and_calibration(monkeypatch, photos):
    vit = timm.models.VisionTransformer(
        70, 14, embed_dim=32, depth=12, num_heads=2, reg_tokens=4, no_embed_class=True, init_values=1
    )
    save_file(vit.state_dict(), "tiny.safetensors")
    tiny = dataclasses.replace(DINOV2, hub=HubModel("tiny", "main"), width=32, heads=2, trained_size=70)
    monkeypatch.setitem(DINOV2_BACKBONES, "tiny", tiny)
    save_two_discs(2, masks=2)
    prior = torchsal.fit("in", "in", from_scratch=True, backbone="tiny", weights="tiny.safetensors")

    def predict(**changes):
        dataclasses.replace(prior, **changes).save("p.safetensors")
        return torchsal.load(prior="p.safetensors", weights="tiny.safetensors").predict(two_discs(0)[0][None])

    maps, confidence = predict()
    assert iou(maps[0, 0], two_discs(0)[1][0]) > 0.5
    assert not torch.equal(predict(layout=prior.layout | {"alpha": 0.3}).maps, maps)
    assert predict(calibration=dict.fromkeys(prior.calibration, (0,) * 7)).confidence == 0.5 != confidence


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dinov2 label-free", {"format_version": "4"}, "version is 4"),
        ("dinov2 label-free", {"layout": '{"blocks": [1]}'}, "other blocks"),
        ("dinov2 label-free", {"weights": "0123"}, "other weights"),
        ("dinov2 label-free", {"backbone": "other"}, "fitted for other"),
        ("dinov2 label-free", {"calibration": '{"global": [1]}'}, "calibration is damaged"),
        ("dinov2 label-free", {}, "misshapen"),
        ("dino label-free", {"backbone": "other"}, "fitted for other"),
        ("dino label-free", {"format": ""}, "not made by"),
        (
            "dino label-free",
            {"settings": f'{{"blocks": {{"look": [9, 8]}}, "weights": "{DINO.digests[0]}"}}'},
            "other blocks",
        ),
        ("dino label-free", {}, "misshapen"),
    ],
)
def test_a_prior_that_does_not_fit_is_refused(name, change, message):
    tensors = {key: tensor if change else tensor.flatten()[:0] for key, tensor in load_file(SHIPPED[name]).items()}
    save_file(tensors, "p.safetensors", safe_open(SHIPPED[name], "pt").metadata() | change)
    with pytest.raises(torchsal.TorchsalError, match=message):
        torchsal.load(prior="p.safetensors")


def test_a_prior_serves_its_own_family_and_weights_in_any_precision():
    with pytest.raises(ValueError, match="for the dino methods"):
        torchsal.load("dinov2-fast", prior=SHIPPED["dino label-free"])
    halves = {name: tensor.half() for name, tensor in load_file(fetch(DINO.hub)).items()}
    save_file(halves, "half.safetensors")
    save_file(halves | {"cls_token": halves["cls_token"] * 2}, "other.safetensors")
    assert torchsal.load("dino", weights="half.safetensors").name == "dino"
    with pytest.raises(torchsal.TorchsalError, match="other weights"):
        torchsal.load("dino", weights="other.safetensors")


def test_fit_refuses_missing_masks_and_spares_other_files(run, tmp_path):
    assert "no mask for 4 of 4" in one_line(run("fit", SAMPLES, "--masks", tmp_path, "-o", "p.safetensors"), 1)
    Path("weights.safetensors").write_text("precious")
    assert "not a prior" in one_line(run("fit", SAMPLES, "-o", "weights.safetensors"), 1)
    prior = torchsal.Prior.read(SHIPPED["dinov2 supervised"])
    with pytest.raises(OSError, match="not a prior"):
        prior.save("weights.safetensors")
    for settings in prior.settings, {"images": 1}:
        dataclasses.replace(prior, settings=settings).save("p.safetensors")
    assert torchsal.Prior.read("p.safetensors").settings == {"images": 1}


def test_masks_that_are_sideways_or_all_empty_are_refused(run):
    save_two_discs(2, masks=2)
    Image.open("in/1.png").transpose(Image.Transpose.ROTATE_90).save("in/1.png")
    assert "1.png is turned sideways" in one_line(run("fit", "in", "--masks", "in", "-o", "p.safetensors"), 1)
    for index in range(2):
        Image.new("L", (160, 120)).save(f"in/{index}.png")
    assert "each is empty" in one_line(run("fit", "in", "--masks", "in", "-o", "p.safetensors"), 1)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
def test_a_full_disk_is_one_line():
    save_two_discs(2, masks=2)
    script = (
        "import resource, torchsal.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2); torchsal.cli.main()"
    )
    result = python(
        "-c",
        script,
        "fit",
        "in",
        "--masks",
        "in",
        "-o",
        "p.safetensors",
        "--cache",
        "kept",
        "--weights",
        fetch(DINOV2.hub),
    )
    assert "cannot write kept/" in one_line(result, 1)


def test_fits_take_turns_at_a_cache_which_keeps_only_the_last_ones_files():
    def fit(key, source):
        with open_cache("kept", key, Reporter(quiet=True)) as cache:
            events.append("start")
            cache.path("photos").touch()
            cache.path("labels", source).touch()
            time.sleep(0.05)
            events.append("end")

    events = []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fit, "aab", "xyz"))
    assert events == ["start", "end"] * 3 and len(list(Path("kept").glob("*-rows"))) == 2


def test_features_are_not_reused_after_a_change_to_the_cues(load):
    network, paths, prior = (
        load("dinov2").held(),
        [str(SAMPLES / "cat.jpg")],
        torchsal.Prior.read(SHIPPED["dinov2 supervised"]),
    )
    other = dataclasses.replace(prior, layout=prior.layout | {"alpha": 0.8})
    assert views.cache_key(paths, network, prior) != views.cache_key(paths, network, other)
