"""The `dinov2` methods run wherever float32 does: in onnxruntime, under TF32, and on Apple's GPUs."""

from pathlib import Path

import onnxruntime
import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torchsal
from tests.helpers import ROOT, SAMPLES, difference, one_line, python, same
from torchsal.ops.resample import resize
from torchsal.runtime.devices import choose_device


def test_the_onnx_file_gives_the_maps_of_detect_at_any_size(run, in_empty_folder):
    """`dinov2-fine` holds all that the other two do. The docs' snippet exports the default."""
    assert run("onnx", "-o", "m.onnx", "--method", "dinov2-fine", "--prior", "label-free").stderr == ""
    assert [path.name for path in Path().iterdir()] == ["m.onnx"] and bytes(ROOT) not in Path("m.onnx").read_bytes()
    session, model = (
        onnxruntime.InferenceSession("m.onnx"),
        torchsal.load("dinov2-fine", prior="label-free", precision="float32"),
    )
    assert (
        "Removing" not in python("-c", "import onnxruntime; onnxruntime.InferenceSession('m.onnx')", check=True).stderr
    )
    photos = [torchsal.read_image(SAMPLES / name)[None] for name in ("astronaut.jpg", "coffee.jpg")]
    for count, size in (2, (48, 64)), (1, (200, 900)), (1, (1500, 2000)):
        batch = torch.cat([resize(photo, size) for photo in photos[:count]]).contiguous()
        maps, confidence = map(torch.from_numpy, session.run(["map", "confidence"], {"image": batch.numpy()}))
        expected = model.predict(batch)
        assert same(maps, expected.maps, 0.005) and difference(confidence, expected.confidence) < 0.01
    assert "only the dinov2 methods" in one_line(run("onnx", "-o", "m.onnx", "--method", "mr"), 2)


class TensorFloat32(TorchDispatchMode):
    """Rounds the factors of every product to ten bits, as a GPU's tensor cores do."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def rounded(value):
            is_float = torch.is_tensor(value) and value.dtype == torch.float32
            return (
                ((value.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if is_float else value
            )

        name = op.overloadpacket.__name__
        if (
            name in ("mm", "bmm", "convolution", "addmm", "baddbmm")
            or "linear_pointwise" in name
            or "attention" in name
        ):
            first = int(name in ("addmm", "baddbmm"))
            args = *args[:first], *tree_map(lambda v: v if getattr(v, "is_mkldnn", False) else rounded(v), args[first:])
        return op(*args, **(kwargs or {}))


def test_tf32_does_not_move_the_maps(load, photos):
    model, hints = load("dinov2", precision="float32"), torchsal.make_hints((224, 224), [(110, 110)])
    expected = model(photos), model(photos[2:], hints=hints)
    with TensorFloat32():
        maps = model(photos), model(photos[2:], hints=hints)
    assert all(same(*pair, 0.001) and not torch.equal(*pair) for pair in zip(maps, expected, strict=True))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        assert all(leaf.dtype != torch.float64 for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)), op
        self.ops.add(str(op).removeprefix("aten.").removesuffix(".default"))
        return result


def test_every_op_has_a_kernel_for_mps_and_none_is_in_float64(load):
    listing = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(listing.read_text(), yaml.CBaseLoader)}

    def runs_on_mps(name):
        entry = entries[name]
        backends = ", ".join(entry.get("dispatch", ())).split(", ")
        if any(
            backend == "MPS" or backend.startswith(("CompositeExplicit", "CompositeImplicit")) for backend in backends
        ):
            return True
        return runs_on_mps(entry["structured_delegate"]) if "structured_delegate" in entry else "dispatch" not in entry

    # On the meta device the model takes the path of any GPU.
    model = load("dinov2-fast", precision="float32").to("meta")
    with Recorder() as recorder:
        for size in (50, 70), (1500, 2000):
            model.predict(torch.empty(2, 3, *size, device="meta"), hints=torch.empty(2, 1, 33, 47, device="meta"))
    # MPS pools adaptively only between sizes that divide.
    assert [name for name in recorder.ops if not runs_on_mps(name) or "adaptive" in name] == []
    assert len(recorder.ops) > 50 and not runs_on_mps("cudnn_convolution")


def test_mps_is_never_the_default_and_other_methods_say_why_not(monkeypatch, run):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device().type != "mps" and choose_device("mps").type == "mps"
    with pytest.raises(ValueError, match="float64, which MPS lacks"):
        torchsal.detect(SAMPLES / "cat.jpg", "mr", "mps")
