import pickle

import pytest
import torch

import torchsal
from tests.helpers import python, same

# Tracing takes long, and each other method is a part of one of these.
ONE_OF_EACH_CLASS = pytest.mark.parametrize("method", ["dinov2-fine", "dino-fast", "paper", "mfmr", "sr", "ft"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@ONE_OF_EACH_CLASS
def test_it_compiles_as_one_graph(model, photos):
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert same(compiled(photos[:2] / 255), model(photos[:2]))


@ONE_OF_EACH_CLASS
def test_it_exports_with_a_dynamic_batch_size(model, method, photos, tmp_path):
    program = torch.export.export(model, (photos[:2] / 255,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for batch in photos / 255, photos[:1] / 255:
        assert same(program.module()(batch), model(batch))
    if method == "dinov2-fine":
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save(photos / 255, tmp_path / "images.pt")
        script = (
            "import sys, torch; sys.modules['torchsal'] = sys.modules['kornia'] = None;"
            "torch.save(torch.export.load('model.pt2').module()(torch.load('images.pt')), 'maps.pt')"
        )
        python("-c", script, cwd=tmp_path, check=True)
        assert same(torch.load(tmp_path / "maps.pt"), model(photos))


@pytest.mark.parametrize("method", ["dinov2-fast", "paper"])
def test_the_compile_option_agrees_with_eager(load, method, photos):
    model = load(method, compile=True)
    assert same(model(photos[1:2]), load(method)(photos[1:2]))
    assert pickle.loads(pickle.dumps(model)).settings.compile


@pytest.fixture
def graphs(monkeypatch):
    """Trace as the compiler does, note each graph's input, and generate no code."""
    shapes, compile_ = [], torch.compile

    def note(graph, inputs):
        shapes.append(next(tensor.shape for tensor in inputs if tensor.ndim == 4))
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, mode, **more: compile_(function, backend=note, **more))
    return shapes


def test_any_number_of_variants_compile(graphs, photos):
    for side in range(32, 112, 8):
        assert torchsal.load("ft", working_size=side, compile=True)(photos[:1]).max() > 0.5
    assert len(graphs) == 10


def test_batches_are_padded_to_a_few_sizes(graphs, photos):
    model, images = torchsal.load("sr", compile=True), photos.repeat(3, 1, 1, 1)
    for count in range(1, 9):
        assert same(model(images[:count]), torchsal.load("sr")(images[:count]))
    assert [shape[0] for shape in graphs] == [1, 2, 4, 8]
    assert len(list(torchsal.detect_all(images, "sr", working_size=64, compile=True))) == 9 and len(graphs) == 5


def test_a_compiled_model_still_checks_its_floats(photos):
    with pytest.raises(RuntimeError, match="by 255"):
        torch.compile(torchsal.load("ft"), fullgraph=True, backend="eager")(photos.float())
