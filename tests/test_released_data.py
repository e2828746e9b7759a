"""What users stored with torchsal 0.1.0 and 0.2.0 still opens. released/ holds what those gave."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import torchsal
from tests.helpers import ROOT, SAMPLES, read_png, same
from torchsal.ops.resample import resize

RELEASED = ROOT / "tests/released"
PRIOR_OF_FORMAT_1 = ROOT / "torchsal/methods/dino/label-free.safetensors"


def test_a_prior_of_format_1_brings_dino_and_gives_the_maps_it_gave(run, in_empty_folder):
    assert safe_open(PRIOR_OF_FORMAT_1, "pt").metadata()["format_version"] == "1"
    shutil.copy(PRIOR_OF_FORMAT_1, "old.safetensors")
    assert (
        "dino on" in run("detect", SAMPLES, "-o", "maps", "--prior", "old.safetensors", "--precision", "float32").stderr
    )
    for path, expected in zip(
        sorted(Path("maps").iterdir()), read_png(RELEASED / "dino-maps.png").chunk(4, 1), strict=True
    ):
        assert same(resize(read_png(path)[None, None] / 255, (96, 96))[0, 0], expected / 255), path.name


def test_a_prior_of_format_1_saves_as_the_present_one(tmp_path):
    old = torchsal.Prior.read(PRIOR_OF_FORMAT_1)
    old.save(tmp_path / "new.safetensors")
    new = torchsal.Prior.read(tmp_path / "new.safetensors")
    assert (new.digest, new.settings, new.layout) == (old.digest, old.settings, old.layout)
    assert torchsal.load(prior=new).name == "dino"


@pytest.mark.parametrize(("method", "column"), [("dinov2", 0), ("dinov2-fine", 1)])
def test_a_prior_of_format_2_finds_what_it_found_as_surely(photos, method, column):
    released = json.loads((RELEASED / "prior-0.2.0.json").read_text())
    options = {"prior": RELEASED / "prior-0.2.0.safetensors", "precision": "float32"}
    # It now has a refiner, which moves only the outline.
    maps = torchsal.load(method, **options)(photos, size=96)
    assert same(maps[:, 0].flatten(0, 1), read_png(RELEASED / "dinov2-maps.png").chunk(2, 1)[column] / 255)
    _, confidence = torchsal.load(method, working_size=(280, 560)[column], **options).predict(photos)
    assert confidence.tolist() == pytest.approx(released["confidence"][column], abs=0.01)


def checkpoint(method):
    shapes = json.loads((RELEASED / "state-dicts.json").read_text())[method]
    head = {"head.weight": torch.ones(1, 1), "head.bias": torch.ones(1)}
    return head | {f"prior.{name}": torch.full(shape, 0.5, dtype=torch.bfloat16) for name, shape in shapes.items()}


@pytest.mark.parametrize("method", ["dino-fast", "paper"])
def test_a_checkpoint_that_holds_the_weights_loads_strictly_and_whole(model, method):
    parent = nn.ModuleDict({"head": nn.Linear(1, 1), "prior": model})
    parent.load_state_dict(checkpoint(method), strict=True)
    assert parent["head"].bias == 1 and all((weight == 0.5).all() for weight in model.held().parameters())
    with pytest.raises(RuntimeError, match=r"Unexpected.*prior\.other"):
        parent.load_state_dict(checkpoint(method) | {"prior.other": torch.ones(1)})


def test_a_checkpoint_of_the_former_default_loads_and_says_so(load):
    parent = nn.ModuleDict({"head": nn.Linear(1, 1), "prior": load("dinov2")})
    with pytest.warns(UserWarning, match=r'torchsal.load\("dino"\)'):
        parent.load_state_dict(checkpoint("dino-fast"), strict=True)
    assert parent["head"].bias == 1


def test_the_changelogs_step_loads_an_optimiser_of_0_1_0(load):
    head, frozen = nn.Linear(1, 1), [torch.zeros(1)] * 3
    old = torch.optim.AdamW([head.weight, *frozen, head.bias])
    head(torch.full((1,), 2.0)).backward()
    old.step()
    saved, optimiser = old.state_dict(), torch.optim.AdamW(nn.Sequential(head, load("dino-fast")).parameters())
    for group in saved["param_groups"]:
        group["params"] = [i for i in group["params"] if i in saved["state"]]
    optimiser.load_state_dict(saved)
    assert optimiser.state[head.bias]["exp_avg"] == old.state[head.bias]["exp_avg"] != old.state[head.weight]["exp_avg"]
