"""Prove on fake CUDA tensors, with no GPU, that nothing waits for the device or strays on to the host."""

import io
import itertools
import math
import re
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchsal
from benchmarks.counts import kernels_of, on_fake_gpu
from torchsal.inference import stream
from torchsal.io.decoding import Encoded
from torchsal.runtime.devices import fetch_later
from torchsal.runtime.threads import Workers
from torchsal.transforms import SaliencyCutMix

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")

SYNCHRONISING = re.compile(r"check_errors|linalg_(svd|eigh|qr|lu|solve_ex|inv_ex)|cholesky_solve|lift_fresh")


class OnDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        assert not SYNCHRONISING.search(str(op)), op
        assert all(leaf.is_cuda for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)), op
        if "upsample_bilinear2d_aa" in str(op):
            # What CUDA's kernel needs of the 48 KB of shared memory.
            tall, wide = (2 * math.ceil(max(a / b, 1)) + 1 for a, b in zip(args[0].shape[2:], args[1], strict=True))
            assert 4 * (32 * wide + 33 * tall) <= 49152, op
        self.ops.append(op)
        return result


def fake(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_forward(model):
    with FakeTensorMode():
        on_fake_gpu(model)
        images, large = fake(2, 3, 30, 40), fake(2, 3, 1100, 2000, dtype=torch.uint8)
        extras = {"hints": fake(2, 1, 30, 40), "labels": fake(2, 30, 40, dtype=torch.int64)}
        with OnDevice() as mode:
            maps, confidence = model.predict(images)
            assert maps.shape == (2, 1, 30, 40) and confidence.is_cuda
            assert model(large, **{name: extras[name] for name in model.takes}).is_cuda
    # A failed assert on the device would end its whole context.
    assert not any("_assert" in str(op) for op in mode.ops)


def launches(model):
    """The iteration that ranks counts once, as the solver does, which also runs many kernels."""
    names = [kernel.name for kernel in kernels_of(model, 8)]
    return len(names) - sum(pair == ("baddbmm", "baddbmm") for pair in itertools.pairwise(names))


def test_the_count_of_launches(load):
    whole, unrefined, paper = (load(method, precision="bfloat16") for method in ("dinov2", "dinov2", "paper"))
    unrefined.held().refine = lambda features, logits: logits
    assert (
        100 < launches(paper) <= 450
        and 100 < launches(unrefined) <= 320
        and launches(whole) <= launches(unrefined) + 80
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (4000, 60_000)])
def test_resizing_stays_within_the_devices_limit(size):
    model = torchsal.load("ft")
    with FakeTensorMode():
        images = fake(1, 3, *size, dtype=torch.uint8)
        with OnDevice():
            assert model(images).shape == (1, 1, *size)


def test_the_helpers_for_training():
    cutmix = SaliencyCutMix(num_classes=3)
    cutmix.area = SimpleNamespace(sample=lambda: 0.3)
    with FakeTensorMode():
        images, maps, labels = fake(2, 3, 30, 40), fake(2, 1, 30, 40), fake(2, dtype=torch.int64)
        with OnDevice():
            assert torchsal.salient_box(maps).is_cuda and torchsal.salient_patches(maps, 3, 2)[1].is_cuda
            assert torchsal.crop_around_object(images, maps, 16)[0].is_cuda
            assert torchsal.smart_crop(images, maps, (16, 9))[0].is_cuda and cutmix(images, labels, maps)[1].is_cuda


def test_the_stream_fills_its_batches_and_waits_once_for_each(load, monkeypatch):
    """Photos are really decoded. The device is fake, so its copies to the host are replaced by zeros."""
    model, log, jpeg = load("dinov2-fast"), [], io.BytesIO()
    Image.new("RGB", (1920, 1080)).save(jpeg, "JPEG")

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            assert not SYNCHRONISING.search(str(op)), op
            if op is torch.ops.aten._to_copy.default and result.device != args[0].device:
                assert kwargs["non_blocking"]
                log.append(f"{len(result)} to {result.device.type}")
            return result

    def join(parts, pinned):
        log.append("pin" * pinned)
        return torch.cat(parts)

    def fetch(tensors):
        wait, forms = fetch_later(tensors), [(tensor.shape, tensor.dtype) for tensor in tensors]
        return lambda: wait() and [torch.zeros(shape, dtype=dtype) for shape, dtype in forms]

    def on_device(function):
        def call(*arguments):
            with mode, Copies():
                return function(*arguments)

        return call

    event = SimpleNamespace(synchronize=lambda: log.append("wait"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda: event))
    monkeypatch.setattr("torchsal.runtime.devices._joined_on_host", join)
    monkeypatch.setattr(stream, "predict", on_device(stream.predict))
    monkeypatch.setattr("torchsal.inference.photos.fetch_later", fetch)
    with (mode := FakeTensorMode(allow_non_fake_inputs=True)):
        on_fake_gpu(model)
    tasks = (stream.Task("photo", Encoded("photo", jpeg.getvalue())) for _ in range(130))
    with Workers(2) as workers:
        sizes = [
            task.outcome.levels.size for task in stream.stream(model.predictor, torch.device("cuda", 0), tasks, workers)
        ]

    def batch(size):
        """The working images and the guides go, and the confidences and the refined maps come back."""
        return [*["pin", f"{size} to cuda"] * 2, *[f"{size} to cpu"] * 2]

    assert sizes == [(1920, 1080)] * 130
    assert log == [*batch(64), *batch(64), "wait", *batch(2), "wait", "wait"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        torch.linalg.inv,
        torchsal.pca_lowrank,
        lambda x: torch.nn.functional.interpolate(fake(1, 1, 320, 320), (3, 3), mode="bilinear", antialias=True),
    ],
)
def test_the_check_catches_faults(fault):
    with FakeTensorMode():
        matrices = fake(2, 4, 4)
        with pytest.raises((AssertionError, RuntimeError, IndexError)), OnDevice():
            fault(matrices)
