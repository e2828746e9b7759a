import math

import kornia
import numpy as np
import pytest
import scipy.ndimage
import timm
import torch
import torch.nn.functional as F
from skimage.color import rgb2lab

import torchsal
from benchmarks import reference
from tests.helpers import same, seeded
from torchsal.features.dino import DinoKeys, DinoV2Tokens
from torchsal.features.network import network_dtype
from torchsal.features.vit import DINO, DINOV2
from torchsal.io.weights import fetch
from torchsal.ops.refine import blur
from torchsal.runtime import private


def test_lab_is_kornias_and_scikit_images(device):
    images = torch.rand(2, 3, 16, 16, generator=seeded()) ** 3
    lab = torchsal.to_lab(images.to(device)).cpu()
    torch.testing.assert_close(lab, kornia.color.rgb_to_lab(images), atol=2e-3, rtol=0)
    np.testing.assert_allclose(lab, rgb2lab(images.numpy(), channel_axis=1), atol=2e-3)


def test_blur_is_scipys(device):
    images = torch.rand(1, 2, 20, 30, generator=seeded())
    expected = scipy.ndimage.gaussian_filter(images, 1, mode="mirror", truncate=3, axes=(2, 3))
    np.testing.assert_allclose(blur(images.to(device), 1.0).cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(48, 64), (33, 21)])
def test_log_gabor_is_the_references(device, shape):
    lightness = torch.rand(shape, generator=seeded()) * 100
    responses = torchsal.log_gabor(lightness[None, None].to(device))[0].cpu()
    np.testing.assert_allclose(responses, reference.log_gabor(lightness.numpy()), atol=2e-3)


def test_a_grating_excites_its_own_filter_at_half_its_amplitude():
    responses = torchsal.log_gabor(torch.cos(torch.arange(48) * 2 * math.pi / 6).expand(1, 1, 48, 48)).mean((0, 2, 3))
    assert responses.argmax() == 12
    assert responses[12] == pytest.approx(0.5, abs=1e-3)


def test_a_stride_samples_the_centres_of_blocks():
    lightness = torch.rand(1, 1, 45, 33, generator=seeded())
    torch.testing.assert_close(torchsal.log_gabor(lightness, 3), torchsal.log_gabor(lightness)[..., 1::3, 1::3])


def test_lbp_reads_clockwise_from_the_top_left(device):
    patch = torch.tensor([[9.0, 1, 5], [1, 5, 1], [1, 1, 7]], device=device)
    assert torchsal.lbp(patch[None, None])[0, 0, 1, 1] == 0b10101000


def timms(architecture, size):
    """Give timm's own network, from the revision that torchsal pins."""
    name, pinned = architecture.hub.repository.removeprefix("timm/"), {"file": fetch(architecture.hub)}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=pinned, img_size=size).eval()


def test_dino_keys_and_attention_are_timms(photos):
    vit, seen = timms(DINO, 160), []
    for block in 9, 11:
        vit.blocks[block].attn.qkv.register_forward_hook(lambda layer, inputs, output: seen.append(output.chunk(3, -1)))
    images, network = photos[:1, :, :160, :160] / 255, DinoKeys((160,))
    with torch.no_grad():
        vit(
            (images - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
            / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        )
        keys, attention = network(images, (10, 12))
    expected = torch.cat([F.normalize(key[:, 1:], dim=-1) for _, key, _ in seen], -1)
    torch.testing.assert_close(keys, expected, atol=1e-4, rtol=0)
    query, key = (part.view(-1, 6, 64).transpose(0, 1) for part in seen[1][:2])
    torch.testing.assert_close(
        attention[0, :, 0], (query @ key.mT / 8).softmax(-1)[:, 0, 1:].mean(0), atol=1e-4, rtol=0
    )
    # With gradients on, the plain layers run in place of the packed ones.
    torch.testing.assert_close(network(images, (10, 12))[0], keys, atol=1e-4, rtol=0)


def test_dinov2_tokens_and_attention_are_timms(photos):
    vit, seen = timms(DINOV2, 140), []
    vit.blocks[10].attn.qkv.register_forward_hook(lambda layer, inputs, output: seen.append(output.chunk(3, -1)))
    images, network = photos[:1, :, :140, :140] / 255, DinoV2Tokens((140,))
    with torch.no_grad():
        last, layers = vit.forward_intermediates(network.standardise(images), [2, 11], norm=True, output_fmt="NLC")
        patches, class_token, attention = network(images, (3, 12), (11,))
    torch.testing.assert_close(patches, torch.stack(layers, dim=2), atol=1e-3, rtol=0)
    torch.testing.assert_close(class_token, last[:, :1], atol=1e-3, rtol=0)
    query, key = (part.view(-1, 6, 64).transpose(0, 1) for part in seen[0][:2])
    torch.testing.assert_close(attention[0].T, (query @ key.mT / 8)[:, 0, 5:].softmax(-1), atol=1e-4, rtol=0)


def test_a_cpu_without_bfloat16_instructions_runs_float32_with_int8(monkeypatch, options, load, photos):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert network_dtype("auto", torch.device("cpu")) == torch.float32
    if private.cpu_has_int8_linear():
        fast, exact = torchsal.load(**options("dinov2")), load("dinov2", precision="float32")
        assert (fast.precision, exact.precision) == ("float32 and int8", "float32")
        assert same(fast(photos), exact(photos)) and not torch.equal(fast(photos[:1]), exact(photos[:1]))


@pytest.mark.skipif(not private.cpu_has_int8_linear(), reason="this CPU has no int8 kernel")
def test_an_int8_layer_neither_saturates_nor_lets_one_token_coarsen_another():
    layer = private.PackedLinear(384, 16).requires_grad_(False)
    layer.int8, layer.weight[0] = True, 0.05
    tokens = torch.randn(1, 4, 384, generator=seeded())
    tokens[0, 0], tokens[0, 1], tokens[0, 2] = 1000, 0, tokens[0, 2] / 100
    with torch.no_grad():
        error = layer(tokens) - F.linear(tokens, layer.weight, layer.bias)
    assert (error.abs().amax(-1) <= 0.015 * tokens.abs().amax(-1) + 1e-6).all() and error.any()


@pytest.mark.parametrize("method", ["dinov2-fast", "paper"])
def test_a_cpu_without_onednns_kernels_gives_the_same_maps(method, options, load, photos, monkeypatch, request):
    expected = load(method, precision="float32")(photos[:1])
    for name in "mkldnn", "onednn":
        monkeypatch.setattr(torch.ops, name, object(), raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    private._kernel_works.cache_clear()
    request.addfinalizer(private._kernel_works.cache_clear)
    assert same(torchsal.load(method, **options(method))(photos[:1]), expected)
