"""Tuning the backbone, and fitting to a reviewed folder."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch

import torchsal
from tests.helpers import BLUE, MR, RED, as_pil, scene, seeded
from torchsal.features.adapters import attach_adapters, merge_adapters, stored_adapters
from torchsal.features.dino import DinoV2Tokens
from torchsal.fitting import rounds, views
from torchsal.methods.prior import find_prior
from torchsal.ops.resample import resize

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_merged_adapters_give_what_attached_ones_do(options, photos):
    plain, tuned = (DinoV2Tokens((70,), options("dinov2")["weights"]) for _ in range(2))
    images = photos[:1, :, :70, :70] / 255
    before, attached = plain(images), attach_adapters(tuned, {})
    assert torch.allclose(tuned(images)[0], before[0], atol=1e-4)
    for adapter in attached.values():
        adapter.relative_up.normal_(0, 0.02, generator=seeded())
    merge_adapters(plain, stored_adapters(attached))
    assert all(torch.allclose(*pair, atol=1e-3) for pair in zip(plain(images), tuned(images), strict=True))
    assert (plain(images)[0] - before[0]).abs().mean() > 0.01


def test_misshapen_adapters_are_refused():
    prior = dataclasses.replace(find_prior(None, "dinov2"), adapters={"blocks.8.attn.qkv.up": torch.zeros(2, 2)})
    with pytest.raises(OSError, match="misshapen"):
        torchsal.load(prior=prior)


def test_a_fit_with_adapters_learns_a_folders_corrections(run, options, device, monkeypatch):
    monkeypatch.setitem(views.VIEW_SIDES, "dinov2", (112, 84))
    monkeypatch.setattr(rounds, "ADAPTING", dataclasses.replace(rounds.ADAPTING, epochs=4))
    scenes = [scene((40 + 5 * seed, 60, 26, RED), (120, 40 + 9 * seed, 24, BLUE), seed=seed) for seed in range(5)]
    os.mkdir("in")
    for seed, (image, _) in enumerate(scenes):
        as_pil(image).save(f"in/{seed}.png")
    lines = [{"photo": f"{seed}.png", "objects": [{"clicks": [[120, 40 + 9 * seed]]}]} for seed in range(3)]
    Path("hints.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"photo": "3.png", "status": "rejected"}])))
    run("detect", "in", "-o", "out", *MR, "--save", "objects,map")
    assert "is accepted or corrected" in run("fit", "out", "-o", "p.safetensors").stderr
    run("detect", "in", "-o", "out", *MR, "--save", "objects,map", "--hints", "hints.jsonl")

    torchsal.fit("out", adapters=True, device=device, **options("dinov2")).save("p.safetensors")
    start, fitted = find_prior(None, "dinov2"), torchsal.Prior.read("p.safetensors")
    assert fitted.settings["images"] == 3 and os.path.getsize("p.safetensors") < 8e6
    assert not any(torch.equal(start.adapters[name], weight) for name, weight in fitted.adapters.items())
    image, (red, _) = scenes[4]

    def on_the_unwanted_disc(prior):
        model = torchsal.load(prior=prior, glance_size=112, **options("dinov2"))
        logits = model.held().logits(model.encode(model.shrink(image[None])))
        return resize(logits, red.shape)[0, 0, red].mean()

    assert on_the_unwanted_disc(fitted) < on_the_unwanted_disc(start) - 0.5
    assert not Path("out/.torchsal/fit").exists()
