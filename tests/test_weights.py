import os
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

import torchsal
from tests.helpers import SAMPLES, iou, one_line, python, scene


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_whole_pth_file_equals_a_cut_safetensors_file(vgg_file, tmp_path, photos, load):
    torch.save(load_file(vgg_file) | {"classifier.0.bias": torch.zeros(4)}, tmp_path / "vgg19.pth")
    whole = torchsal.load("paper-high", weights=tmp_path / "vgg19.pth")
    assert torch.equal(whole(photos[:1]), load("paper-high")(photos[:1]))
    assert sum(parameter.numel() for parameter in whole.held().parameters()) == 10_585_152


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (None, "features.25.bias is missing"),
        (torch.zeros(3), r"\(3,\), not floats \(512,\)"),
        (torch.full((512,), torch.nan), "NaN"),
    ],
)
def test_missing_and_misshapen_layers_are_refused(vgg_file, tmp_path, bias, message):
    state = load_file(vgg_file) | {"features.25.bias": bias}
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "bad.safetensors")
    with pytest.raises(torchsal.TorchsalError, match=message):
        torchsal.load("paper", weights=tmp_path / "bad.safetensors")


@pytest.mark.parametrize(("method", "options"), [("dino", {}), ("paper", {"backbone": "vgg16"})])
def test_another_networks_weights_are_refused(vgg_file, method, options):
    with pytest.raises(torchsal.TorchsalError, match="does not hold"):
        torchsal.load(method, weights=vgg_file, **options)


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"features.0.weight": Payload(str(tmp_path / "ran"))}, tmp_path / "evil.pth")
    with pytest.raises(torchsal.TorchsalError, match="not a state dict"):
        torchsal.load("paper", weights=tmp_path / "evil.pth")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_from_before_torch_1_6_is_named_and_not_run(tmp_path):
    state = {"features.0.weight": Payload(str(tmp_path / "ran"))}
    torch.save(state, tmp_path / "vgg19.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(torchsal.TorchsalError, match=r"before 1\.6.*Leave --weights out"):
        torchsal.load("paper", weights=tmp_path / "vgg19.pth")
    assert not (tmp_path / "ran").exists()


def test_vgg16_comes_from_the_hub():
    image, (disc,) = scene((70, 55, 30, (220, 40, 40)))
    assert iou(torchsal.detect(image, "paper", backbone="vgg16"), disc) > 0.7


def test_a_failed_download_names_both_ways_out(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        environment = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{unheard.getsockname()[1]}"}
        result = python("-m", "torchsal", "detect", SAMPLES, "-o", tmp_path / "maps", env=os.environ | environment)
    assert "huggingface.co" in one_line(result, 1) and "--weights" in result.stderr


@pytest.mark.parametrize("method", ["dinov2", "dino", "paper-low", "mr", "mfmr", "sr", "ft"])
def test_loading_makes_no_request_once_weights_are_cached_or_not_needed(model, method, monkeypatch):
    attempts = []
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *a, **k: attempts.append(a))
    monkeypatch.setattr(socket.socket, "connect", lambda *a: attempts.append(a))
    torchsal.load(method)
    assert not attempts


def test_a_download_asks_for_the_pinned_revision(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *a, **k: asked.append(k["revision"]))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url, **k: asked.append(url.split("/")[-2]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a, **k: asked.append(k["revision"]) or "none")
    for method, options in ("dinov2", {}), ("dino", {}), ("paper", {"backbone": "vgg16"}):
        with pytest.raises(torchsal.TorchsalError, match="no such weights file"):
            torchsal.load(method, **options)
    assert len(asked) == 9 and len(set(asked)) == 3 and all(len(revision) == 40 for revision in asked)
