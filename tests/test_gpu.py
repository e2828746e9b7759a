"""What only a real GPU can show."""

import numpy as np
import pytest
import torch

import torchsal
from tests.helpers import same

pytestmark = [pytest.mark.gpu_check, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_cpu_and_cuda_agree(model, photos):
    expected = model(photos)
    assert same(model.cuda()(photos.cuda()), expected)


def test_tf32_does_not_reach_the_solve(model, photos, monkeypatch):
    expected = model.cuda()(photos.cuda())
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert same(model(photos.cuda()), expected)


def test_tiny_images_and_panoramas(model):
    for size in (1, 1), (3, 30_000):
        assert model.cuda()(torch.rand(1, 3, *size, device="cuda")).shape == (1, 1, *size)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_stream_agrees_with_the_cpu(options, photos, compiled):
    images = [*photos.repeat(30, 1, 1, 1), torch.zeros(3, 1, 1)]
    expected = torchsal.load("dinov2", **options("dinov2"))(photos)
    maps = [m for _, m in torchsal.detect_all(images, "dinov2", "cuda", compile=compiled, **options("dinov2"))]
    assert all(same(saliency, expected[index % 3, 0]) for index, saliency in enumerate(maps[:-1])) and len(maps) == 91


def test_only_the_first_call_synchronises(model, photos):
    model, batch = model.cuda(), photos.cuda() / 255
    with pytest.raises(ValueError, match="by 255"):
        model(batch * 255)
    expected = model(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        maps = model(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same(maps, expected)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_graph_capture_and_replay(model, photos, batch_size):
    model = model.cuda()
    static, other = (photos[i, None].repeat(batch_size, 1, 1, 1).cuda() / 255 for i in (0, 1))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(static)
    with torch.cuda.graph(graph, stream=stream):
        maps = model(static)
    static.copy_(other)
    graph.replay()
    assert same(maps, model(other))


def test_cutouts_objects_and_video_agree_with_the_cpu(options, photos):
    large = torch.nn.functional.interpolate(photos[2:], (1200, 1600), mode="bilinear")[0]
    frames = [photos[2].roll(step, 2) for step in range(14)]

    def results(**given):
        given |= options("dinov2")
        alpha = torch.from_numpy(np.array(torchsal.cutout(large, **given))[..., 3]) / 255
        (found,) = torchsal.find_objects(large, objects=[{"clicks": [(800, 500)]}], **given).objects
        return alpha, found.mask, *torchsal.detect_video(frames, clicks=[(112, 100)], **given)

    pairs = zip(results(device="cuda"), results(device="cpu", precision="float32"), strict=True)
    assert all(same(*pair) for pair in pairs)
