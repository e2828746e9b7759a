"""Inside another model's training, nothing about that training changes."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchsal
from tests.helpers import ROOT, difference, python
from torchsal.methods import METHODS

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOLERANCE = 1e-3


@pytest.fixture
def batch(photos):
    return photos[1:2] / 255


def test_it_stays_frozen(model, batch):
    before, head = model(batch), nn.Conv2d(3, 1, 1)
    parent = nn.ModuleDict({"head": head, "prior": model}).train().requires_grad_(True).to_empty(device="cpu")
    for layer in parent.modules():
        for parameter in layer.parameters(recurse=False):
            nn.init.normal_(parameter)
    assert list(parent.state_dict()) == ["head.weight", "head.bias"] and list(parent.modules()) == [parent, head, model]
    parent.load_state_dict(nn.ModuleDict({"head": head}).state_dict(), strict=True)
    parent.apply(lambda layer: nn.init.zeros_(layer.weight) if isinstance(layer, nn.Conv2d | nn.Linear) else None)
    assert head.training and not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model.held().parameters()) and not list(model.buffers())
    optimiser = torch.optim.AdamW(parent.parameters(), lr=1)
    saliency = model(batch.requires_grad_())
    assert not saliency.requires_grad and not saliency.is_inference()
    (head(batch) * saliency).sum().backward()
    optimiser.step()
    assert head.weight.any() and torch.equal(model(batch), before)


def test_it_leaves_global_state_alone(method, options, batch):
    def state():
        flags = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.get_num_threads()
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            flags,
            torch.is_grad_enabled(),
        )

    before = state()
    torchsal.load(method, **options(method))(batch)
    assert state() == before


def test_precision_and_layout_around_it_do_not_matter(model, batch, device):
    model, batch = model.to(device), batch.to(device)
    expected = model(batch)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(device.type, dtype):
            assert model(batch).dtype == torch.float32 and difference(model(batch), expected) < TOLERANCE
    for form in batch.contiguous(), batch.contiguous(memory_format=torch.channels_last), batch.mT.contiguous().mT:
        assert difference(model(form), expected) < TOLERANCE
    parent = nn.Sequential(model).half().to(memory_format=torch.channels_last)
    assert difference(parent(batch.half()), expected) < TOLERANCE
    assert difference(parent.to(device, torch.float64)(batch.double()), expected) < TOLERANCE


@pytest.mark.parametrize("size", [(20, 30), (900, 900)])
def test_an_empty_batch_gives_an_empty_result(model, size):
    assert model(torch.zeros(0, 3, *size)).shape == (0, 1, *size)
    assert model([]) == []


def test_it_survives_copies(model, batch):
    expected, layers = model(batch), model.held()
    state = copy.deepcopy(layers.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(model))(batch), expected)
    assert torch.equal(copy.deepcopy(model)(batch), expected)
    if state:
        layers.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in state.items()})
        assert not torch.equal(model(batch), expected)
    layers.load_state_dict(state)
    assert torch.equal(model(batch), expected)


def test_it_takes_a_normalised_batch(load, method, batch):
    normalised = (batch - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    assert torch.equal(load(method, mean=MEAN, std=STD)(normalised), load(method)(batch))


def test_a_model_first_used_under_inference_mode_still_serves_training(batch):
    with torch.inference_mode():
        torchsal.detect(batch[0], "dino-fast", glance_size=128)
    assert not torchsal.detect(batch[0], "dino-fast", glance_size=128).is_inference()


def test_distributed_data_parallel(vgg_file):
    result = python(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "tests.ddp_step", vgg_file, cwd=ROOT
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("trained") == 2 * len(METHODS)


@pytest.mark.parametrize("method", ["dinov2-fast", "paper-low"])
def test_it_follows_its_parent_to_another_device(model):
    nn.Sequential(model).to("meta", torch.float16)
    assert {(p.device.type, p.dtype == torch.float16) for p in model.held().parameters()} == {("meta", False)}
